"""What `load` returns in place of an object whose class it will not import."""

import reprlib
from typing import Any


class Inert(dict[str, Any]):
    """The object's contents, by key or as attributes, under the names that its tensors have."""

    __slots__ = ("class_name",)

    def __init__(self, class_name: str = "object", /, **contents: Any) -> None:
        super().__init__(contents)
        self.class_name = class_name

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __hash__(self) -> int:  # type: ignore[override]  # the object may have been a key
        return id(self)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return f"Inert({self.class_name!r}, {dict(self)!r})"
