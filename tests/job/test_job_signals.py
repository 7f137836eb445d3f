"""Signals, terminals and leftover processes: `ckptd run` must not be felt by the command."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
from daemons import until
from jobs import arguments_of, is_alive

COUNTS_SIGNALS = """
who = "parent" if (child := os.fork()) else "child"
for name in ("SIGUSR1", "SIGUSR2", "SIGTERM"):
    signal.signal(getattr(signal, name), lambda n, _: say(who, signal.Signals(n).name))
say("ready")
if child:
    hold()
    os.kill(child, signal.SIGKILL)
    sys.exit(5)
time.sleep(100)
"""


def test_each_signal_reaches_the_whole_group_once_and_a_stop_is_not_restarted(served):
    job = served(COUNTS_SIGNALS, "--restarts", 3)
    job.says("ready", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.says("child SIGUSR1")
    for process in (*job.family(), job.process):  # as scancel and systemd do
        process.terminate()
    job.process.send_signal(signal.SIGUSR2)  # it would come after a second SIGTERM
    job.says("parent SIGUSR2")
    job.says("child SIGUSR2")
    job.release()
    assert job.status() == 5
    heard = [f"{who} SIG{name}" for who in ("child", "parent") for name in ("TERM", "USR1", "USR2")]
    assert sorted(job.lines()) == [*heard, "ready", "ready"]


def test_a_last_save_is_waited_for_when_its_wrapper_dies_of_the_signal(served):
    job = served("""
if os.fork():
    time.sleep(100)
signal.signal(signal.SIGHUP, lambda *_: say("saving"))
say("ready")
hold()
say("saved")
""")
    job.says("ready")
    job.process.send_signal(signal.SIGHUP)
    until(lambda: "leftover" in job.errors())
    job.release()
    assert job.status() == 128 + signal.SIGHUP
    assert job.lines() == ["ready", "saving", "saved"]


def test_workers_in_sessions_of_their_own_are_gone_before_a_restart(served):
    script = """
if os.path.exists("worker"):
    say("worker lives:", os.path.exists("/proc/" + pathlib.Path("worker").read_text()))
else:
    worker = subprocess.Popen(["sleep", "100"], start_new_session=True, env={})
    pathlib.Path("worker").write_text(str(worker.pid))
os.kill(os.getpid(), signal.SIGKILL)
"""
    job = served(script, "--restarts", 1)
    assert job.status() == 128 + signal.SIGKILL
    assert job.lines() == ["worker lives: False"] and "1 restart" in job.errors()


def test_the_command_inherits_what_it_would_without_ckptd(served, monkeypatch):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    script = """
say(input(), os.read(int(sys.argv[1]), 9).decode(), sys.argv[2:], latest)
say(signal.getsignal(signal.SIGHUP).name, signal.pthread_sigmask(signal.SIG_BLOCK, []))
say(os.environ.get("GRPC_ENABLE_FORK_SUPPORT"))
"""
    theirs, ours = os.pipe()
    os.write(ours, b"extra")
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    try:
        job = served(
            script,
            arguments=[theirs, "--", "--help", "--config", "{latest}"],
            env={"CKPTD_LATEST": "of-an-outer-job"},
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
        )
    finally:
        signal.signal(signal.SIGHUP, handler)
        os.close(ours), os.close(theirs)
    job.process.communicate(b"typed\n")
    assert job.status() == 0
    assert job.lines() == ["typed extra ['--', '--help'] None", "SIG_IGN set()", "None"]


class Terminal:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, stack, top):
        self._fd, theirs = os.openpty()
        os.set_blocking(self._fd, False)
        stack.callback(os.close, self._fd)
        login = "import os; os.login_tty(0); os.execlp('bash', 'bash', '--norc', '-i')"
        variables = os.environ | {"HISTFILE": "", "XDG_STATE_HOME": str(top), "TERM": "dumb"}
        self.shell = psutil.Popen(
            [sys.executable, "-c", login], stdin=theirs, cwd=top, env=variables
        )
        os.close(theirs)
        stack.callback(self._end)
        self.text = ""

    def _end(self):
        for process in filter(is_alive, [*self.shell.children(recursive=True), self.shell]):
            process.kill()
        self.shell.wait()
        print(self.text)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def shows(self, text, times=1):
        def is_there():
            with contextlib.suppress(BlockingIOError):
                self.text += os.read(self._fd, 1 << 16).decode()
            return self.text.count(text) >= times

        until(is_there)


AT_A_TERMINAL = """
signal.signal(signal.SIGINT, lambda *_: say("interrupted"))
signal.signal(signal.SIGCONT, lambda *_: os.path.exists("suspended") and say("continued"))
if sys.argv[1] == "reads":
    say("asking")
    say("read", input())
say("training")
hold()
sys.exit(3)
"""


@pytest.mark.parametrize("habit", ["reads", "never-reads"])
def test_input_ctrl_z_and_ctrl_c_work_at_a_terminal(run, tmp_path, habit):
    flags = ["--server", run.daemon.grpc, "--restarts", 2]
    command = arguments_of(run.path, AT_A_TERMINAL, *flags, arguments=[habit])
    (tmp_path / "job").write_text(f"exec {shlex.join(command)}")
    with contextlib.ExitStack() as stack:
        terminal = Terminal(stack, tmp_path)
        terminal.type("set -o pipefail; sh job | (trap '' INT; cat)\n")
        if habit == "reads":
            terminal.shows("asking")
            terminal.type("a line\n")
            terminal.shows("read a line")
        terminal.shows("training")
        (trainer,) = [
            p
            for p in terminal.shell.children(True)
            if p.cmdline()[-1:] == [habit] and "run" not in p.cmdline()
        ]
        terminal.type("\x1a")
        terminal.shows("Stopped")
        until(lambda: trainer.status() == psutil.STATUS_STOPPED)
        (tmp_path / "suspended").touch()
        terminal.type("fg; echo status=$?.\n")
        terminal.shows("continued")
        terminal.type("\x03")
        terminal.shows("interrupted")
        (tmp_path / "released").touch()
        terminal.shows("status=3.")
        assert terminal.text.count("interrupted") == terminal.text.count("training") == 1


def test_ctrl_c_is_not_restarted_while_the_command_has_the_terminal(run, tmp_path):
    script = "say('asking')\ntry: say('read', input()), input()\nfinally: os._exit(1)"
    command = arguments_of(run.path, script, "--server", run.daemon.grpc, "--restarts", 2)
    (tmp_path / "job").write_text(f"{shlex.join(command)}\necho status=$?.\nread x\necho then $x")
    with contextlib.ExitStack() as stack:
        terminal = Terminal(stack, tmp_path)
        terminal.type("sh job\n")
        terminal.shows("asking")
        terminal.type("one\n")
        terminal.shows("read one")
        terminal.type("\x03")
        terminal.shows("status=1.")
        terminal.type("two\n")  # the script has its terminal back
        terminal.shows("then two")
        assert terminal.text.count("asking") == 1
