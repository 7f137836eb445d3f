"""Reading a query, and cutting a list into pages."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar
from urllib.parse import parse_qs

from aiohttp import web

from ckptd.types import links
from ckptd.types.text import printable

_T = TypeVar("_T")
_MOST_WORDS = 8
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")


def searchable(names: Iterable[str], words: Iterable[str] = ()) -> str:
    """Join what a row shows, for `Query.finds`.

    A search finds any part of a name, but only the start of a word, so `valid` misses `invalid`.
    """
    names_line, words_line = (printable(" ".join(each)).casefold() for each in (names, words))
    return f"{names_line}\n {_THOUSANDS.sub('', words_line)}"


class Query:
    """A request's query. A field that is missing or senseless has its default."""

    def __init__(self, request: web.Request, path: str) -> None:
        fields = parse_qs(request.rel_url.raw_query_string, errors="surrogateescape")
        self._path, self._fields = path, {key: values[0] for key, values in fields.items()}
        self._words = self["q"].casefold().split()[:_MOST_WORDS]

    def __getitem__(self, key: str) -> str:
        return self._fields.get(key, "")

    def number(self, key: str) -> int:
        return int(self[key]) if re.fullmatch("[0-9]{1,9}", self[key]) else 0

    def finds(self, row: str) -> bool:
        """Whether each word of the search is in a row that `searchable` has made."""
        names, _, words = row.partition("\n")
        return all(w in names or f" {_THOUSANDS.sub('', w)}" in words for w in self._words)

    def link(self, **changes: str | int | None) -> str:
        """Return the URL of this view, with some fields changed."""
        known = "run name version q under series heat at upto page files scores"
        return links.view(self._path, **{key: self[key] for key in known.split()} | changes)


class Page(Generic[_T]):
    """The page of a list that a query asks for, or else the last. Pages count from 0."""

    def __init__(self, items: Sequence[_T], size: int, query: Query, field: str = "page") -> None:
        self.total, self.last = len(items), max(0, math.ceil(len(items) / size) - 1)
        self.number = min(query.number(field), self.last)
        self.start = self.number * size
        self.items = items[self.start : self.start + size]
        self._query, self._field = query, field

    def link(self, number: int) -> str:
        return self._query.link(**{self._field: number})
