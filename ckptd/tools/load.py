"""`ckptd.load`: any checkpoint as Python objects, with none of its code run."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from ckptd.formats import dtypes
from ckptd.formats.arrays import BLOCK_BYTES, Arrays
from ckptd.formats.description import Sliced, Storage, Tensor
from ckptd.objects import build, selection
from ckptd.tools import source


def load(path: str | os.PathLike[str], *, device: Any = "cpu", select: str | None = None) -> Any:
    """Check a checkpoint of any format or layout, and return what it holds.

    `select` is a prefix of tensor names, such as "model"; only that part is brought into memory.
    An object whose class is not among a few plain ones comes back as an `Inert`. A damaged
    checkpoint raises `BadCheckpoint`.
    """
    device = build.usable(device)
    with source.opened(os.fsdecode(path)) as save:
        source.require_sound(save)
        return build.build(selection.select(save.root, select), _FromFiles(save.arrays, device))


class _FromFiles:
    def __init__(self, arrays: Arrays, device: Any) -> None:
        self.arrays = arrays
        self._device = device
        self._storages: dict[Storage, Any] = {}

    def storage(self, tensor: Tensor) -> tuple[Any, Any]:
        assert tensor.storage
        if tensor.storage not in self._storages:
            size = tensor.storage.size_bytes
            blocks = (
                self.arrays.read(tensor, at, min(BLOCK_BYTES, size - at))
                for at in range(0, size, BLOCK_BYTES)
            )
            self._storages[tensor.storage] = self._filled(size, blocks).untyped_storage()
        return self._storages[tensor.storage], build.torch_dtype(tensor.dtype)

    def assembled(self, sliced: Sliced) -> Any:
        size = sliced.elements * dtypes.lookup(sliced.dtype).size_bytes
        flat = self._filled(size, self.arrays.blocks(sliced))
        return flat.view(build.torch_dtype(sliced.dtype)).reshape(sliced.shape)

    def _filled(self, size_bytes: int, blocks: Iterable[bytes]) -> Any:
        buffer, at = torch.empty(size_bytes, dtype=torch.uint8, device="cpu"), 0
        view = memoryview(buffer.numpy())
        for block in blocks:
            view[at : at + len(block)] = block
            at += len(block)
        return buffer.to(self._device)
