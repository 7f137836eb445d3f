"""A saved object as a flat table of tensors, with keys joined by dots."""

from dataclasses import dataclass, field
from typing import Any

from ckptd.formats.arrays import Array
from ckptd.formats.pickles import tree
from ckptd.objects import values
from ckptd.types.errors import CkptdError


@dataclass
class Flat:
    """An object's arrays by dotted key, as a state dict has them."""

    arrays: dict[str, Array] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # what each key was called
    left_out: dict[str, str] = field(default_factory=dict)  # what it was, by name


def flatten(root: Any, lone_key: str = "tensor") -> Flat:
    flat = Flat()
    for name, node, arrays, _ in tree.walk(root, is_value=values.is_value):
        if (array := values.plain_array(node)) is not None:
            key = ".".join(map(tree.unescape_key, name.split("/"))) if name else lone_key
            if key in flat.arrays:
                raise CkptdError(
                    f"'{flat.names[key]}' and '{name}' would both be called '{key}'. Use --select "
                    "to take one, or --to torch."
                )
            flat.arrays[key], flat.names[key] = array, name
        elif arrays:
            flat.left_out[name] = f"a {values.composite_kind(node)} tensor"
        elif (
            values.is_value(node)
            and node is not None
            and values.show(node) not in ("{}", "[]", "()")
        ):
            flat.left_out[name] = values.show(node)
    return flat
