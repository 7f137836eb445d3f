"""One reading of the nodes of every format: which are tensors, and which are plain values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptd.formats import torch7
from ckptd.formats.description import Sliced, Tensor, contiguous_strides
from ckptd.formats.pickles import dtensors, tensors, tree
from ckptd.formats.pickles.nodes import Call, Global, Mapping, Persistent, as_bytes, class_of
from ckptd.formats.pickles.tensors import TensorReader, View
from ckptd.types.text import printable, shorten

REBUILD_PARAMETER = "torch._utils._rebuild_parameter"
REBUILD_FROM_TYPE = "torch._tensor._rebuild_from_type_v2"
_VARIABLE = Global("torch.autograd.variable", "Variable", 0)  # gives the tensor that it is given
WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")
_REBUILD_META = "torch._utils._rebuild_meta_tensor_no_storage"
# Tensors that are more than one plain array.
COMPOSITE = {
    "torch._utils._rebuild_qtensor": "quantized",
    "torch._utils._rebuild_sparse_tensor": "sparse",
    "torch._utils._rebuild_nested_tensor": "nested",
    _REBUILD_META: "meta",
}
_VALUE_MODULES = ("numpy.", "pathlib.", "datetime.", "decimal.", "fractions.", "uuid.", "_codecs.")
_VALUE_CALLS = {
    "torch.device",
    "torch.Size",
    *(f"builtins.{n}" for n in ("complex", "slice", "range", "bytearray", "bytes")),
}
_SHOWN_ITEMS = 8


@dataclass(eq=False)
class BareStorage:
    """A storage that stands by itself, seen as a flat tensor."""

    tensor: Tensor


def call(path: str, *args: Any) -> Call:
    module, _, name = path.rpartition(".")
    return Call(Global(module, name, 0), args, 0)


def canonical(node: Any) -> Any:
    """Return a node in one spelling: a plain tensor as a `Tensor`, and any device as the CPU.

    A tensor comes without its attributes, which `attributes` gives.
    """
    while type(node) is Call and node.path.startswith(tree.JIT_WRAPPERS) and node.args:
        node = node.args[0]
    if type(node) is Call and tensors.attributes(node) is not None:
        path, args = tensors.unwrap(node)
        if path == _VARIABLE.path and len(args) == 1:  # as `with_attributes` spells it
            node = args[0]
    if type(node) is Persistent:
        if type(node.target) is View:
            return BareStorage(TensorReader().read(node, "")[0])
        return node.target or class_of(node)
    if type(node) is Tensor:
        return _as_torch_has_it(node)
    if type(node) is not Call:
        return node
    path, args = tensors.unwrap(node)
    if path == "torch.device":
        return call(path, "cpu")
    if path in COMPOSITE:
        return node if args is node.args else call(path, *args)
    arrays = TensorReader().read(node, "")
    if path in tensors.PARAMETERS and len(arrays) != 1:
        return node if tensors.attributes(node) is None else call(REBUILD_PARAMETER, *args[:3])
    if not arrays:
        if (at := tensors.DEVICE_ARGUMENT.get(node.path, len(args))) < len(args):
            return Call(node.callee, (*args[:at], "cpu", *args[at + 1 :]), 0, state=node.state)
        return node
    if path not in tensors.PARAMETERS and (hollow := arrays[0]).storage is None:
        dtype = Global("torch", hollow.dtype, 0)
        return call(_REBUILD_META, dtype, hollow.shape, hollow.strides, False)
    if path in tensors.PARAMETERS and "Variable" not in path:
        inner = args[0] if args else None
        is_composite = type(inner) is Call and tensors.unwrap(inner)[0] in COMPOSITE
        requires_grad = args[1] is True if len(args) > 1 else "float" in arrays[0].dtype
        return call(
            REBUILD_PARAMETER,
            inner if is_composite else arrays[0],
            requires_grad,
            call("collections.OrderedDict"),
        )
    return arrays[0]


def attributes(node: Any) -> Any:
    """The state of a tensor that `canonical` leaves out, or None if there is none.

    That is its Python attributes, such as a quantized weight's scale. Where torch has no dtype for
    its packed elements, it is their dtype and shape.
    """
    if type(node) is Tensor and node.dtype != _as_torch_has_it(node).dtype == "uint8":
        return Mapping.of([("packed_dtype", node.dtype), ("packed_shape", node.shape)])
    state = tensors.attributes(node) if type(node) is Call else None
    return state if fields(state) and canonical(node) is not node else None


def fields(state: Any) -> list[tuple[Any, Any]]:
    """The names and values in an object's state. One in a form of its own is called `state`."""
    tables = state if type(state) is tuple and len(state) == 2 else (state,)  # a dict, and slots
    if all(table is None or type(table) is Mapping for table in tables):
        return [pair for table in tables if table for pair in table.pairs()]
    return [("state", state)]


def tensor_class(node: Any) -> Global:
    """The class of a tensor that has attributes."""
    named = node.args[1] if type(node) is Call and tensors.attributes(node) is not None else None
    return named if type(named) is Global else Global("torch", "Tensor", 0)


def with_attributes(node: Any) -> Any:
    """Return the canonical node, in a call that gives a tensor its attributes if it has any."""
    if (state := attributes(node)) is None:
        return canonical(node)
    return call(REBUILD_FROM_TYPE, _VARIABLE, tensor_class(node), (canonical(node),), state)


def is_wrapper(node: Any) -> bool:
    """Whether it is a tensor subclass that only holds other tensors, as torchao's weights do."""
    return type(node) is Call and tensors.attributes(node) is not None and canonical(node) is node


def is_packed(node: Any) -> bool:
    """Whether it is a tensor of codes that its attributes decode. A cast leaves all of it alone."""
    if attributes(node) is None:
        return is_wrapper(node) and not dtensors.is_dtensor(node)
    array = plain_array(node)
    return array is None or array.dtype not in WIDE_FLOATS


def _as_torch_has_it(tensor: Tensor) -> Tensor:
    """Give a tensor of packed 4-bit or 6-bit elements the dtype and shape of torch's.

    safetensors counts such elements one by one, and torch counts bytes.
    """
    if (
        tensor.dtype not in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
        or tensor.storage is None
    ):
        return tensor
    in_pairs = tensor.dtype == "float4_e2m1fn" and tensor.shape and tensor.shape[-1] % 2 == 0
    shape = (
        (*tensor.shape[:-1], tensor.shape[-1] // 2) if in_pairs else (tensor.storage.size_bytes,)
    )
    return Tensor(
        tensor.name,
        "float4_e2m1fn_x2" if in_pairs else "uint8",
        shape,
        contiguous_strides(shape),
        tensor.storage,
    )


def plain_array(node: Any) -> Tensor | Sliced | None:
    """The tensor that a node is, unless it is composite."""
    node = canonical(node)
    if type(node) is Call and node.path == REBUILD_PARAMETER:
        node = node.args[0]
    return (
        node.tensor
        if type(node) is BareStorage
        else node
        if type(node) in (Tensor, Sliced)
        else None
    )


def composite_kind(node: Any) -> str:
    node = canonical(node)
    if type(node) is Call and node.path == REBUILD_PARAMETER and node.args:
        node = canonical(node.args[0])
    return (
        COMPOSITE.get(tensors.unwrap(node)[0], "composite") if type(node) is Call else "composite"
    )


def is_foreign(node: Any) -> bool:
    """Whether it is an object of Lua or TorchScript, whose class does not exist in Python."""
    return type(node) is Call and node.path.partition(".")[0] in (torch7.PACKAGE, "__torch__")


def class_name(node: Call) -> str:
    path = node.path
    if path == "copyreg._reconstructor" and node.args and type(node.args[0]) is Global:
        path = node.args[0].path
    return path.removeprefix(f"{torch7.PACKAGE}.").removeprefix("__torch__.") or "object"


def is_value(node: Any) -> bool:
    """Whether it is a scalar, something like a date or a numpy array, or a list of scalars."""
    if type(node) is Call:
        return node.path in _VALUE_CALLS or node.path.startswith(_VALUE_MODULES)
    if type(node) in (list, tuple):
        return all(
            type(item) not in (Call, Mapping, list, tuple, Persistent, Tensor, Sliced)
            for item in node
        )
    return (
        not node.flat if type(node) is Mapping else type(node) not in (Persistent, Tensor, Sliced)
    )


def show(node: Any, depth: int = 0) -> str:
    """Spell a value on one line."""
    if type(node) is Global:
        return printable(node.path)
    if type(node) in (list, tuple) and depth < 3:
        shown = [show(item, depth + 1) for item in node[:_SHOWN_ITEMS]]
        if len(node) > _SHOWN_ITEMS:
            shown.append(f"... {len(node):,} items")
        return ("[{}]" if type(node) is list else "({})").format(", ".join(shown))
    if type(node) is Mapping and not node.flat:
        return "{}"
    if type(node) is Call and depth < 3:
        if arrays := tensors.from_numpy(node, ""):
            return _show_numpy(arrays[0])
        if node.path == "_codecs.encode":
            return show(as_bytes(node))
        arguments = ", ".join(show(arg, depth + 1) for arg in node.args[:_SHOWN_ITEMS])
        return f"{printable(class_name(node))}({arguments})"
    if isinstance(node, str | bytes):
        return shorten(
            printable(repr(node[:200] if isinstance(node, bytes) else str(node[:200]))), 120
        )
    return repr(node) if node is None or is_number(node) else "..."


def is_number(node: Any) -> bool:
    """Whether a node is a float, or an int that is short enough to print."""
    return isinstance(node, float) or (isinstance(node, int) and node.bit_length() < 256)


def _show_numpy(array: Tensor) -> str:
    if array.shape == () and array.storage and array.storage.inline:
        return repr(np.frombuffer(array.storage.inline, array.dtype)[0].item())
    return f"numpy {array.dtype} {list(array.shape)}"
