"""Copies to a device through a few pinned buffers, on a stream of their own.

While one buffer's copy is under way, its thread receives and hashes the next chunk. With the CPU as
the target the steps are the same, but the buffers are not pinned and each copy ends at once.

A new thread's current device is GPU 0. Pinning memory makes a context on the current device, and so
does leaving a stream, which goes back to that device's. So both happen with the target selected.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ckptd.types.manifest import CHUNK_BYTES

_SLOTS = 4


class Ring:
    """The staging buffers of one thread for one device, which are used in turn."""

    def __init__(self, device: Any, after: Any) -> None:
        """`after` is the stream on which the targets were allocated or last used."""
        self._device, self._stream = device, None
        with contextlib.nullcontext() if after is None else torch.cuda.device(device):
            if after is not None:
                self._stream = torch.cuda.Stream(device)
                self._stream.wait_stream(after)
            self._buffers = torch.empty(
                (_SLOTS, CHUNK_BYTES), dtype=torch.uint8, device="cpu", pin_memory=after is not None
            )
        self._events: list[Any] = [None] * _SLOTS
        self._turns = itertools.cycle(range(_SLOTS))

    @property
    def is_asynchronous(self) -> bool:
        return self._stream is not None

    @contextlib.contextmanager
    def staged(self, data: memoryview) -> Iterator[Any]:
        """Yield the bytes as a tensor, which is not reused until the copies from it have ended."""
        slot = next(self._turns)
        if event := self._events[slot]:
            event.synchronize()
        buffer = self._buffers[slot, : len(data)]
        np.copyto(buffer.numpy(), np.frombuffer(data, np.uint8))
        if self._stream is None:
            yield buffer
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield buffer
            self._events[slot] = self._stream.record_event()

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
