"""The process that writes a trainer's saves, one after another, and outlives it to finish them.

It imports no torch. Each message is JSON, and comes with descriptors:

| Message | Descriptors | Means |
|---|---|---|
| `["begin", scratch]` | the directory | remove that file if it is left when the trainer dies |
| `["write", job]` | that, the scratch file, the memory | land it; answer `[scratch, errno]` |
| `["give up", scratch]` | | answer for a job that may not have been sent |
| `["drop", buffer]` | | the trainer has let go of that memory |
"""

import contextlib
import errno
import fcntl
import json
import mmap
import os
import signal
import socket
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ckptd.formats import zip_write
from ckptd.system.durable import landing, write_at
from ckptd.system.large_writes import CACHED_BYTES
from ckptd.types.errors import SaveFailed

MESSAGE_BYTES = 1 << 16
_BLOCK_BYTES = 8 << 20  # a multiple of any disk's sector
_WRITES_AT_ONCE = 4
# What a terminal, a scheduler or `ckptd run` sends to all of a job's processes.
_IGNORED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


class Job(NamedTuple):
    """One file to write."""

    path: str
    scratch: str  # its name until it is whole, in the same directory
    buffer: int  # a number that the trainer has given to the memory
    size_bytes: int
    table_at: int | None  # as an `Image`'s


def main(fd: str, _trainer_pid: str) -> None:
    """The trainer's id is there for `ckptd run`, which reads it from the command line."""
    for name in _IGNORED:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    if os.fork():  # so that nothing which ends the trainer's children finds it among them
        os._exit(0)
    trainer, begun = socket.socket(fileno=int(fd)), list[tuple[str, int]]()
    buffers: dict[int, tuple[mmap.mmap, int]] = {}
    for kind, content, fds in _messages(trainer):
        if kind == "begin":
            _sweep(begun)
            begun.append((content, fds[0]))
        elif kind == "give up":
            _answer(trainer, content, errno.ECANCELED)
        elif kind == "drop":
            if content in buffers:
                os.close(buffers.pop(content)[1])
        else:
            job, (directory, file, memory) = Job(*content), fds
            if job.buffer not in buffers:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                buffers[job.buffer] = mmap.mmap(memory, 0, flags), os.dup(memory)
            number = _land(job, directory, file, buffers[job.buffer][0])
            if not _answer(trainer, job.scratch, number) and number:
                with contextlib.suppress(OSError):
                    print(f"ckptd: {SaveFailed(job.path, number)}", file=sys.stderr)
            for each in (directory, memory):
                os.close(each)
    _sweep(begun)
    for _, memory in buffers.values():  # a loader that was forked may still have it mapped
        os.ftruncate(memory, 0)
    os._exit(0)


def _messages(trainer: socket.socket) -> Iterator[tuple[str, Any, list[int]]]:
    """A trainer that dies with answers unread resets the socket, but its messages stay."""
    while True:
        with contextlib.suppress(ConnectionResetError):
            data, fds, _, _ = socket.recv_fds(trainer, MESSAGE_BYTES, 3)
            if not data:
                return
            kind, content = json.loads(data)
            yield kind, content, fds


def _sweep(begun: list[tuple[str, int]]) -> None:
    for scratch, directory in begun:
        with contextlib.suppress(OSError):
            os.unlink(scratch, dir_fd=directory)
        os.close(directory)
    begun.clear()


def _answer(trainer: socket.socket, scratch: str, number: int) -> bool:
    try:
        return bool(trainer.send(json.dumps([scratch, number]).encode()))
    except OSError:
        return False


def _land(job: Job, directory: int, file: int, buffer: mmap.mmap) -> int:
    try:
        name = os.path.basename(job.path)
        with landing(open(file, "wb", buffering=0), job.scratch, name, directory):
            view = memoryview(buffer)[: job.size_bytes]
            ends = [job.size_bytes] if job.table_at is None else _sealed(view, job.table_at)
            _write(file, view, ends)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def _sealed(view: memoryview, table_at: int) -> Iterator[int]:
    """Fill in a zip around its records' data. Yields how far it is finished, as that grows."""
    alignment, table = json.loads(bytes(view[table_at:]))
    layout, at = zip_write.Layout(alignment), 0

    def put(data: bytes) -> int:
        view[at : at + len(data)] = data
        return at + len(data)

    for name, size in table:
        at, crc = put(layout.header(name, size)), 0
        end = at + size
        while at < end:
            crc = zlib_ng.crc32(view[at : (at := min(end, at + _BLOCK_BYTES))], crc)
            yield at
        at = put(layout.trailer(name, size, crc))
    yield put(layout.ending())


def _write(file: int, view: memoryview, ends: Iterable[int]) -> None:
    """A large file goes past the page cache, so that no core has to copy it again."""
    flags, at, end, writes = fcntl.fcntl(file, fcntl.F_GETFL), 0, 0, []
    if len(view) > CACHED_BYTES:
        with contextlib.suppress(OSError):  # not every file system can
            fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        with contextlib.suppress(OSError):  # writes that make a file longer would take turns
            os.ftruncate(file, len(view))
    with ThreadPoolExecutor(_WRITES_AT_ONCE) as threads:
        for end in ends:
            while at + _BLOCK_BYTES <= end:
                writes.append(
                    (at, threads.submit(write_at, file, at, view[at : at + _BLOCK_BYTES]))
                )
                at += _BLOCK_BYTES
    fcntl.fcntl(file, fcntl.F_SETFL, flags)
    for start, write in writes:
        if write.exception():  # it may only have been refused for being direct
            write_at(file, start, view[start : start + _BLOCK_BYTES])
    write_at(file, at, view[at:end])
    os.ftruncate(file, end)
