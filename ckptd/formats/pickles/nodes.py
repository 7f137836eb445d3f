"""Inert stand-ins for what a pickle would build.

Numbers, bytes, lists and tuples stand for themselves. Nothing is ever hashed or compared, so a
hostile pickle cannot make that slow or recursive. Formats that are not pickles use the same nodes.
"""

from __future__ import annotations

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_LONGEST_TEXT = 128
_RECALLED_TEXT_BYTES = 96  # its span, and its places in lists


class Text(str):
    """One use of a string that `retag` may rewrite, with the span of the opcode that pushed it."""

    __slots__ = ("end", "literal", "start")
    start: int
    end: int
    literal: Text | None  # the use that spelt it out, if this one came from the memo


@dataclass(slots=True, eq=False)
class Global:
    """A class or function that a pickle names. It is never imported."""

    module: str  # one of torch's is a `Text` if it came from the stack, as with STACK_GLOBAL
    name: str
    start: int
    path: str = field(init=False)

    def __post_init__(self) -> None:
        self.path = modern_path(self.module, self.name)


def modern_path(module: str, name: str) -> str:
    """Return a global's dotted path under Python 3's names.

    Up to protocol 2, even Python 3 writes the names of Python 2, such as `commands.Popen`.
    """
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    return f"{module}.{name}"


@dataclass(slots=True, eq=False)
class Mapping:
    """A dict, whose keys need not be hashable here."""

    flat: list[Any] = field(default_factory=list)  # key, value, key, value
    named_once: bool = False  # part of a graph: it is named only where it is first met

    @classmethod
    def of(cls, pairs: Iterable[tuple[Any, Any]]) -> Mapping:
        return cls([item for pair in pairs for item in pair])

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.flat[::2], self.flat[1::2], strict=True)


@dataclass(slots=True, eq=False)
class Call:
    """The result of `callee(*args)`, with everything that the pickle then did to it."""

    callee: Any
    args: tuple[Any, ...]
    start: int
    allocates_only: bool = False  # NEWOBJ calls `__new__`, never `__init__`
    keywords: Any = None
    state: Any = None
    items: list[Any] | None = None
    entries: Mapping | None = None

    @property
    def path(self) -> str:
        return self.callee.path if type(self.callee) is Global else ""


@dataclass(slots=True, eq=False)
class Persistent:
    """A reference out of the pickle: to a storage or, in old files, to a tensor or a class."""

    id: Any
    start: int
    target: Any = None  # what its format bound it to: a `View` or a `Tensor`


@dataclass(eq=False)
class Pickle:
    """One parsed pickle. Offsets count from the start of `data`, which may hold several."""

    data: bytes
    start: int
    end: int = 0
    root: Any = None
    globals: list[Global] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    persistent: list[Persistent] = field(default_factory=list)
    builds: list[tuple[Any, Any, int]] = field(default_factory=list)  # target, state, offset
    recalled: list[Text] = field(default_factory=list)
    blobs: list[bytes] = field(default_factory=list)
    frames: list[tuple[int, int]] = field(default_factory=list)  # opcode offset, length


def use_of(value: str, start: int, end: int) -> str:
    """Return a string as a `Text` with its span, if `retag` may have to rewrite it.

    Only a device or a module of torch needs a span, and most of a state dict's are neither.
    """
    is_dotted_name = "." in value and not value.startswith("torch.")
    if is_dotted_name or value.isdigit() or value == "storage" or len(value) > _LONGEST_TEXT:
        return value
    text = Text(value)
    text.start, text.end, text.literal = start, end, None
    return text


def recall(pickle: Pickle, value: Text, start: int, end: int) -> tuple[Text, int]:
    """A further use of a string from the memo, and the bytes of memory that it takes."""
    text = Text(value)
    text.start, text.end = start, end
    text.literal = value if value.literal is None else value.literal
    pickle.recalled.append(text)
    return text, text.__sizeof__() + _RECALLED_TEXT_BYTES


def class_of(reference: Persistent) -> Global | None:
    """Return the class that a persistent id refers to, if it does.

    Old files refer to a class as (class, file, source), some with "module" before that.
    """
    value = reference.id
    is_class = type(value) is tuple and len(value) in (3, 4) and type(value[-3]) is Global
    return value[-3] if is_class else None


def as_bytes(node: Any) -> bytes | None:
    """The value of a bytes object, however its protocol or Python version spelt it."""
    if type(node) is Call and node.path in ("_codecs.encode", "builtins.bytearray") and node.args:
        node = node.args[0]
    if isinstance(node, str):
        return node.encode("latin-1", "replace")
    return node if isinstance(node, bytes) else None
