"""`Client.load`: a version's tensors, streamed into memory or mapped from the store."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import torch

from ckptd.client import transfer
from ckptd.client.loading.placement import Placement
from ckptd.client.versions import Version
from ckptd.formats import dtypes
from ckptd.formats.arrays import Array, Arrays
from ckptd.formats.description import Sliced, Storage, Tensor
from ckptd.objects import build, casting
from ckptd.objects.flatten import never_cast, place_of, tensors_of
from ckptd.objects.outline import Outline
from ckptd.system import sums
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk
from ckptd.types.text import human_size


class Devices:
    """Maps the device that a tensor was saved on to the one that it is loaded to.

    `wanted` is a device, a map from saved devices to new ones, or "original".
    """

    def __init__(self, wanted: Any) -> None:
        self._only = None
        self._by_saved: dict[str, Any] = {}
        if isinstance(wanted, Mapping):
            self._by_saved = {str(saved): _usable(new) for saved, new in wanted.items()}
        elif wanted != "original":
            self._only = _usable("cpu" if wanted is None else wanted)

    def for_saved(self, saved: str | None) -> Any:
        """Return the device to load to. As with `map_location`, one that a map omits stays."""
        if self._only is not None:
            return self._only
        if (saved := saved or "cpu") not in self._by_saved:
            kind = self._by_saved.get(saved.partition(":")[0])
            self._by_saved[saved] = _usable(saved) if kind is None else kind
        return self._by_saved[saved]


def _usable(device: Any) -> Any:
    if (found := build.usable(device)).type == "meta":
        raise CkptdError("The device 'meta' cannot be used here: it holds no values.")
    return found


def require_room(needed: Mapping[Any, int]) -> None:
    for device, size_bytes in needed.items():
        if (free := free_bytes(device)) is not None and size_bytes > free:
            raise CkptdError(
                f"This needs {human_size(size_bytes)} on {device}, which has {human_size(free)} "
                "free. Select less, choose a smaller dtype, or use load_into."
            )


def free_bytes(device: Any) -> int | None:
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0]
    if torch.cuda.get_device_properties(device).is_integrated:
        # It shares the host's memory. CUDA counts the page cache as used, though that gives way.
        free = max(free, psutil.virtual_memory().available + psutil.swap_memory().free)
    return int(free + cached)


def receive(version: Version, placement: Placement) -> None:
    """Deliver every chunk that the placement needs, from the store or the network."""
    try:
        missing = transfer.from_store(version, placement.begin(), placement.deliver)
        transfer.from_network(version, missing, placement.deliver, home=placement.home)
    finally:
        placement.settle()
    placement.finish()


class LoadedArrays:
    """Loads and verifies some arrays of an outline, for `build` to make objects of."""

    def __init__(
        self,
        version: Version,
        outline: Outline,
        wanted: Sequence[Array],
        where: Devices,
        dtype: str | None,
    ) -> None:
        self.arrays = Arrays(lambda storage: _no_file())
        self._outline, self._where, self._dtype = outline, where, dtype
        self._spared = never_cast(outline.root) if dtype else set()
        self._wholes: dict[Sliced, Any] = {}
        self._storages: dict[Storage, Any] = {}
        firsts = {a.storage: a for a in reversed(wanted) if isinstance(a, Tensor) and a.storage}
        sliced = [array for array in wanted if isinstance(array, Sliced)]

        needed: Counter[Any] = Counter()
        for array in list[Array]([*firsts.values(), *sliced]):
            needed[self._device(array)] += self._size_bytes(array)
        require_room(needed)

        if version.local_path:
            self._storages = _mapped(
                version, outline, [t for t in firsts.values() if self._is_as_stored(t)]
            )
        placement = Placement(outline, is_unseen=True)
        try:
            for storage, tensor in firsts.items():
                if storage not in self._storages:
                    self._allocate(storage, tensor, placement)
            for array in sliced:
                self._allocate_whole(array, placement)
        except torch.OutOfMemoryError as error:
            raise CkptdError(str(error).partition(". See")[0]) from None
        receive(version, placement)

    def _device(self, array: Array) -> Any:
        return self._where.for_saved(next((t.device for t in tensors_of(array)), None))

    def _new_dtype(self, array: Array) -> str:
        """Return the dtype that an array is loaded as.

        A storage is cast as a whole, so that its tensors go on sharing it.
        """
        storage = array.storage if isinstance(array, Tensor) else None
        if (
            self._dtype is None
            or place_of(array) in self._spared
            or (
                storage
                and (storage in self._outline.raw or len({t.dtype for t in storage.tensors}) > 1)
            )
        ):
            return array.dtype
        return casting.target_of(array.dtype, self._dtype)

    def _size_bytes(self, array: Array) -> int:
        old, new = (
            dtypes.lookup(name).size_bytes for name in (array.dtype, self._new_dtype(array))
        )
        if isinstance(array, Tensor) and array.storage:
            return array.storage.size_bytes if old == new else array.storage.size_bytes // old * new
        return array.elements * new

    def _is_as_stored(self, tensor: Tensor) -> bool:
        """Whether the tensor's storage can be mapped from the mirror just as it lies."""
        storage = tensor.storage
        assert storage
        if not (storage.offset and storage.size_bytes) or storage in self._outline.big_endian:
            return False
        if any(storage.offset % dtypes.lookup(t.dtype).size_bytes for t in storage.tensors):
            return False
        return bool(self._new_dtype(tensor) == tensor.dtype and self._device(tensor).type == "cpu")

    def _allocate(self, storage: Storage, tensor: Tensor, placement: Placement) -> None:
        buffer = torch.empty(
            self._size_bytes(tensor), dtype=torch.uint8, device=self._device(tensor)
        )
        self._storages[storage] = buffer.untyped_storage()
        if (dtype := self._new_dtype(tensor)) == tensor.dtype:
            placement.add(storage, 0, torch.uint8, buffer)
        elif len(buffer):
            target = buffer.view(build.torch_dtype(dtype))
            has_no_garbage = sum(t.elements for t in storage.tensors) >= len(target)
            placement.add(
                storage, 0, build.torch_dtype(tensor.dtype), target, checked=has_no_garbage
            )

    def _allocate_whole(self, sliced: Sliced, placement: Placement) -> None:
        dtype = build.torch_dtype(self._new_dtype(sliced))
        self._wholes[sliced] = torch.empty(sliced.shape, dtype=dtype, device=self._device(sliced))
        add_array(placement, sliced, self._wholes[sliced])

    def storage(self, tensor: Tensor) -> tuple[Any, Any]:
        assert tensor.storage
        return self._storages[tensor.storage], build.torch_dtype(self._new_dtype(tensor))

    def assembled(self, sliced: Sliced) -> Any:
        return self._wholes[sliced]


def add_array(placement: Placement, array: Array, target: Any) -> None:
    if isinstance(array, Tensor):
        placement.add_tensor(array, target)
        return
    for origin, tensor in array.slices:
        box = tuple(slice(at, at + size) for at, size in zip(origin, tensor.shape, strict=True))
        placement.add_tensor(tensor, target[box])


def _no_file() -> Any:
    raise AssertionError("only arrays inside the outline are read this way")


def _mapped(version: Version, outline: Outline, tensors: list[Tensor]) -> dict[Storage, Any]:
    """Map the tensors' storages privately from the mirror.

    Returns none of them unless every byte is as the outline says.
    """
    storages = [tensor.storage for tensor in tensors if tensor.storage]
    files = {}
    try:
        for index in {storage.file for storage in storages}:
            path, size_bytes = version.manifest.files[index]
            with open(os.path.join(version.local_path, path), "rb") as file:
                # torch cannot map a path that is not UTF-8. It refuses a file that is too short.
                mapping = torch.UntypedStorage.from_file(
                    f"/dev/fd/{file.fileno()}", False, size_bytes
                )
            files[index] = mapping
    except (OSError, RuntimeError):
        return {}
    views = {
        index: memoryview(torch.empty(0, dtype=torch.uint8, device="cpu").set_(mapping).numpy())
        for index, mapping in files.items()
    }

    is_own = version.lister is not None

    def wrong(batch: Sequence[Chunk]) -> list[Chunk]:
        return [
            c
            for c in batch
            if not sums.matches(c, views[c.file][c.offset :][: c.size_bytes], is_from_lister=is_own)
        ]

    if transfer.in_parallel(outline.chunks_of(storages), wrong):
        return {}
    return {s: files[s.file][s.offset : (s.offset or 0) + s.size_bytes] for s in storages}
