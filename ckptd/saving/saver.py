"""The trainer's side of `ckptd.save`."""

import contextlib
import errno
import json
import os
import pickle
import socket
import stat
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from ckptd.saving import helper, images, outcomes
from ckptd.saving.buffers import Buffer, Buffers
from ckptd.saving.outcomes import Outcome
from ckptd.system.durable import landing
from ckptd.system.process import command_for
from ckptd.types.errors import SaveFailed


def save(
    obj: Any,
    f: str | os.PathLike[str] | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
    **options: Any,
) -> Future[Path | None]:
    """Save as `torch.save` does, but return once the tensors have been copied.

    The save then lands even if this process is killed, and its name never holds a part.
    `result()` waits until the file is durable, and returns its path or raises `SaveFailed`.
    A failure that nobody asks for is raised by the next save, or makes the exit status 1.
    A name that ends in `.safetensors` gives that format, which holds only a dict of plain tensors.

    It writes through a link, and the file's directory may be renamed at once. To an open file or
    a device it is plain `torch.save`. The future's callbacks run one after another, in a thread
    that the exit waits for.
    """
    write = partial(torch.save, obj, pickle_module=pickle_module, pickle_protocol=pickle_protocol)
    write = partial(write, **options)
    if not isinstance(f, str | os.PathLike) or (os.path.exists(f) and not os.path.isfile(f)):
        write(f)  # an open file or a device, which cannot be replaced
        (outcome := Outcome[Path | None]()).set_result(None)
    elif os.fsdecode(f).endswith(".safetensors"):
        image = images.of_safetensors(obj, os.fsdecode(f))
        outcome = _saver.save(os.fsdecode(f), image, partial(images.stream, image))
    else:
        is_usual = options in ({}, {"_use_new_zipfile_serialization": True})
        zipped = images.of_torch(obj, pickle_module, pickle_protocol) if is_usual else None
        outcome = _saver.save(os.fsdecode(f), zipped, write)
    outcomes.watch(outcome)
    outcomes.raise_unasked(but=outcome)  # only now, so that this save is not lost as well
    return outcome


class _Helper:
    """One helper process. Its thread takes the answers, and runs none of the trainer's code."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for end in (self.socket, theirs):
            end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self.jobs: dict[str, tuple[Outcome[Path | None], Buffer, helper.Job]] = {}  # by scratch
        self.last_sent: list[Outcome[Path | None]] = []
        self.buffers = Buffers(lambda buffer: self.send("drop", buffer.number))
        with theirs:
            self._starting = subprocess.Popen(
                command_for(helper.__name__, theirs.fileno(), os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                start_new_session=True,
            )
        self.is_alive = True
        threading.Thread(target=self._listen, name="ckptd-save", daemon=True).start()

    def has_started(self) -> bool:
        """Waits until signals can no longer end it."""
        return self._starting.wait() == 0

    def send(self, kind: str, content: Any, *fds: int) -> None:
        """If the helper has died, its thread fails the jobs."""
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self.socket, [json.dumps([kind, content]).encode()], fds)

    def write(self, job: helper.Job, buffer: Buffer, *fds: int) -> Outcome[Path | None]:
        """A signal's handler may raise, or save, between any two steps of this."""
        outcome = Outcome[Path | None]()
        try:
            self.jobs[job.scratch] = outcome, buffer, job
            self.send("write", job, *fds, buffer.file.fileno())
        except BaseException:
            self.send("give up", job.scratch)
            raise
        finally:
            if not self.is_alive:
                self._fail_all()
        self.last_sent = [outcome]
        return outcome

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while answer := self.socket.recv(helper.MESSAGE_BYTES):
                self._finish(*json.loads(answer))
        self.is_alive = False
        self._fail_all()

    def _fail_all(self) -> None:
        for scratch in self.jobs.copy():
            self._finish(scratch, None)

    def _finish(self, scratch: str, number: int | None) -> None:
        if (found := self.jobs.pop(scratch, None)) is None:
            return
        outcome, _, job = found
        if number is None:
            with contextlib.suppress(OSError):
                Path(job.path).with_name(job.scratch).unlink()
            outcome.set_exception(SaveFailed(job.path, errno.EPIPE, "Its writer was killed"))
        elif number:
            outcome.set_exception(SaveFailed(job.path, number))
        else:
            outcome.set_result(Path(job.path))


class _Saver:
    """Takes one call at a time, so that saves land in the order of the calls."""

    def __init__(self) -> None:
        self._lock, self._is_saving = threading.RLock(), False
        self._helper: _Helper | None = None

    def forget(self) -> None:
        """In a forked child. The helper exits when the last copy of its socket has closed."""
        if self._helper:
            self._helper.socket.close()
        self.__init__()  # type: ignore[misc]

    def save(
        self, name: str, image: images.Image | None, write: Callable[[IO[bytes]], object]
    ) -> Outcome[Path | None]:
        """`write` makes the same file by itself, for when the helper cannot."""
        path = os.path.realpath(name)  # `torch.save` writes through a link
        with self._lock:
            was_saving, self._is_saving = self._is_saving, True
            try:
                running = None if was_saving else self._running()  # as in a signal's handler
                with _scratch_for(path, running) as (directory, scratch, file):
                    if running and image and (buffer := self._copy(running, image)):
                        job = helper.Job(
                            path, scratch, buffer.number, image.size_bytes, image.table_at
                        )
                        return running.write(job, buffer, directory, file.fileno())
                    wait(self._helper.last_sent if self._helper else [])
                    return _write_now(path, directory, scratch, file, write)
            finally:
                self._is_saving = was_saving

    def _running(self) -> _Helper | None:
        if not (self._helper and self._helper.is_alive):
            with contextlib.suppress(OSError, RuntimeError):  # no process, or no thread
                self._helper = _Helper()
        return self._helper if self._helper and self._helper.is_alive else None

    def _copy(self, running: _Helper, image: images.Image) -> Buffer | None:
        """Past the bound it waits for a save to land. None if that would not help."""
        while True:
            jobs = running.jobs.copy().values()
            buffer = running.buffers.take(image.size_bytes, [busy for _, busy, _ in jobs])
            if buffer or not jobs:
                break
            wait([outcome for outcome, _, _ in jobs][:1])
        if buffer is None:
            return None
        if gpu := image.gpu:
            buffer.pin(gpu)
        image.copy_into(buffer.view)
        return buffer if running.has_started() else None


@contextlib.contextmanager
def _scratch_for(path: str, running: _Helper | None) -> Iterator[tuple[int, str, IO[bytes]]]:
    """Open the directory, which may be renamed before the save lands, and a new file in it."""
    scratch = f".ckptd-{uuid.uuid4().hex[:12]}.tmp"
    with contextlib.ExitStack() as stack:
        try:
            directory = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, directory)
            if running:
                running.send("begin", scratch, directory)
            opener = partial(os.open, mode=0o666, dir_fd=directory)
            file = stack.enter_context(open(scratch, "xb", opener=opener))
        except OSError as error:
            raise SaveFailed(path, error.errno) from None
        with contextlib.suppress(OSError):  # it is as private as what it replaces
            os.fchmod(file.fileno(), stat.S_IMODE((earlier := os.stat(path)).st_mode))
            os.fchown(file.fileno(), -1, earlier.st_gid)
        try:
            yield directory, scratch, file
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(scratch, dir_fd=directory)
            raise


def _write_now(
    path: str,
    directory: int,
    scratch: str,
    file: IO[bytes],
    write: Callable[[IO[bytes]], object],
) -> Outcome[Path | None]:
    outcome = Outcome[Path | None]()
    try:
        with landing(file, scratch, os.path.basename(path), directory):
            write(file)
    except (OSError, RuntimeError) as error:
        causes = (error, error.__context__)  # torch makes a failed write a RuntimeError
        if (cause := next((each for each in causes if isinstance(each, OSError)), None)) is None:
            raise
        outcome.set_exception(SaveFailed(path, cause.errno))
    else:
        outcome.set_result(Path(path))
    return outcome


_saver = _Saver()
os.register_at_fork(after_in_child=_saver.forget)
