"""An object as the bytes of its file, laid out so that the helper can write them as they lie."""

import collections
import copyreg
import ctypes
import io
import json
import pickle
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch.utils.serialization import config

from ckptd.formats import safetensors, zip_write
from ckptd.types.errors import CkptdError

_ONE_THREAD_BYTES = 1 << 18  # below this, a call into torch costs more than the copy

Piece = Any  # bytes, an untyped storage or a tensor


@dataclass
class Image:
    """Where each part of a file lies. It refers to the tensors, and has not copied them."""

    pieces: list[tuple[int, Piece]] = field(default_factory=list)
    size_bytes: int = 0  # of the memory that it needs
    table_at: int | None = None  # for a zip: where the list of its records is, after the file

    def copy_into(self, buffer: memoryview) -> None:
        """Returns once every byte is there, a GPU's too."""
        target, streams = torch.frombuffer(buffer, dtype=torch.uint8), set[Any]()
        address = target.data_ptr()
        with torch.no_grad():
            for at, piece in self.pieces:
                if isinstance(piece, bytes):
                    buffer[at : at + len(piece)] = piece
                    continue
                if isinstance(piece, torch.UntypedStorage):
                    if (size := piece.nbytes()) < _ONE_THREAD_BYTES and piece.device.type == "cpu":
                        ctypes.memmove(address + at, piece.data_ptr(), size)
                        continue
                    piece = torch.empty(0, dtype=torch.uint8, device=piece.device).set_(piece)
                room = target[at : at + piece.nbytes].view(piece.dtype).view(piece.shape)
                # torch queues this on the current stream of the tensor's own device.
                room.copy_(piece, non_blocking=piece.is_cuda)
                if piece.is_cuda:
                    streams.add(torch.cuda.current_stream(piece.device))
        for stream in streams:
            stream.synchronize()

    @property
    def gpu(self) -> torch.device | None:
        """One of those that it lies on."""
        pieces = self.pieces if torch.cuda.is_initialized() else []
        devices = (piece.device for _, piece in pieces if not isinstance(piece, bytes))
        return next((device for device in devices if device.type == "cuda"), None)


def of_torch(obj: Any, pickle_module: Any, protocol: int) -> Image:
    """The zip that `torch.save` writes, less the bytes around each record, which need its CRC."""
    data, storages = _pickled(obj, pickle_module, protocol)
    alignment = getattr(config.save, "storage_alignment", 64)
    records: list[tuple[str, Any]] = [
        ("data.pkl", data),
        (".format_version", b"1"),
        (".storage_alignment", b"%d" % alignment),
        ("byteorder", sys.byteorder.encode()),
        *((f"data/{key}", storage) for key, storage in enumerate(storages)),
        ("version", b"3\n"),
        (".data/serialization_id", b"%040d" % uuid.uuid4().int),
    ]
    table = [
        (f"archive/{name}", len(piece) if type(piece) is bytes else piece.nbytes())
        for name, piece in records
    ]
    offsets, table_at = zip_write.places(table, alignment)
    text = json.dumps([alignment, table]).encode()
    pieces = [(at, piece) for at, (_, piece) in zip(offsets, records, strict=True)]
    return Image([*pieces, (table_at, text)], table_at + len(text), table_at)


class _Reference(tuple[Any, ...]):
    """What a pickle holds in place of a storage."""


def _pickled(obj: Any, module: Any, protocol: int) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Pickle as `torch.save` does, which has no way to hand over its storages uncopied."""
    storages: list[torch.UntypedStorage] = []
    keys: dict[int, str] = {}
    dtypes: dict[int, torch.dtype] = {}  # by address
    classes = {d: getattr(torch, n) for d, n in torch.storage._dtype_to_storage_type_map().items()}
    kinds = (_Reference, torch.TypedStorage, torch.UntypedStorage)

    def reference(storage: torch.UntypedStorage, dtype: torch.dtype, kind: type) -> _Reference:
        if (address := storage.data_ptr()) and dtypes.setdefault(address, dtype) != dtype:
            raise RuntimeError("Cannot save tensors that view the same data as different types.")
        if (key := keys.get(storage._cdata)) is None:
            key = keys[storage._cdata] = str(len(storages))
            storages.append(storage)
        location = torch.serialization.location_tag(storage)
        return _Reference(("storage", kind, key, location, storage.nbytes() // dtype.itemsize))

    def persistent_id(value: Any) -> tuple[Any, ...] | None:
        if type(value) not in kinds and not isinstance(value, torch.TypedStorage):
            return None
        if isinstance(value, torch.TypedStorage):
            value = reference(value._untyped_storage, value.dtype, classes[value.dtype])
        elif isinstance(value, torch.UntypedStorage):
            value = reference(value, torch.uint8, torch.UntypedStorage)
        return tuple(value)

    def reduce(tensor: torch.Tensor) -> Any:
        """What torch gives for a plain tensor, in a fifth of its time."""
        kind = classes.get(tensor.dtype) if tensor.is_cpu or tensor.is_cuda else None
        is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        if kind is None or is_odd or tensor.layout != torch.strided or vars(tensor):
            return tensor.__reduce_ex__(protocol)
        storage = reference(tensor.untyped_storage(), tensor.dtype, kind)
        view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        hooks: Any = collections.OrderedDict()
        return torch._utils._rebuild_tensor_v2, (storage, *view, tensor.requires_grad, hooks)

    methods: dict[str, Any] = {"persistent_id": staticmethod(persistent_id)}
    if module is pickle:
        methods["dispatch_table"] = collections.ChainMap(
            {torch.Tensor: reduce}, copyreg.dispatch_table
        )
    type("Pickler", (module.Pickler,), methods)(file := io.BytesIO(), protocol=protocol).dump(obj)
    found = storages.copy()
    storages.clear()  # the class lives until the next collection, and must not keep them
    return file.getvalue(), found


def of_safetensors(obj: Any, path: str) -> Image:
    """Tensors that share memory each get a copy, since the format has no sharing."""
    if not isinstance(obj, Mapping):
        raise CkptdError(f"Cannot save {path}: safetensors holds only a dict of tensors.")
    forms = {}
    for key, tensor in obj.items():
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        is_dense = is_plain and tensor.layout == torch.strided and not tensor.is_nested
        dtype = str(tensor.dtype).removeprefix("torch.") if is_dense else ""
        if not (isinstance(key, str) and safetensors.can_hold(key, dtype)):
            raise CkptdError(
                f"Cannot save {path}: safetensors holds only plain, dense tensors under names, "
                f"which {key!r} is not. A name that ends in .pt takes anything."
            )
        forms[key] = dtype, tuple(tensor.shape)
    header, starts = safetensors.header_of(forms, {})
    pieces: list[tuple[int, Piece]] = [(len(header) + at, obj[key]) for key, at in starts.items()]
    size_bytes = len(header) + sum(tensor.nbytes for tensor in obj.values())
    return Image([(0, header), *pieces], size_bytes)


def stream(image: Image, file: IO[bytes]) -> None:
    """Write an image that is no zip, a tensor at a time."""
    for _, piece in image.pieces:
        if isinstance(piece, torch.Tensor) and piece.nbytes:
            Image([(0, piece)]).copy_into(room := memoryview(bytearray(piece.nbytes)))
            file.write(room)
        elif isinstance(piece, bytes):
            file.write(piece)
