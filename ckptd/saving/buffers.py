"""The shared memory that saves pass through, and its bound.

It has no name, so the kernel frees it with the last process that has it, and `/dev/shm` sets no
limit to it.
"""

import contextlib
import functools
import itertools
import mmap
import os
from collections.abc import Callable, Collection

import torch

from ckptd.system.free_memory import memory_bytes
from ckptd.types.errors import CkptdError
from ckptd.types.text import size_in

VARIABLE = "CKPTD_SAVE_MEMORY"

_DEFAULT_SHARE = 4  # of the memory, for all of a host's ranks
_STEP_BYTES = 256 << 20  # that are taken before the free memory is looked at again
_SLACK = 64  # a buffer is larger by this part, since a state grows a little
_MOST_BUFFERS = 64
_IDLE_SAVES = 64  # a buffer that so many did not need is given back
_PORTABLE = 1  # pinned for every device
_numbers = itertools.count()


class Buffer:
    """Memory that a process can be handed. Raises OSError if there is too little."""

    def __init__(self, size_bytes: int) -> None:
        self.number, self.size_bytes = next(_numbers), size_bytes
        self.last_save, self._is_pinned = 0, False
        self.file = open(os.memfd_create("ckptd-save"), "rb", buffering=0)  # noqa: SIM115
        try:
            for at in range(0, size_bytes, _STEP_BYTES):  # other ranks are taking theirs too
                total, free = memory_bytes()
                if free - (size_bytes - at) < total // 10:
                    raise OSError("Too little memory is free")
                os.posix_fallocate(self.file.fileno(), at, min(_STEP_BYTES, size_bytes - at))
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self.view = memoryview(mmap.mmap(self.file.fileno(), size_bytes, flags))
        except BaseException:
            self.file.close()
            raise

    def pin(self, device: torch.device) -> None:
        """A GPU then copies into it by itself. If the driver refuses, the copy is only slower."""
        if not self._is_pinned:
            with torch.cuda.device(device):  # or the first GPU would get a context
                runtime = torch.cuda.cudart()
                status = runtime.cudaHostRegister(self._address, self.size_bytes, _PORTABLE)
            self._is_pinned = int(status) == 0
            if not self._is_pinned:
                with contextlib.suppress(RuntimeError):  # or the trainer's next kernel would get it
                    torch.zeros(1, device=device)

    @property
    def _address(self) -> int:
        return int(torch.frombuffer(self.view, dtype=torch.uint8).data_ptr())

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._address)
        os.ftruncate(self.file.fileno(), 0)
        self.file.close()


class Buffers:
    """Owns the buffers. One thread at a time takes one."""

    def __init__(self, on_drop: Callable[[Buffer], None]) -> None:
        self._all: list[Buffer] = []
        self._on_drop, self._saves = on_drop, 0

    def take(self, size_bytes: int, busy: Collection[Buffer]) -> Buffer | None:
        """None if there is no room now. There may be once a busy buffer is free."""
        bound = _bound()
        self._saves += 1
        free = sorted((b for b in self._all if b not in busy), key=lambda b: b.size_bytes)
        taken = next((b for b in free if size_bytes <= b.size_bytes <= bound), None)
        wanted = 0 if taken else min(bound, size_bytes + size_bytes // _SLACK + mmap.PAGESIZE)
        if size_bytes > bound:
            return None
        for each in (b for b in free if b is not taken):
            is_in_the_way = not self._has_room(wanted, bound)
            if is_in_the_way or self._saves - each.last_save > _IDLE_SAVES:
                self._drop(each)
        if not taken and self._has_room(wanted, bound):
            with contextlib.suppress(OSError):
                self._all.append(taken := Buffer(wanted))
        if taken:
            taken.last_save = self._saves
        return taken

    def _has_room(self, size_bytes: int, bound: int) -> bool:
        is_few = len(self._all) + bool(size_bytes) <= _MOST_BUFFERS
        return is_few and sum(each.size_bytes for each in self._all) + size_bytes <= bound

    def _drop(self, buffer: Buffer) -> None:
        self._all.remove(buffer)
        self._on_drop(buffer)
        buffer.close()


def _bound() -> int:
    if text := os.environ.get(VARIABLE):
        if (size := size_in(text)) is None:
            raise CkptdError(f"{VARIABLE} is '{text}', which is not a size, such as 20GiB.")
        return size
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return _total_bytes() // _DEFAULT_SHARE // max(1, int(ranks) if ranks.isdecimal() else 1)


@functools.cache
def _total_bytes() -> int:
    return memory_bytes()[0]
