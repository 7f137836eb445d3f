"""Recognising torch's tensors among a pickle's nodes."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from ckptd.formats import dtypes, limits
from ckptd.formats.description import Refusal, Storage, Tensor, contiguous_strides, damage
from ckptd.formats.pickles.nodes import Call, Global, Mapping, Persistent, as_bytes
from ckptd.types.text import printable, shorten

_UTILS = "torch._utils."
_FROM_NUMPY = (_UTILS + "_rebuild_xla_tensor", _UTILS + "_rebuild_device_tensor_from_numpy")
_FROM_CPU = _UTILS + "_rebuild_device_tensor_from_cpu_tensor"
_DENSE = {_UTILS + "_rebuild_tensor", _UTILS + "_rebuild_tensor_v2", _UTILS + "_rebuild_tensor_v3"}
_USUAL = _UTILS + "_rebuild_tensor_v2"
_MOST_GEOMETRIES = 4096
PARAMETERS = {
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
    return type(value) is tuple and len(value) >= 5 and value[0] == "storage"


def _is(value: Any, text: str) -> bool:
    return isinstance(value, str) and value == text


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def unwrap(call: Call) -> tuple[str, tuple[Any, ...]]:
    """The function and arguments that do the work, seen through a tensor subclass's wrapper."""
    path, args = call.path, call.args
    if path in _FROM_TYPE and len(args) == 4 and type(args[0]) is Global and type(args[2]) is tuple:
        return args[0].path, args[2]
    if path == _UTILS + "_rebuild_sparse_tensor" and len(args) in (6, 7):  # TorchScript's spelling
        layout = "torch.sparse_coo" if len(args) == 6 else "torch.sparse_csr"
        size = Call(Global("torch", "Size", 0), (args[1],), 0)
        return path, (
            Call(Global("torch.serialization", "_get_layout", 0), (layout,), 0),
            (*args[3:-1], size),
        )
    return path, args


def attributes(call: Call) -> Any:
    """The Python attributes that were saved with a tensor, which may hold more tensors."""
    if len(call.args) == 4 and (call.path in _FROM_TYPE or call.path in PARAMETERS):
        return call.args[3]
    return None


@dataclass(slots=True, eq=False)
class View:
    """What a persistent id sees of a storage."""

    storage: Storage
    dtype: str
    device: str
    offset_bytes: int
    size_bytes: int

    def window(self, start: int, count: int) -> View:
        width = dtypes.lookup(self.dtype).size_bytes
        offset = min(start * width, self.size_bytes)
        return replace(
            self, offset_bytes=offset, size_bytes=min(count * width, self.size_bytes - offset)
        )

    def tensor(
        self, name: str, start: int, shape: tuple[int, ...], strides: tuple[int, ...], at: int
    ) -> Tensor:
        """Make a tensor that looks into this view, and raise if it does not fit.

        `start` counts elements, and `at` is where the file describes the tensor.
        """
        limits.enforce("A tensor's number of dimensions", len(shape), limits.DIMENSIONS)
        bits = dtypes.lookup(self.dtype).bits
        offset = self.offset_bytes + start * bits // 8
        tensor = Tensor(name, self.dtype, shape, strides, self.storage, offset, self.device)
        span = tensor.span_elements
        if span >> 64 or tensor.elements >> 63:
            raise damage(
                "malformed",
                f"The shape of {tensor.label} is impossibly large.",
                offset=at,
                tensor=name,
            )
        needed = -(-(start + span) * bits // 8)
        if span and needed > self.size_bytes:
            raise damage(
                "missing_data",
                f"The storage of {tensor.label} has {self.size_bytes:,} bytes, "
                f"but its shape needs {needed:,}.",
                offset=at,
                tensor=name,
                hint="The tensor's memory was freed before the save, as FSDP does outside "
                "its state_dict calls, or the file is damaged. Save again.",
            )
        return tensor


class TensorReader:
    """Turns nodes into tensors. `base` is the offset of their pickle in its file."""

    def __init__(self, base: int = 0) -> None:
        self._base = base
        # By the ids of a shape and of strides, which `shortcut` shares among like tensors.
        self._sound: dict[tuple[int, int, int, str, int], tuple[int, Any, Any]] = {}

    def malformed(self, node: Call | Persistent, problem: str) -> Refusal:
        opcode = "REDUCE" if type(node) is Call else "BINPERSID"
        offset = self._base + node.start
        message = f"The pickle's opcode {opcode} at byte {offset:,} {problem}."
        return damage("malformed", message, offset=offset)

    def read(self, node: Any, name: str, depth: int = 0) -> list[Tensor]:
        """The arrays of the tensor that a node builds, values first. Empty if it builds none."""
        if type(node) is not Call:
            target = node.target if type(node) is Persistent else node
            if type(target) is View:
                count = target.size_bytes // dtypes.lookup(target.dtype).size_bytes
                return [self._dense(node, name, (node, 0, (count,), (1,)))]
            return [replace(target, name=name)] if type(target) is Tensor else []

        if node.path == _USUAL and (usual := self._read_usual(node, name)):
            return [usual]
        return self._read_any(node, name, depth)

    def _read_any(self, node: Call, name: str, depth: int) -> list[Tensor]:
        def inner(child: Any, part: str = "") -> list[Tensor]:
            is_storage = type(child) is Persistent and type(child.target) is View
            found = self.read(child, name, depth + 1) if depth < 8 and not is_storage else []
            for tensor in found:
                tensor.part = tensor.part or part
            return found

        path, args = unwrap(node)
        state = node.state if type(node.state) is tuple else ()
        if path in _DENSE:
            explicit = args[6] if path.endswith("v3") and len(args) > 6 else None
            tensor = self._dense(node, name, args, explicit)
            tensor.requires_grad = len(args) > 4 and args[4] is True
            if len(args) > 6 and type(args[-1]) is Mapping:
                tensor.lazy = tuple(
                    k
                    for k in ("conj", "neg")
                    if any(_is(key, k) and on is True for key, on in args[-1].pairs())
                )
            return [tensor]
        if path in PARAMETERS:
            return inner(state[0] if state else None) or inner(args[0] if args else None)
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
            found = inner(args[0]) if path == _FROM_CPU else from_numpy(args[0], name)
            for tensor in found:
                tensor.device = device_name(args[2]) if isinstance(args[2], str) else tensor.device
            return found
        if len(state) == 4 and type(state[0]) is Persistent and _TYPED_CLASS.match(path):
            return [self._dense(node, name, state)]  # as torch wrote tensors until 2017
        return []

    def _read_usual(self, node: Call, name: str) -> Tensor | None:
        """Read the usual dense tensor quickly, checking each geometry only the first time."""
        if len(node.args) != 6 or type(node.args[0]) is not Persistent:
            return None
        reference, start, shape, strides, requires_grad, _ = node.args
        view = reference.target
        if type(view) is not View or view.device == "meta" or view.offset_bytes:
            return None
        if type(start) is not int or not (type(shape) is type(strides) is tuple):
            return None
        key = id(shape), id(strides), start, view.dtype, view.size_bytes
        if (known := self._sound.get(key)) is None:
            tensor = self._dense(node, name, node.args)
            if len(self._sound) < _MOST_GEOMETRIES:
                self._sound[key] = tensor.offset_bytes, shape, strides  # which keeps the ids taken
        else:
            tensor = Tensor(name, view.dtype, shape, strides, view.storage, known[0], view.device)
        tensor.requires_grad = requires_grad is True
        return tensor

    def _geometry(
        self, node: Call | Persistent, shape: Any, strides: Any
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape, strides = as_counts(shape), as_counts(strides)
        if shape is None or strides is None or len(shape) != len(strides):
            raise self.malformed(node, "builds a tensor with a bad shape or bad strides")
        limits.enforce("A tensor's number of dimensions", len(shape), limits.DIMENSIONS)
        return shape, strides

    def _dense(
        self, node: Call | Persistent, name: str, args: tuple[Any, ...], dtype: Any = None
    ) -> Tensor:
        view = args[0].target if len(args) >= 4 and type(args[0]) is Persistent else None
        if type(view) is not View or not is_count(args[1]):
            raise self.malformed(node, "builds a tensor with no storage or a bad offset")
        if dtype is not None:
            view = replace(view, dtype=_dtype_name(dtype))
        if view.device == "meta":  # TorchScript gives it a storage, and writes none of that
            return Tensor(
                name, view.dtype, *self._geometry(node, args[2], args[3]), None, device="meta"
            )
        return view.tensor(
            name, args[1], *self._geometry(node, args[2], args[3]), self._base + node.start
        )


def as_counts(value: Any) -> tuple[int, ...] | None:
    if type(value) is Call and value.path == "torch.Size" and value.args:
        value = value.args[0]
    if type(value) in (tuple, list) and all(map(is_count, value)):
        return tuple(value)
    return None


def _dtype_name(node: Any) -> str:
    return shorten(printable(str(node.name))) if type(node) is Global else "unknown"


def device_name(text: str) -> str:
    return shorten(printable(str(text)), 64)


def numpy_dtype(dtype: Any) -> str | None:
    """torch's name for a pickled numpy dtype, if that is a plain little-endian number."""
    if type(dtype) is not Call or not dtype.args or not isinstance(dtype.args[0], str):
        return None
    match = re.fullmatch(r"([fiucb])(\d\d?)", dtype.args[0])
    if match is None or (
        type(dtype.state) is tuple and any(_is(item, ">") for item in dtype.state)
    ):
        return None
    name = "bool" if match[1] == "b" else f"{_NUMPY_KINDS[match[1]]}{8 * int(match[2])}"
    return name if name in dtypes.DTYPES else None


def from_numpy(array: Any, name: str) -> list[Tensor]:
    """Read a numpy array, whose bytes lie inside the pickle. XLA saved tensors as these."""
    if type(array) is not Call or not array.path.startswith("numpy."):
        return []
    if type(array.state) is tuple and len(array.state) == 5:
        _, shape, dtype, column_major, raw = array.state
    elif array.path.endswith("._frombuffer") and len(array.args) == 4:
        raw, dtype, shape, column_major = *array.args[:3], _is(array.args[3], "F")
    elif array.path.endswith(".scalar") and len(array.args) == 2:
        dtype, raw, shape, column_major = *array.args, (), False
    else:
        return []
    data, counts, kind = as_bytes(raw), as_counts(shape), numpy_dtype(dtype)
    if data is None or counts is None or kind is None or len(counts) > limits.DIMENSIONS:
        return []
    strides = (
        contiguous_strides(counts[::-1])[::-1]
        if column_major is True
        else contiguous_strides(counts)
    )
    tensor = Tensor(name, kind, counts, strides, Storage(name, len(data), inline=data))
    return [tensor] if tensor.elements * dtypes.lookup(kind).size_bytes == len(data) else []
