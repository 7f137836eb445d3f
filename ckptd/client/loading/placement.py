"""Putting each chunk where it belongs as it arrives, in any order and from any thread."""

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptd.formats import content, dtypes
from ckptd.formats.description import Storage, Tensor, contiguous_strides
from ckptd.objects import build
from ckptd.objects.casting import Overflow
from ckptd.objects.outline import Outline, StorageMap
from ckptd.system import memory
from ckptd.types.manifest import CHUNK_BYTES, Chunk

_SLOTS = 4


class Ring:
    """Copies one thread's chunks to a device through a few pinned buffers, on a stream of its own.

    While one buffer's copy is under way, its thread receives and hashes the next chunk. With the
    CPU as the target the steps are the same, but the buffers are not pinned and each copy ends at
    once.

    A new thread's current device is GPU 0. Pinning memory makes a context on the current device,
    and so does leaving a stream, which goes back to that device's. So both happen with the target
    selected.
    """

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


class _Window(NamedTuple):
    """A run of a storage's elements, and the tensor that takes them in its row-major order."""

    start_bytes: int
    end_bytes: int
    dtype: Any  # in the storage
    target: Any
    raw: Any  # the target's bytes, where they can be written directly
    may_overflow: bool


class Placement:
    """Copies the bytes of arriving chunks into the tensors that they belong to.

    All targets are added before `begin`. After that, any thread may deliver.
    """

    def __init__(self, outline: Outline, *, is_unseen: bool = False) -> None:
        """`is_unseen` says that nobody gets the targets unless every chunk has been checked."""
        self._outline, self._is_unseen = outline, is_unseen
        self._windows: dict[Storage, list[_Window]] = defaultdict(list)
        self._storage_map = StorageMap(())
        self._afterwards: list[tuple[Any, Any]] = []  # a target and its source
        self._streams: dict[Any, Any] = {}  # the caller's, by device
        self._rings: dict[tuple[int, Any], Ring] = {}  # by thread and device

    def add(
        self, storage: Storage, start_bytes: int, dtype: Any, target: Any, *, checked: bool = True
    ) -> None:
        raw = None
        if target.dtype == dtype and target.device.type == "cpu" and target.is_contiguous():
            raw = target.reshape(-1).view(torch.uint8).numpy()
            memory.prefer_huge_pages(target.data_ptr(), len(raw))
        may_overflow = checked and is_narrower(target.dtype, dtype)
        if target.device.type == "cuda" and target.device not in self._streams:
            self._streams[target.device] = torch.cuda.current_stream(target.device)
        end_bytes = start_bytes + target.numel() * dtype.itemsize
        self._windows[storage].append(
            _Window(start_bytes, end_bytes, dtype, target, raw, may_overflow)
        )

    def add_tensor(self, tensor: Tensor, target: Any) -> None:
        """Have a tensor's elements copied into a target of its shape."""
        assert tensor.storage
        if not tensor.elements:
            return
        dtype = build.torch_dtype(tensor.dtype)
        order = sorted(range(len(tensor.shape)), key=lambda axis: -tensor.strides[axis])
        shape = tuple(tensor.shape[axis] for axis in order)
        dense = zip(order, shape, contiguous_strides(shape), strict=True)
        if not tensor.lazy and all(
            size == 1 or tensor.strides[a] == step for a, size, step in dense
        ):
            self.add(tensor.storage, tensor.offset_bytes, dtype, target.permute(order))
            return
        # The tensor has gaps or repeats, so its whole span is received first.
        span = torch.empty(tensor.span_elements, dtype=dtype, device="cpu")
        self.add(tensor.storage, tensor.offset_bytes, dtype, span)
        view = span.as_strided(tensor.shape, tensor.strides)
        torch._utils.set_tensor_metadata(view, dict.fromkeys(tensor.lazy, True))
        self._afterwards.append((target, view))

    def begin(self) -> list[Chunk]:
        """Place the storages that came with the outline, and return the chunks that are needed."""
        for storage in self._windows:
            for at in range(0, len(storage.inline or b""), CHUNK_BYTES):
                self._place(storage, at, memoryview(storage.inline or b"")[at : at + CHUNK_BYTES])
        self._storage_map = StorageMap(self._windows)
        return self._outline.chunks_of(self._windows)

    def home(self, chunk: Chunk) -> memoryview | None:
        """Return the target's own memory for a chunk to be received into, if that is allowed.

        It is if one target takes the whole chunk as it is, and may hold unchecked bytes.
        """
        storages = self._storage_map.storages_in(chunk)
        if not self._is_unseen or len(storages) != 1 or storages[0] in self._outline.big_endian:
            return None
        window, *others = self._windows[storages[0]]
        at = chunk.offset - (storages[0].offset or 0) - window.start_bytes
        if others or window.raw is None or not 0 <= at <= len(window.raw) - chunk.size_bytes:
            return None
        return memoryview(window.raw)[at : at + chunk.size_bytes]

    def deliver(self, chunk: Chunk, data: memoryview) -> None:
        for storage in self._storage_map.storages_in(chunk):
            at = (storage.offset or 0) - chunk.offset
            part = data[max(0, at) : at + storage.size_bytes]
            if storage in self._outline.big_endian:
                width = dtypes.lookup(storage.tensors[0].dtype).word_bytes
                part = memoryview(content.swapped(part, width))
            self._place(storage, max(0, -at), part)

    def _place(self, storage: Storage, start: int, data: memoryview) -> None:
        for window in self._windows[storage]:
            low, high = max(start, window.start_bytes), min(start + len(data), window.end_bytes)
            if low >= high:
                continue
            part, at = data[low - start : high - start], low - window.start_bytes
            if window.raw is not None:
                np.copyto(window.raw[at : at + len(part)], np.frombuffer(part, np.uint8))
                continue
            ring = self._ring(window.target.device)
            with ring.staged(part) as staged, torch.inference_mode():
                source = staged.view(window.dtype)
                if window.may_overflow:
                    require_fit(source, window.target.dtype)
                if window.dtype != window.target.dtype or not window.target.is_contiguous():
                    source = source.to(window.target.device, non_blocking=ring.is_asynchronous)
                copy_flat(window.target, at // window.dtype.itemsize, source, ring.is_asynchronous)

    def _ring(self, device: Any) -> Ring:
        if (key := (threading.get_ident(), device)) not in self._rings:
            self._rings[key] = Ring(device, self._streams.get(device))
        return self._rings[key]

    def settle(self) -> None:
        """Wait for the copies under way. Nothing that they use may be freed before this."""
        for ring in self._rings.values():
            ring.finish()

    def finish(self) -> None:
        """Fill the targets of the tensors that had gaps or repeats."""
        with torch.inference_mode():
            for target, source in self._afterwards:
                target.copy_(source)


def is_narrower(new: Any, old: Any) -> bool:
    are_floats = new.is_floating_point and old.is_floating_point
    return bool(are_floats and torch.finfo(new).max < torch.finfo(old).max / 2)


def require_fit(source: Any, dtype: Any) -> None:
    """Raise `Overflow` if a finite value is too large for this dtype."""
    sizes = (source.float() if source.itemsize == 1 else source).abs()
    largest = torch.finfo(dtype).max
    if len(sizes) and (most := sizes.nan_to_num_(0, 0).max().item()) > largest:
        raise Overflow(
            f"A tensor holds {most:.6g}, and {dtype} reaches only {largest:.6g}. Choose a wider "
            "dtype."
        )


def copy_flat(target: Any, start: int, source: Any, non_blocking: bool = False) -> None:
    """Copy into a run of the target's elements in row-major order, whatever its strides."""
    if target.is_contiguous() or target.ndim == 1:
        target.view(-1)[start : start + len(source)].copy_(source, non_blocking=non_blocking)
        return
    width = target[0].numel()
    while len(source):
        row, within = divmod(start, width)
        if within or len(source) < width:
            count = min(len(source), width - within)
            copy_flat(target[row], within, source[:count], non_blocking)
        else:
            count = len(source) // width * width
            rows = target[row : row + count // width]
            rows.copy_(source[:count].view(rows.shape), non_blocking=non_blocking)
        start, source = start + count, source[count:]
