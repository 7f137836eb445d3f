"""Tags and rejections: what users have said about a save."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from ckptd.layouts import names
from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

TAG = re.compile(r"(?![0-9a-fA-F]+\Z)\w[\w.-]{0,63}\Z", re.ASCII)


class Mark(NamedTuple):
    """Of two marks with one key the later holds, so taking one back is a mark too."""

    at_ns: int
    name: str
    save: str  # a record's `save`
    tag: str  # empty for a rejection
    holds: bool = True

    @property
    def key(self) -> str:
        """A tag is on one save of a series at a time."""
        if self.tag:
            return f"tag\0{names.series_of(self.name)}\0{self.tag}"
        return f"rejection\0{self.name}\0{self.save}"

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, data: bytes) -> Mark:
        """Raise ValueError if the bytes are not a mark."""
        try:
            content = json.loads(data)
            mark = cls(*(content[field] for field in cls._fields))
        except (KeyError, TypeError) as error:
            raise ValueError(f"bad field {error}") from None
        if list(map(type, mark)) != [int, str, str, str, bool]:
            raise ValueError("a field has the wrong type")
        return mark


def require_tag(tag: str) -> None:
    if not TAG.match(tag):
        raise CkptdError(
            f"'{shorten(tag, 80)}' cannot be a tag. Use up to 64 letters, digits and -_. "
            "with at least one that is not a hex digit."
        )
