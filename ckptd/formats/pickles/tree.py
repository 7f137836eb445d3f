"""Walking a saved object to find its tensors and give each its name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from ckptd.formats import limits
from ckptd.formats.description import Sliced, Tensor
from ckptd.formats.pickles.nodes import Call, Mapping, Persistent
from ckptd.formats.pickles.tensors import TensorReader, attributes, is_count

STEP_KEYS = (
    "global_step",
    "global_steps",
    "step",
    "iteration",
    "iter_num",
    "iter",
    "steps",
    "num_updates",
)
DICT_CLASSES = ("collections.OrderedDict", "collections.defaultdict")
JIT_WRAPPERS = "torch.jit._pickle."  # these functions only return their first argument

_BRANCHES = (Call, Persistent, Mapping, list, tuple, Tensor, Sliced)
# Left out of names, so that a whole module's tensors are named like those of its state dict.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_STEP_HOLDERS = (
    "train_state",
    "trainer_state",
    "training_state",
    "trainer",
    "meta",
    "metadata",
    "extra_state",
)
# A container that stands in two places is named in both, while that costs at most this many visits
# and so many more for each first visit. Containers that share their parts can have endless names.
_REVISITS, _REVISITS_PER_VISIT, _MOST_REVISITS = 50_000, 8, 1_000_000

Child = tuple[str | None, Any]  # the step that it adds to the name, and the node


# A name, its node, the arrays of any tensor that the node builds, and if it is an optimizer's.
Visit = tuple[str, Any, list[Tensor], bool]


def escape_key(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def unescape_key(step: str) -> str:
    return step.replace("~1", "/").replace("~0", "~")


def find_tensors(root: Any, base: int = 0) -> list[Tensor]:
    """List the tensors of a saved object, and tell each storage which look into it."""
    found: list[Tensor] = []
    for _, _, arrays, in_optimizer in walk(root, base):
        for tensor in arrays:
            tensor.in_optimizer = in_optimizer
            if tensor.storage:
                tensor.storage.tensors.append(tensor)
        found += arrays
        if len(found) > limits.TENSORS:
            raise limits.exceeded("The number of tensors", len(found), limits.TENSORS)
    return found


def walk(
    root: Any, base: int = 0, is_value: Callable[[Any], bool] | None = None
) -> Iterator[Visit]:
    """Yield the tensors. With `is_value`, yield every node, and enter no plain value."""
    reader = TensorReader(base)
    seen: set[int] = set()
    ancestors: set[int] = set()
    revisits = _REVISITS
    # Each level: its children, its name, whether it is in an optimizer or is one, and its id.
    levels: list[tuple[Iterator[Child], str | None, bool, bool, int]] = [
        (iter([(None, root)]), None, False, False, 0)
    ]
    while levels:
        rest, prefix, in_optimizer, is_optimizer, owner = levels[-1]
        if (child := next(rest, None)) is None:
            ancestors.discard(owner)
            levels.pop()
            continue
        key, node = child
        name = prefix if key is None else key if prefix is None else f"{prefix}/{key}"
        if name and len(name) > limits.NAME_CHARS:
            raise limits.exceeded("The length of a tensor's name", len(name), limits.NAME_CHARS)
        inside = in_optimizer or (is_optimizer and key == "state")
        if (repeated := id(node) in seen) and _is_container(node):
            if revisits <= 0:
                continue
            revisits -= 1 + _width(node) + len(name or "") // 64

        arrays = reader.read(node, name or "")
        if arrays or is_value or type(node) is Sliced:
            yield name or "", node, arrays, inside
        if arrays:
            if type(node) is not Call or (node := attributes(node)) is None:
                continue
            repeated = id(node) in seen
        if type(node) not in _BRANCHES or id(node) in ancestors:
            continue
        if repeated and (arrays or not _is_container(node)):
            continue
        if not repeated:
            seen.add(id(node))
            revisits = min(revisits + _REVISITS_PER_VISIT * _width(node), _MOST_REVISITS)
        if is_value and is_value(node):
            continue
        below: Iterable[Child] = children(node)
        optimizer = False
        if type(node) not in (list, tuple):
            below = [child for child in below if is_value or type(child[1]) in _BRANCHES]
            optimizer = len({key for key, _ in below if key in ("state", "param_groups")}) == 2
        elif not is_value:
            below = (child for child in below if type(child[1]) in _BRANCHES)
        ancestors.add(id(node))
        levels.append((iter(below), name, inside, optimizer, id(node)))
        limits.enforce("The depth of nesting", len(levels) - 1, limits.NESTING)


def _is_container(node: Any) -> bool:
    if type(node) is Call:
        return node.path in DICT_CLASSES
    return type(node) in (list, tuple) or (type(node) is Mapping and not node.named_once)


def entries(node: Any, most: int | None = None) -> list[Child]:
    """List a node's children, seeing through those that add no step to a name.

    Only a leaf is left without a step. Of a container, only the first `most` are looked at.
    """
    found: list[Child] = []
    pending: list[Child] = [(None, node)]
    seen: set[int] = set()
    while pending:
        key, child = pending.pop()
        if key is not None or (child is not node and _is_leaf(child)):
            found.append((key, child))
        elif id(child) not in seen:
            seen.add(id(child))
            pending += reversed(list(islice(children(child), most)))
    return found


def _is_leaf(node: Any) -> bool:
    return type(node) not in (Call, Mapping, list, tuple) or bool(TensorReader().read(node, ""))


def lookup(node: Any, *steps: str) -> Any:
    """The node at a path, or None."""
    for step in steps:
        node = next((child for key, child in entries(node) if key == step), None)
    return node


def nest(branches: Iterable[tuple[Sequence[str | int], Any]]) -> Mapping:
    """Nested dicts with these nodes at these paths. A step that is a number is one into a list."""
    root = Mapping()
    tables: dict[tuple[int, str | int], Mapping] = {}
    for (*steps, last), node in branches:
        table = root
        for step in steps:
            if (id(table), step) not in tables:
                tables[id(table), step] = Mapping()
                table.flat += [step, tables[id(table), step]]
            table = tables[id(table), step]
        table.flat += [last, node]
    own = {id(table) for table in tables.values()}
    for table in (*reversed(tables.values()), root):
        table.flat[1::2] = [_as_list(v) if id(v) in own else v for v in table.flat[1::2]]
    return root


def _as_list(table: Mapping) -> Any:
    """Turn a table into a list, if its keys are indices.

    An item that held nothing, such as an empty dict, leaves a gap.
    """
    keys = table.flat[::2]
    if not all(is_count(key) and key < len(keys) + 1000 for key in keys):
        return table
    by_index = dict(table.pairs())
    return [by_index.get(index) for index in range(max(keys) + 1)]


def saved_step(root: Any) -> int | None:
    """A step counter at the top of the saved object, or in the trainer's state just below it."""
    if type(root) not in (Mapping, Call):
        return None
    wanted = {*STEP_KEYS, *_STEP_HOLDERS}
    pairs = root.pairs() if type(root) is Mapping else children(root)
    top = {key: value for key, value in pairs if isinstance(key, str) and key in wanted}
    tables: list[dict[Any, Any]] = [
        top,
        *(dict(entries(top[key])) for key in _STEP_HOLDERS if key in top),
    ]
    for table in tables:
        for key in STEP_KEYS:
            if is_count(table.get(key)):
                return int(table[key])
    return None


def _width(node: Any) -> int:
    table: Any = node.entries if type(node) is Call else node
    if type(table) is Mapping:
        return len(table.flat)
    return len(table) if type(table) in (list, tuple) else 0


def children(node: Any) -> Iterator[Child]:
    if type(node) is Mapping:
        return _keyed(node.pairs())
    if type(node) is Call:
        return _call_children(node)
    items = node if type(node) in (list, tuple) else ()
    return ((str(index), item) for index, item in enumerate(items))


def _call_children(call: Call) -> Iterator[Child]:
    args = call.args[2:] if call.path == "copyreg._reconstructor" else call.args
    if call.path in DICT_CLASSES and len(args) == 1 and type(args[0]) is list:  # from Python 2
        yield from _keyed(p for p in args[0] if type(p) in (list, tuple) and len(p) == 2)
    elif (state := attributes(call)) is not None:  # a tensor subclass that only wraps others
        yield None, state
    elif call.path == "collections.defaultdict":
        pass  # its argument is its factory
    elif (len(args) == 1 and not call.allocates_only) or (
        args and call.path.startswith(JIT_WRAPPERS)
    ):
        yield None, args[0]
    else:
        yield from children(args)
    yield from children(call.entries)
    yield from children(call.items)
    slotted = type(call.state) is tuple and len(call.state) == 2 and type(call.state[1]) is Mapping
    for state in call.state if slotted else (call.state,):
        if type(state) is Mapping:
            yield from ((None if k in _MODULE_TABLES else k, v) for k, v in children(state))
        elif state is not None:
            yield None, state


def _keyed(pairs: Iterable[Any]) -> Iterator[Child]:
    for position, (key, value) in enumerate(pairs):
        text = str(key) if isinstance(key, str) else _key_text(key) or f"#{position}"
        yield escape_key(text) if "~" in text or "/" in text else text, value


def _key_text(key: Any) -> str | None:
    if _is_plain(key) or (type(key) is tuple and len(key) <= 16 and all(map(_is_plain, key))):
        return repr(key)
    return None


def _is_plain(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= 256
    return value is None or isinstance(value, str | bytes | float | bool)
