"""A process that imports some modules once, then forks Python programs on request.

`forks.py` starts it and is its client. A request is one connection: the client sends its file
descriptors and a line of JSON, and gets two lines back, the pid and later the exit status.

The server must have no threads, since a fork keeps only the calling one. So it only imports.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

import forks

_MOST_DESCRIPTORS = 16


def serve(listener):
    """Fork for each request, and return it in the child. Exits when standard input ends."""
    clients = {}  # by pid
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while 0 not in (ready := select.select([0, woken, listener], [], [])[0]):
        if woken in ready:
            woken.recv(4096)
            while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with clients.pop(ended[0]) as client:
                    _tell(client, os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            client = listener.accept()[0]
            if pid := os.fork():
                clients[pid] = client
                _tell(client, pid)
                continue
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (woken, waker, listener, *clients.values()):
                each.close()
            return _take_on(client)
    for pid in clients:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _tell(client, number):
    with contextlib.suppress(OSError):  # the client may have been killed
        client.sendall(b"%d\n" % number)


def _take_on(client):
    """Give this process the surroundings that the client asks for, and return its arguments."""
    with client, client.makefile("rb") as lines:
        received = socket.recv_fds(client, 1, _MOST_DESCRIPTORS)[1]
        if not (line := lines.readline()).endswith(b"\n"):
            os._exit(1)  # the client has gone
    request = json.loads(line)
    if request["is_group_leader"]:
        os.setpgid(0, 0)

    wanted = request["descriptors"]
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(wanted) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(out_of_the_way, wanted, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors=sys.stdout.errors, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    return request["arguments"]


def run(arguments):
    """Do what `python ARGUMENTS` does, for `-m`, `-c` or a file, with or without `-P`."""
    is_path_safe = arguments[0] == "-P"
    first, *rest = arguments[is_path_safe:]
    sys.path[0] = {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(first))
    if is_path_safe:
        del sys.path[0]
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def run_and_exit(arguments):
    """End as the interpreter does, but for freeing each module, which would copy every page."""
    status = 0
    try:
        run(arguments)
    except SystemExit as stop:
        if not isinstance(status := stop.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main(fd, *modules):
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or a collection in a child would copy every page
    gc.enable()
    assert len(os.listdir("/proc/self/task")) == 1, "an import has started a thread"
    forks.fork_workers()
    run_and_exit(serve(socket.socket(fileno=int(fd))))


if __name__ == "__main__":
    main(*sys.argv[1:])
