"""Walking a saved object to find its tensors and give each its name."""

from collections.abc import Iterable, Iterator
from typing import Any

from ckptd.formats import limits
from ckptd.formats.description import Tensor
from ckptd.formats.pickles.nodes import Call, Mapping, Persistent, Pickle
from ckptd.formats.pickles.tensors import TensorReader, attributes

_BRANCHES = (Call, Persistent, Mapping, list, tuple)
_DICT_CLASSES = ("collections.OrderedDict", "collections.defaultdict")
# Left out of names, so that a whole module's tensors are named like those of its state dict.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
# A container that stands in two places is named in both, until this many extra visits are spent.
_REVISITS = 1_000_000

Child = tuple[str | None, Any]  # the step that it adds to the name, and the node


def escape_key(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def find_tensors(pickle: Pickle, reader: TensorReader) -> list[Tensor]:
    found: list[Tensor] = []
    seen: set[int] = set()
    ancestors: set[int] = set()
    revisits = _REVISITS
    # Each level: its children, its name, whether it is in an optimizer or is one, and its id.
    levels: list[tuple[Iterator[Child], str | None, bool, bool, int]] = [
        (iter([(None, pickle.root)]), None, False, False, 0)
    ]
    while levels:
        children, prefix, in_optimizer, is_optimizer, owner = levels[-1]
        if (child := next(children, None)) is None:
            ancestors.discard(owner)
            levels.pop()
            continue
        key, node = child
        name = prefix if key is None else key if prefix is None else f"{prefix}/{key}"
        limits.enforce("The length of a tensor's name", len(name or ""), limits.NAME_CHARS)
        inside = in_optimizer or (is_optimizer and key == "state")

        if type(node) in (Call, Persistent) and (arrays := reader.read(node, name or "")):
            for tensor in arrays:
                tensor.in_optimizer = inside
                if tensor.storage:
                    tensor.storage.tensors.append(tensor)
            found += arrays
            limits.enforce("The number of tensors", len(found), limits.TENSORS)
            node = attributes(node) if type(node) is Call else None
        if type(node) not in _BRANCHES or id(node) in ancestors:
            continue
        repeated = id(node) in seen
        if repeated and (revisits <= 0 or (type(node) is Call and node.path not in _DICT_CLASSES)):
            continue
        below = [child for child in _children(node) if type(child[1]) in _BRANCHES]
        if repeated:
            revisits -= 1 + _width(node)
        seen.add(id(node))
        if below:
            optimizer = {"state", "param_groups"} <= {key for key, _ in below}
            ancestors.add(id(node))
            levels.append((iter(below), name, inside, optimizer, id(node)))
            limits.enforce("The depth of nesting", len(levels), limits.NESTING)
    return found


def top_level_count(root: Any, keys: Iterable[str]) -> int | None:
    """The first of these keys that holds a whole number at the top of the saved object."""
    if type(root) not in (Mapping, Call):
        return None
    counts = {key: v for key, v in _children(root) if type(v) is int and 0 <= v < 1 << 63}
    return next((counts[key] for key in keys if key in counts), None)


def _width(node: Any) -> int:
    table: Any = node.entries if type(node) is Call else node
    return (
        len(table.flat)
        if type(table) is Mapping
        else len(table)
        if type(table) in (list, tuple)
        else 0
    )


def _children(node: Any) -> Iterator[Child]:
    if type(node) is Mapping:
        yield from _keyed(node.pairs())
    elif type(node) is Call:
        yield from _members(node)
    elif type(node) in (list, tuple):
        yield from ((str(i), item) for i, item in enumerate(node) if type(item) in _BRANCHES)


def _members(call: Call) -> Iterator[Child]:
    args = call.args[2:] if call.path == "copyreg._reconstructor" else call.args
    if call.path in _DICT_CLASSES and len(args) == 1 and type(args[0]) is list:  # from Python 2
        yield from _keyed(p for p in args[0] if type(p) in (list, tuple) and len(p) == 2)
    elif (state := attributes(call)) is not None:  # a tensor subclass that only wraps others
        yield None, state
    elif len(args) == 1 and not call.allocates_only:
        yield None, args[0]
    else:
        yield from _children(args)
    yield from _children(call.entries)
    yield from _children(call.items)
    slotted = type(call.state) is tuple and len(call.state) == 2 and type(call.state[1]) is Mapping
    for state in call.state if slotted else (call.state,):
        if type(state) is Mapping:
            yield from ((None if k in _MODULE_TABLES else k, v) for k, v in _children(state))
        else:
            yield None, state


def _keyed(pairs: Iterable[Any]) -> Iterator[Child]:
    for position, (key, value) in enumerate(pairs):
        yield escape_key(_key_text(key) or ("" if isinstance(key, str) else f"#{position}")), value


def _key_text(key: Any) -> str | None:
    if isinstance(key, str):
        return str(key)
    if _is_plain(key) or (type(key) is tuple and len(key) <= 16 and all(map(_is_plain, key))):
        return repr(key)
    return None


def _is_plain(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= 256
    return value is None or isinstance(value, str | bytes | float | bool)
