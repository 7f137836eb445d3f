"""Reading a query, and cutting a list into pages."""

import math
import re
import time
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import parse_qs

from aiohttp import web

from ckptd.server.page.words import age
from ckptd.types import links
from ckptd.types.text import printable

_T = TypeVar("_T")
_MOST_TERMS = 8
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")
# A number with a unit. A unit of one letter needs its space: `7b` and `3d` are parts of names.
_AMOUNT = r"(\d[\d.,]*)(?: |(?=[a-z]{2}))([kmgt]ib|b|ms|s|min|h|d)(?: ago)?(?!\S)"
_TERM = re.compile(rf"{_AMOUNT}|\S+")
_AGE_ENDS = (" s", " min", " h", " d")


class Shown(NamedTuple):
    """What a row shows, as `searchable` makes it."""

    names: str
    words: str
    amounts: Sequence[str]
    times: Sequence[float | None]


def searchable(
    names: Iterable[str],
    words: Iterable[str] = (),
    amounts: Sequence[str] = (),
    times: Sequence[float | None] = (),
) -> Shown:
    """Join what a row shows, for `Query.finds`. `times` are those that it shows as ages.

    A search finds any part of a name, but only the start of a word, so `valid` misses `invalid`.
    It finds an amount or an age only whole and with its unit, so that no step matches their digits.
    """
    lines = "  ".join(names), " ".join(words)  # two spaces, so that no term spans two names
    names_line, words_line = (printable(line).casefold() for line in lines)
    return Shown(names_line, f" {_THOUSANDS.sub('', words_line)}", amounts, times)


class Query:
    """A request's query. A field that is missing or senseless has its default."""

    def __init__(self, request: web.Request, path: str) -> None:
        fields = parse_qs(request.rel_url.raw_query_string, errors="surrogateescape")
        self._path, self._fields = path, {key: values[0] for key, values in fields.items()}
        terms = list(_TERM.finditer(" ".join(self["q"].casefold().split())))[:_MOST_TERMS]
        self._words = [term[0] for term in terms if not term[1]]
        self._amounts = [(t[0], _THOUSANDS.sub("", f"{t[1]} {t[2]}")) for t in terms if t[1]]
        # The time, if the search is for an age and so changes with it.
        self.now = time.time() if any(a.endswith(_AGE_ENDS) for _, a in self._amounts) else None

    def __getitem__(self, key: str) -> str:
        return self._fields.get(key, "")

    def number(self, key: str) -> int:
        return int(self[key]) if re.fullmatch("[0-9]{1,9}", self[key]) else 0

    def finds(self, row: Shown) -> bool:
        """Whether the row has each word and each amount of the search."""
        has_words = all(
            w in row.names or f" {_THOUSANDS.sub('', w)}" in row.words for w in self._words
        )
        return has_words and all(self._has_amount(row, *each) for each in self._amounts)

    def _has_amount(self, row: Shown, typed: str, amount: str) -> bool:
        ages = (age(at, self.now) for at in row.times if self.now)
        if amount in (_THOUSANDS.sub("", each).casefold() for each in (*row.amounts, *ages)):
            return True
        return typed in row.names or bool(re.search(rf" {re.escape(amount)}\b", row.words))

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
