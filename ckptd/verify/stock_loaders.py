"""Runs in the load worker: the real loaders, given only allow-listed globals.

Whatever else a pickle names gets an inert stand-in, numpy included, since its object arrays can
be made to follow raw pointers. A failure is the file's only if no stand-in can have caused it.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import os
import pickle
import tarfile
import types
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import safetensors
import torch

from ckptd.formats import nemo_tar, torch_zip, zip_read
from ckptd.formats.dcp_likeness import Likenesses
from ckptd.formats.dcp_metadata import Item
from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.pickles.nodes import modern_path
from ckptd.formats.pickles.tensors import DEVICE_ARGUMENT
from ckptd.formats.reader import FileReader, Window
from ckptd.system import memory
from ckptd.types.report import Finding

warnings.simplefilter("ignore")
# Before 2.8, torch checks a sparse tensor's indices, even those that `skip_data` has left unread.
torch._utils._sparse_tensors_to_validate = collections.deque(maxlen=0)

_REBUILDERS = (
    "tensor",
    "tensor_v2",
    "tensor_v3",
    "parameter",
    "parameter_with_state",
    "qtensor",
    "sparse_tensor",
    "nested_tensor",
    "meta_tensor_no_storage",
    "device_tensor_from_cpu_tensor",
)
_VALUES: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    **{f"builtins.{n}": getattr(builtins, n) for n in ("set", "frozenset", "complex", "slice")},
    **{
        f"torch.{name}": value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype | torch.qscheme)
    },
    **{
        f"torch.{c.__name__}": c
        for c in (*torch._tensor_classes, *torch._storage_classes)
        if c.__module__ == "torch"
    },
}
_OUT_OF_MEMORY = ("allocate memory", "out of memory", "bad_alloc", "unable to mmap")


class _Refused(Exception):
    """torch turned down arguments that were all real."""


class _StandIn:
    dump_patches = False  # torch would otherwise write a .patch file for a legacy module

    def __new__(cls, *args: Any, **kwargs: Any) -> _StandIn:
        return object.__new__(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> _StandIn:
        return _StandIn()

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.given = state

    __setitem__ = append = extend = add = _ignore


class _Lean:
    """Takes its fields out of their dict, which the unpickler holds on to until it ends."""

    def __setstate__(self, state: Any) -> None:
        for fields in filter(None, state if type(state) is tuple else [state]):
            for name, value in fields.items():
                object.__setattr__(self, name, value)
            fields.clear()


def _holds_stand_in(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return depth < 3 and any(_holds_stand_in(item, depth + 1) for item in value)
    return isinstance(value, _StandIn) or (isinstance(value, type) and issubclass(value, _StandIn))


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            if _holds_stand_in(args):
                return _StandIn()
            raise _Refused(_describe(error)) from error

    return call


def _on_device(position: int) -> Callable[..., Any]:
    """Stands in for a rebuild function that needs numpy or a user's class; tries its device."""

    def rebuild(*args: Any) -> _StandIn:
        torch.empty(0, device=args[position])
        return _StandIn()

    return rebuild


def _from_type(function: Any, cls: Any, args: Any, state: Any) -> Any:
    return function(*args)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{path: _on_device(position) for path, position in DEVICE_ARGUMENT.items()},
    **{f"torch._utils._rebuild_{n}": getattr(torch._utils, f"_rebuild_{n}") for n in _REBUILDERS},
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.device": torch.device,
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type": _from_type,
    "torch._tensor._rebuild_from_type_v2": _from_type,
}


def _restricted_pickle(stand_ins: dict[str, type]) -> Any:
    """Return a pickle module that gives a stand-in for each global that is not allowed."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            path = modern_path(module, name)
            if path in _VALUES:
                return _VALUES[path]
            if path in _FUNCTIONS and path not in stand_ins:
                return _guarded(_FUNCTIONS[path])
            if path not in stand_ins:
                stand_ins[path] = type("StandIn", (_StandIn,), {"__module__": "<stand-in>"})
            return stand_ins[path]

    module: Any = types.ModuleType("restricted_pickle")
    module.Unpickler = Unpickler
    module.load = lambda file, **options: Unpickler(file, **options).load()
    return module


def _load_torch(path: str, stand_ins: dict[str, type], *, zipped: bool) -> None:
    # Mapping the mirror, or skipping the data where it cannot be mapped, keeps memory flat.
    with contextlib.nullcontext() if zipped else torch.serialization.skip_data():
        restricted = _restricted_pickle(stand_ins)
        torch.load(
            path, pickle_module=restricted, weights_only=False, mmap=zipped, encoding="latin1"
        )


def _load_torchscript(path: str, stand_ins: dict[str, type]) -> None:
    """Load a TorchScript archive's data alone.

    `torch.load` would hand it to `torch.jit.load`, which runs the archive's own code.
    """
    mapped = torch.UntypedStorage.from_file(path, False, os.path.getsize(path))
    archive = torch._C.PyTorchFileReader(path)
    stand_ins["torch._utils._rebuild_sparse_tensor"] = _StandIn  # libtorch's takes other arguments
    torch.serialization._load(archive, None, _restricted_pickle(stand_ins), overall_storage=mapped)


def _load_metadata(path: str, stand_ins: dict[str, type]) -> Any:
    """Load DCP's metadata with its own data classes, of which there are millions of objects."""
    from torch.distributed.checkpoint import metadata

    sizes: dict[torch.Size, torch.Size] = {}

    def shared_size(*args: Any) -> torch.Size:
        return sizes.setdefault(size := torch.Size(*args), size)

    class Unpickler(_restricted_pickle(stand_ins).Unpickler):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            cls = vars(metadata).get(name) if module == metadata.__name__ else None
            if not (isinstance(cls, type) and cls.__module__ == module):
                cls = super().find_class(module, name)
            if name in ("ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"):
                return type(name, (cls, _Lean) if module == metadata.__name__ else (_Lean, cls), {})
            return _guarded(shared_size) if (module, name) == ("torch", "Size") else cls

    with open(path, "rb") as file, memory.without_collection():
        return Unpickler(file).load()


def _load_dcp(path: str, stand_ins: dict[str, type]) -> None:
    """Load a DCP save by the steps of its reader, which would unpickle without restriction."""
    from torch import serialization
    from torch.distributed.checkpoint import utils

    directory = os.path.dirname(os.readlink(path))
    by_file, likenesses, for_items = defaultdict(list), Likenesses(), _restricted_pickle(stand_ins)
    for index, stand_in in _load_metadata(path, stand_ins).storage_data.items():
        place = getattr(stand_in, "given", None) or vars(stand_in)
        if not place.get("transform_descriptors"):
            by_file[place["relative_path"]].append((index, place))
    for name, held in by_file.items():
        if not os.path.exists(shard := os.path.join(directory, name)):
            continue  # another node has it, and loads it
        with open(shard, "rb") as file, FileReader(shard) as reader:
            for index, place in held:
                at, size_bytes = place["offset"], place["length"]
                item = Item(index.fqn, index.offset, name, at, size_bytes, False)
                # The loader would read the same bytes of it as of one that it has loaded.
                if likenesses.recognise(reader, item) or reader.read(at, 4) != zip_read.LOCAL_MAGIC:
                    continue
                view = utils._create_file_view(file, at, size_bytes)
                stand_ins.clear()  # only its own can be why it fails
                # A slice's bytes are left unread; an object may need its own.
                with (
                    contextlib.nullcontext() if index.offset is None else serialization.skip_data()
                ):
                    # `torch.load` would run an item that is TorchScript.
                    serialization._load(torch._C.PyTorchFileReader(view), "cpu", for_items)
                with contextlib.suppress(Refusal, OtherFormat):
                    part = torch_zip.describe(Window(reader, at, size_bytes), "item.pt")
                    likenesses.learn(reader, item, part)


def _load_member(file: Any, stand_ins: dict[str, type]) -> None:
    """Load a torch file in an archive. `torch.load` would run one that is TorchScript."""
    restricted, serialization = _restricted_pickle(stand_ins), torch.serialization
    with serialization.skip_data():
        if serialization._is_zipfile(file):
            serialization._load(torch._C.PyTorchFileReader(file), None, restricted)
        else:
            serialization._legacy_load(file, None, restricted, encoding="latin1")


def _load_sb3(path: str, stand_ins: dict[str, type]) -> None:
    from torch.distributed.checkpoint import utils

    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.filename.endswith(".pth"):
                # A member's own `seek` would read all that it passes over. The mirror's are stored.
                archive.open(info).close()  # leaves the file at the member's first byte
                _load_member(utils._create_file_view(file, file.tell(), info.file_size), stand_ins)


def _load_nemo(path: str, stand_ins: dict[str, type]) -> None:
    with tarfile.open(path, "r:") as archive:
        for info in archive:
            if info.isreg() and os.path.basename(info.name) == nemo_tar.WEIGHTS:
                _load_member(archive.extractfile(info), stand_ins)


def _load_safetensors(path: str, stand_ins: dict[str, type]) -> None:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            file.metadata()
    except Exception as error:
        if "unknown variant" in str(error):  # a dtype that is newer than this safetensors
            raise NotImplementedError(_describe(error)) from error
        raise


_LOADERS: dict[str, Callable[[str, dict[str, type]], None]] = {
    "torch-zip": lambda path, stand_ins: _load_torch(path, stand_ins, zipped=True),
    "torch-legacy": lambda path, stand_ins: _load_torch(path, stand_ins, zipped=False),
    "torch-tar": lambda path, stand_ins: _load_torch(path, stand_ins, zipped=False),
    "torchscript": _load_torchscript,
    "safetensors": _load_safetensors,
    "dcp": _load_dcp,
    "sb3-zip": _load_sb3,
    "nemo": _load_nemo,
}


def load(loader: str, path: str) -> tuple[str, str] | None:
    """Load a mirror's file. Returns None, or `load_failed` or `load_skipped` with the reason."""
    stand_ins: dict[str, type] = {}
    fd = os.open(path, os.O_RDONLY)
    try:
        # torch picks a loader by the path's extension, and cannot map a path that is not UTF-8.
        _LOADERS[loader](f"/dev/fd/{fd}", stand_ins)
    except Exception as error:
        text = str(error) if isinstance(error, _Refused) else _describe(error)
        ours = isinstance(error, MemoryError | RecursionError | OSError | NotImplementedError)
        if ours or any(sign in text for sign in _OUT_OF_MEMORY):
            return "load_skipped", text
        if stand_ins and not isinstance(error, _Refused):
            return "load_skipped", f"a stand-in for one of the file's classes fell short ({text})"
        return "load_failed", text
    finally:
        os.close(fd)
    return None


def judge_models(mirror: str, name: str) -> list[Finding]:
    """Return a mirror's `config_mismatch` findings, with transformers as their judge."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}  # read as they are imported
    from ckptd.verify import library  # its imports would slow down every worker's start

    return library.mismatches(mirror, name)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
