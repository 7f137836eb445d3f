"""`ckptd.load`: any checkpoint as Python objects, with none of its code run."""

import os
from typing import Any

from ckptd.formats import dtypes
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Sliced, Storage, Tensor
from ckptd.objects import build
from ckptd.tools import asked, source


def load(
    path: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    select: str | None = None,
    lossy: bool = False,
) -> Any:
    """Check a checkpoint of any format or layout, and return what it holds.

    `select` is a prefix of tensor names, such as "model"; only that part is brought into memory.
    If that would leave the model's head behind, it raises `Mismatch` unless `lossy` is set.
    An object whose class is not among a few plain ones comes back as an `Inert`. Damage to
    what was asked for raises `BadCheckpoint`.
    """
    device = build.usable(device)
    with source.opened(os.fsdecode(path)) as save:
        root, _ = asked.whole_part(save, select, lossy=lossy)
        return build.build(root, _FromFiles(save.arrays, device))


class _FromFiles:
    def __init__(self, arrays: Arrays, device: Any) -> None:
        self.arrays = arrays
        self._device = device
        self._storages: dict[Storage, Any] = {}

    def storage(self, tensor: Tensor) -> tuple[Any, Any]:
        assert tensor.storage
        if tensor.storage not in self._storages:
            size = tensor.storage.size_bytes
            flat = build.from_blocks(size, self.arrays.storage_blocks(tensor, size))
            self._storages[tensor.storage] = flat.to(self._device).untyped_storage()
        return self._storages[tensor.storage], build.torch_dtype(tensor.dtype)

    def assembled(self, sliced: Sliced) -> Any:
        size = sliced.elements * dtypes.lookup(sliced.dtype).size_bytes
        flat = build.from_blocks(size, self.arrays.blocks(sliced)).to(self._device)
        return flat.view(build.torch_dtype(sliced.dtype)).reshape(sliced.shape)
