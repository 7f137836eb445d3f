"""Building Python objects and tensors from nodes, without running any code of a checkpoint."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch

from ckptd.formats import dtypes, recursion
from ckptd.formats.arrays import Arrays
from ckptd.formats.description import Sliced, Tensor
from ckptd.formats.pickles import tensors, tree
from ckptd.formats.pickles.nodes import Call, Global, Mapping, as_bytes
from ckptd.formats.recursion import Task
from ckptd.objects import values
from ckptd.objects.values import BareStorage
from ckptd.types.errors import CkptdError
from ckptd.types.inert import Inert
from ckptd.types.text import shorten

# Each builds a value from values, and can do nothing else.
_BUILDERS: dict[str, Any] = {
    **{path: getattr(torch._utils, path.rpartition(".")[2]) for path in values.COMPOSITE},
    values.REBUILD_PARAMETER: lambda data, requires_grad, hooks: torch.nn.Parameter(
        data, requires_grad
    ),
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch.device": torch.device,
    "torch.Size": torch.Size,
    "builtins.complex": complex,
    "builtins.slice": slice,
    "builtins.range": range,
}
_LARGEST_KEY = 1000  # parts of a tuple, which hashing visits one by one


class Memory(Protocol):
    """Where the tensors' elements are."""

    arrays: Arrays

    def storage(self, tensor: Tensor) -> tuple[Any, Any]:
        """The untyped storage that holds a tensor's, and the dtype that its elements now have."""

    def assembled(self, sliced: Sliced) -> Any: ...


def usable(device: Any) -> Any:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        why = str(error).partition("\n")[0]
        raise CkptdError(f"The device '{device}' cannot be used here: {shorten(why)}") from None


def torch_dtype(name: str) -> Any:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CkptdError(f"This torch has no dtype {name}.")
    return dtype


def from_blocks(size_bytes: int, blocks: Iterable[bytes]) -> Any:
    """Return a flat uint8 tensor on the CPU that holds these blocks, one after another."""
    buffer, at = torch.empty(size_bytes, dtype=torch.uint8, device="cpu"), 0
    view = memoryview(buffer.numpy())
    for block in blocks:
        view[at : at + len(block)] = block
        at += len(block)
    return buffer


def build(node: Any, memory: Memory) -> Any:
    try:
        return recursion.run(_Builder(memory).build(node))
    finally:
        torch._utils._validate_loaded_sparse_tensors()


class _Builder:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._built: dict[int, tuple[Any, Any]] = {}  # holds each node, to keep its id unique

    def build(self, original: Any) -> Task:
        if id(original) in self._built:
            return self._built[id(original)][1]
        value = yield from self._without_attributes(original)
        if (state := values.attributes(original)) is not None and isinstance(value, torch.Tensor):
            yield self._update(vars(value), values.fields(state))  # so that no setter runs
        return value

    def _without_attributes(self, original: Any) -> Task:
        node = values.canonical(original)

        def keep(value: Any) -> Any:
            self._built[id(original)] = original, value
            return value

        if type(node) in (Tensor, Sliced, BareStorage):
            return keep(self._tensor(node))
        if type(node) is tuple:
            return keep(tuple((yield self._extend([], node))))
        if type(node) is list:
            return (yield self._extend(keep([]), node))
        if type(node) is Mapping:
            return (yield self._update(keep({}), node.pairs()))
        if type(node) is Global:
            constant = vars(torch).get(node.name) if node.module == "torch" else None
            return (
                constant if isinstance(constant, torch.dtype | torch.qscheme) else Inert(node.path)
            )
        if type(node) is Call:
            return (yield self._call(node, keep))
        return str(node) if isinstance(node, str) else node

    def _extend(self, target: list[Any], nodes: Any) -> Task:
        for node in nodes:
            target.append((yield self.build(node)))
        return target

    def _update(self, target: Any, pairs: Any) -> Task:
        for key, node in pairs:
            key = _hashable((yield self.build(key)))
            target[key] = yield self.build(node)
        return target

    def _call(self, node: Call, keep: Any) -> Task:
        path, first = node.path, node.args[0] if node.args else None
        if path in _BUILDERS:
            args = yield self._extend([], node.args)
            try:
                return keep(_BUILDERS[path](*args))
            except Exception as error:
                raise CkptdError(
                    f"torch refuses a value that {path} builds: {shorten(str(error))}"
                ) from None
        if path in (*tree.DICT_CLASSES, "collections.Counter"):
            table = keep(
                {} if path.endswith("defaultdict") else getattr(collections, node.callee.name)()
            )
            items = first if type(first) is list else []
            listed = [pair for pair in items if type(pair) in (list, tuple) and len(pair) == 2]
            yield self._update(table, first.pairs() if type(first) is Mapping else listed)
            yield self._update(table, node.entries.pairs() if node.entries else ())
            if path.endswith("OrderedDict"):  # load_state_dict reads its `_metadata`
                yield self._update(vars(table), values.fields(node.state))
            return table
        if path in ("builtins.set", "builtins.frozenset") and type(first) is list:
            elements = map(_hashable, (yield self._extend([], first)))
            return keep(set(elements) if path == "builtins.set" else frozenset(elements))
        if path in ("_codecs.encode", "builtins.bytearray", "builtins.bytes"):
            data = as_bytes(first) or b""
            return keep(bytearray(data) if path.endswith("bytearray") else data)
        if found := tensors.from_numpy(node, ""):
            array = np.frombuffer(
                bytearray(b"".join(self._memory.arrays.blocks(found[0]))), found[0].dtype
            )
            return keep(array[0] if path.endswith("scalar") else array.reshape(found[0].shape))
        inert = keep(Inert(values.class_name(node)))
        for key, child in tree.entries(node):
            inert["value" if key is None else tree.unescape_key(key)] = yield self.build(child)
        return inert

    def _tensor(self, node: Tensor | Sliced | BareStorage) -> Any:
        array = node.tensor if isinstance(node, BareStorage) else node
        if isinstance(array, Sliced):
            return self._memory.assembled(array)
        storage, dtype = self._memory.storage(array)
        first = array.offset_bytes // dtypes.lookup(array.dtype).size_bytes
        if isinstance(node, BareStorage):
            width = dtypes.lookup(str(dtype).removeprefix("torch.")).size_bytes
            window = storage[first * width : (first + array.elements) * width]
            return torch.storage.TypedStorage(wrap_storage=window, dtype=dtype, _internal=True)
        tensor = torch.empty(0, dtype=dtype, device=storage.device)
        tensor.set_(storage, first, array.shape, array.strides)
        if array.lazy:
            torch._utils.set_tensor_metadata(tensor, dict.fromkeys(array.lazy, True))
        return tensor.requires_grad_(
            array.requires_grad and (dtype.is_floating_point or dtype.is_complex)
        )


def _hashable(key: Any) -> Any:
    """Return the key, or an `Inert` around it if it is unhashable or huge.

    Lua allows any value as a key.
    """
    pending, visited = [key], 0
    while pending and (visited := visited + 1) <= _LARGEST_KEY:
        item = pending.pop()
        if type(item) is tuple:
            pending += item
        elif item.__hash__ is None:
            break
    else:
        if visited <= _LARGEST_KEY:
            return key
    return Inert("key", value=key)
