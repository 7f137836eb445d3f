"""Recognising torch's storages and tensors among a pickle's nodes."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ckptd.formats import dtypes, limits
from ckptd.formats.description import Refusal, Storage, Tensor, contiguous_strides, damage
from ckptd.formats.pickles.nodes import Call, Global, Persistent, Pickle, as_bytes
from ckptd.types.text import printable, shorten

_UTILS = "torch._utils."
_FROM_NUMPY = (_UTILS + "_rebuild_xla_tensor", _UTILS + "_rebuild_device_tensor_from_numpy")
_FROM_CPU = _UTILS + "_rebuild_device_tensor_from_cpu_tensor"
_DENSE = {_UTILS + "_rebuild_tensor", _UTILS + "_rebuild_tensor_v2", _UTILS + "_rebuild_tensor_v3"}
_PARAMETERS = {
    _UTILS + "_rebuild_parameter",
    _UTILS + "_rebuild_parameter_v2",
    _UTILS + "_rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
    "torch.autograd.variable.Variable",
}
_FROM_TYPE = {
    f"torch.{module}._rebuild_from_type{suffix}"
    for module in ("tensor", "_tensor")
    for suffix in ("", "_v2")
}
_TYPED_CLASS = re.compile(r"torch\.(cuda\.)?[A-Za-z0-9]*Tensor$")
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}

# Rebuild functions that take a device of their own, and where in their arguments.
DEVICE_ARGUMENT = {
    **dict.fromkeys((*_FROM_NUMPY, _FROM_CPU), 2),
    _UTILS + "_rebuild_wrapper_subclass": 6,
}


def is_storage_id(value: Any) -> bool:
    return type(value) is tuple and len(value) >= 5 and _is(value[0], "storage")


def _is(value: Any, text: str) -> bool:
    return isinstance(value, str) and value == text


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def unwrap(call: Call) -> tuple[str, tuple[Any, ...]]:
    """The function and arguments that do the work, seen through a tensor subclass's wrapper."""
    path, args = call.path, call.args
    if path in _FROM_TYPE and len(args) == 4 and type(args[0]) is Global and type(args[2]) is tuple:
        return args[0].path, args[2]
    return path, args


def attributes(call: Call) -> Any:
    """The Python attributes that were saved with a tensor, which may hold more tensors."""
    if len(call.args) == 4 and (call.path in _FROM_TYPE or call.path in _PARAMETERS):
        return call.args[3]
    return None


class _View(NamedTuple):
    storage: Storage
    dtype: str
    device: str
    offset_bytes: int
    size_bytes: int


class TensorReader:
    """Collects a pickle's storages, and turns its nodes into tensors on request."""

    def __init__(self, pickle: Pickle, *, legacy: bool, base: int) -> None:
        self.storages: dict[str, Storage] = {}
        self.element_bytes: dict[str, int] = {}
        self._base = base
        self._views: dict[Persistent, _View] = {}
        for reference in pickle.persistent:
            value = reference.id
            if not (
                legacy and type(value) is tuple and len(value) == 4 and _is(value[0], "module")
            ):
                self._views[reference] = self._view(reference, legacy)

    def _malformed(self, node: Call | Persistent, problem: str) -> Refusal:
        opcode = "REDUCE" if type(node) is Call else "BINPERSID"
        offset = self._base + node.start
        message = f"The pickle's opcode {opcode} at byte {offset:,} {problem}."
        return damage("malformed", message, offset=offset)

    def _view(self, reference: Persistent, legacy: bool) -> _View:
        if not is_storage_id(reference.id) or len(reference.id) != (6 if legacy else 5):
            raise self._malformed(reference, "refers to something that is not a storage")
        _, cls, key, device, count = reference.id[:5]
        class_name = cls.name if type(cls) is Global else ""
        untyped = class_name in ("UntypedStorage", "_UntypedStorage")
        if untyped and legacy:
            raise damage(
                "load_failed",
                "The file holds a dtype, such as float8 or uint16, that torch writes to the "
                "legacy format but cannot read back from it.",
                offset=self._base + reference.start,
                hint="Save again without _use_new_zipfile_serialization=False.",
            )
        dtype = (
            "uint8" if untyped else dtypes.CLASS_PREFIXES.get(class_name.removesuffix("Storage"))
        )
        keyed = isinstance(key, str) or _is_count(key)
        if not (dtype and keyed and isinstance(device, str) and _is_count(count)):
            raise self._malformed(reference, "has a storage with a bad type, key, device or size")

        key, width = str(key), dtypes.lookup(dtype).size_bytes
        storage = self.storages.get(key)
        if storage is None:
            storage = self.storages[key] = Storage(key, count * width)
            self.element_bytes[key] = width
        offset_bytes, size_bytes = 0, storage.size_bytes
        if legacy and (window := reference.id[5]) is not None:
            if not (type(window) is tuple and len(window) == 3 and all(map(_is_count, window[1:]))):
                raise self._malformed(reference, "has a bad view of a storage")
            offset_bytes = min(window[1] * width, size_bytes)
            size_bytes = min(window[2] * width, size_bytes - offset_bytes)
        return _View(storage, dtype, _device_name(device), offset_bytes, size_bytes)

    def read(self, node: Call | Persistent, name: str, depth: int = 0) -> list[Tensor]:
        """The arrays of the tensor that a node builds, values first. Empty if it builds none."""
        if isinstance(node, Persistent):
            if (view := self._views.get(node)) is None:
                return []
            count = view.size_bytes // dtypes.lookup(view.dtype).size_bytes
            return [self._dense(node, name, (node, 0, (count,), (1,)))]

        def inner(child: Any, part: str = "") -> list[Tensor]:
            found = self.read(child, name, depth + 1) if type(child) is Call and depth < 8 else []
            for tensor in found:
                tensor.part = tensor.part or part
            return found

        path, args = unwrap(node)
        state = node.state if type(node.state) is tuple else ()
        if path in _DENSE:
            explicit = args[6] if path.endswith("v3") and len(args) > 6 else None
            return [self._dense(node, name, args, explicit)]
        if path in _PARAMETERS:
            return inner(state[0] if state else args[0] if args else None)
        if path == _UTILS + "_rebuild_qtensor":
            scheme = args[4] if len(args) > 4 and type(args[4]) is tuple else ()
            helpers = zip(scheme[1:], ("scales", "zero_points"), strict=False)
            return [self._dense(node, name, args), *(t for h in helpers for t in inner(*h))]
        if (
            path.startswith(_UTILS + "_rebuild_sparse")
            and len(args) == 2
            and type(args[1]) is tuple
        ):
            arrays = [array for item in args[1] for array in inner(item)]
            parts = ["indices"] if len(arrays) == 2 else ["compressed_indices", "plain_indices"]
            for array, part in zip(arrays[:-1], parts, strict=False):
                array.part = part
            return arrays[-1:] + arrays[:-1]
        if path == _UTILS + "_rebuild_nested_tensor":
            helpers = zip(args, ("", "sizes", "strides", "offsets"), strict=False)
            return [tensor for helper in helpers for tensor in inner(*helper)]
        if path == _UTILS + "_rebuild_meta_tensor_no_storage" and len(args) >= 3:
            shape, strides = self._geometry(node, args[1], args[2])
            return [Tensor(name, _dtype_name(args[0]), shape, strides, None, device="meta")]
        if (path == _FROM_CPU or path in _FROM_NUMPY) and len(args) >= 3:
            found = inner(args[0]) if path == _FROM_CPU else _from_numpy(args[0], name)
            for tensor in found:
                tensor.device = _device_name(args[2]) if isinstance(args[2], str) else tensor.device
            return found
        if len(state) == 4 and type(state[0]) is Persistent and _TYPED_CLASS.match(path):
            return [self._dense(node, name, state)]  # as torch wrote tensors until 2017
        return []

    def _geometry(
        self, node: Call | Persistent, shape: Any, strides: Any
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape, strides = _counts(shape), _counts(strides)
        if shape is None or strides is None or len(shape) != len(strides):
            raise self._malformed(node, "builds a tensor with a bad shape or bad strides")
        limits.enforce("A tensor's number of dimensions", len(shape), limits.DIMENSIONS)
        return shape, strides

    def _dense(
        self, node: Call | Persistent, name: str, args: tuple[Any, ...], dtype: Any = None
    ) -> Tensor:
        view = self._views.get(args[0]) if len(args) >= 4 and type(args[0]) is Persistent else None
        if view is None or not _is_count(args[1]):
            raise self._malformed(node, "builds a tensor with no storage or a bad offset")
        shape, strides = self._geometry(node, args[2], args[3])
        dtype_name = view.dtype if dtype is None else _dtype_name(dtype)
        bits = dtypes.lookup(dtype_name).bits
        start = view.offset_bytes + args[1] * bits // 8
        tensor = Tensor(name, dtype_name, shape, strides, view.storage, start, view.device)
        span = tensor.span_elements
        needed = -(-(args[1] + span) * bits // 8)
        if span and needed > view.size_bytes:
            raise damage(
                "missing_data",
                f"The storage of {tensor.label} has {view.size_bytes:,} bytes, "
                f"but its shape needs {needed:,}.",
                offset=self._base + node.start,
                tensor=name,
                hint="The tensor's memory was freed before the save, as FSDP does outside "
                "its state_dict calls, or the file is damaged. Save again.",
            )
        return tensor


def _counts(value: Any) -> tuple[int, ...] | None:
    if type(value) is Call and value.path == "torch.Size" and value.args:
        value = value.args[0]
    if type(value) in (tuple, list) and all(map(_is_count, value)):
        return tuple(value)
    return None


def _dtype_name(node: Any) -> str:
    return shorten(printable(str(node.name))) if type(node) is Global else "unknown"


def _device_name(text: str) -> str:
    return shorten(printable(str(text)), 64)


def _from_numpy(array: Any, name: str) -> list[Tensor]:
    """XLA tensors were saved as numpy arrays, whose bytes lie inside the pickle."""
    if type(array) is not Call:
        return []
    if type(array.state) is tuple and len(array.state) == 5:
        _, shape, dtype, _, raw = array.state
    elif array.path.endswith("._frombuffer") and len(array.args) >= 4:
        raw, dtype, shape = array.args[:3]
    else:
        return []
    code = dtype.args[0] if type(dtype) is Call and dtype.args else None
    data, counts = as_bytes(raw), _counts(shape)
    match = re.fullmatch(r"([fiucb])(\d\d?)", code) if isinstance(code, str) else None
    if data is None or counts is None or match is None or len(counts) > limits.DIMENSIONS:
        return []
    kind = "bool" if match[1] == "b" else f"{_NUMPY_KINDS[match[1]]}{8 * int(match[2])}"
    storage = Storage(name, len(data), inline=data)
    return [Tensor(name, kind, counts, contiguous_strides(counts), storage)]
