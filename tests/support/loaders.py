"""The stock loaders as the judge of a mirror."""

import pickle
import types
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptd
from ckptd.tools.convert import mirror

_REAL_MODULES = ("collections", "_codecs", "copyreg", "copy_reg", "numpy", "torch._utils")
_REAL_NAMES = {"set", "frozenset", "slice", "complex", "bytearray", "bytes", "list", "dict", "int"}


class StandIn:
    """Keeps everything that a pickle hands to an unknown class, so that it can be compared."""

    dump_patches = False

    def __new__(cls, *args, **kwargs):
        self = object.__new__(cls)
        self.given = [args, kwargs]
        return self

    def _keep(self, *args):
        vars(self).setdefault("given", []).append(args)

    __setstate__ = __setitem__ = append = extend = _keep


def _is_real(module, name):
    return (
        module.startswith(_REAL_MODULES)
        or module in ("torch", "torch._tensor", "torch.storage", "torch.serialization")
        or (module, name) == ("torch.nn.parameter", "Parameter")
        or (module in ("builtins", "__builtin__") and name in _REAL_NAMES | {"object"})
    )


def _pickle_module(cuda_classes_as_cpu):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module == "torch.cuda":
                assert cuda_classes_as_cpu, f"the mirror names torch.cuda.{name}"
                module = "torch"
            if _is_real(module, name) and "_rebuild_from_type" not in name:
                return super().find_class(module, name)
            return type(f"{module}.{name}", (StandIn,), {"__module__": "<stand-in>"})

    module = types.ModuleType("pickle_with_stand_ins")
    module.Unpickler = Unpickler
    module.load = lambda file, **options: Unpickler(file, **options).load()
    return module


def load(path, *, source=False):
    """What the stock loader returns: with no `map_location`, unless this is the source."""
    data = path.read_bytes()
    if data[8:9] == b"{":
        return dict(sorted(safetensors.torch.load(data).items()))
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        return torch.load(
            file,
            map_location="cpu" if source else None,
            pickle_module=_pickle_module(cuda_classes_as_cpu=source),
            weights_only=False,
            encoding="latin1",
        )


def convert(source, target):
    """Write the mirror if there is one to write, and return the source's report."""
    try:
        return mirror(source, target)
    except ckptd.BadCheckpoint:
        return ckptd.check(source)


def assert_mirrors(mirror, source):
    assert_same(load(mirror), load(source, source=True))


def assert_same_in_lua(mirror, source):
    """torchfile, an independent reader, sees the same objects, with CPU classes in the mirror."""
    torchfile = pytest.importorskip("torchfile")

    def outline(value, seen):
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, bytes):
            return value.replace(b"CudaTensor", b"FloatTensor")
        if isinstance(value, int | float | str | None):
            return repr(value)
        if id(value) in seen:
            return seen[id(value)][0]
        seen[id(value)] = len(seen), value
        if isinstance(value, torchfile.TorchObject):
            value = value.torch_typename(), value._obj
        return [
            outline(item, seen) for item in (value.items() if isinstance(value, dict) else value)
        ]

    assert b"torch.Cuda" not in mirror.read_bytes()
    ours, theirs = (
        outline(torchfile.load(path, use_list_heuristic=False), {}) for path in (mirror, source)
    )
    assert ours == theirs


def assert_same(actual, expected, ordered=True):
    """The same nesting, keys, values, dtypes, strides and sharing; any device is now the CPU."""
    if not ordered:
        actual, expected = dict(sorted(actual.items())), dict(sorted(expected.items()))
    assert _Outline(False).of(actual) == _Outline(True).of(expected)


class _Outline:
    def __init__(self, any_device_is_cpu):
        self.any_device_is_cpu = any_device_is_cpu
        self.seen = {}
        self.storages = {}

    def of(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu") if self.any_device_is_cpu else value
        if isinstance(value, ckptd.Inert):
            if id(value) in self.seen:
                return "the same object as", self.seen[id(value)][0]
            self.seen[id(value)] = len(self.seen), value
            return value.class_name, self.content(value)
        if isinstance(value, type) or callable(value):
            return getattr(value, "__name__", type(value).__name__)
        if isinstance(value, float | np.generic):
            return repr(value)
        if isinstance(value, tuple):
            return type(value).__name__, [self.of(item) for item in value]
        if isinstance(value, int | str | bytes | complex | None | torch.dtype | set | slice):
            return type(value), value
        if id(value) in self.seen:
            return "the same object as", self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        return type(value).__name__, self.content(value), self.of(getattr(value, "__dict__", None))

    def content(self, value):
        if isinstance(value, dict):
            return [(self.of(key), self.of(item)) for key, item in value.items()]
        if isinstance(value, list):
            return [self.of(item) for item in value]
        if isinstance(value, np.ndarray):
            flat = self.of(value.tolist()) if value.dtype == object else value.tobytes()
            return value.dtype.str, value.shape, flat
        if isinstance(value, torch.storage.TypedStorage):
            return value.dtype, self.storage(value._untyped_storage)
        if isinstance(value, torch.Tensor):
            return value.dtype, value.device, value.requires_grad, self.tensor(value.detach())
        return None

    def tensor(self, tensor):
        if tensor.is_nested:
            return self.of(tensor.unbind())
        if tensor.layout != torch.strided:
            return tensor.layout, self.of(tensor.to_dense())
        view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj()
        if tensor.is_meta:
            return view
        extra = self.of(tensor.dequantize()) if tensor.is_quantized else tensor.is_neg()
        return view, extra, self.storage(tensor.untyped_storage())

    def storage(self, storage):
        if storage._cdata not in self.storages:
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
            self.storages[storage._cdata] = len(self.storages), storage
            return data
        return "the same storage as", self.storages[storage._cdata][0]
