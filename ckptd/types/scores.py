"""What a score may be, and the bounds that a user can set on one."""

from __future__ import annotations

import contextlib
import math
import operator
import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

MOST_SCORES = 64  # of one save
LONGEST_NAME = 100
LONGEST_FAILURE = 2000  # characters that are kept of a failed command's output
USUAL_BACKLOG, LONGEST_BACKLOG = 32, 1000  # saves of a series that are kept for an evaluator

_EVALUATOR = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_EXPECTATION = re.compile(r"\s*(.+?)\s*([<>]=?|==)\s*([^<>=\s]+)\s*")
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
}


def is_name(text: str) -> bool:
    return 0 < len(text) <= LONGEST_NAME and text.isprintable() and text == text.strip()


def require_scores(scores: Mapping[str, float]) -> None:
    if len(scores) > MOST_SCORES:
        raise CkptdError(f"A save can have {MOST_SCORES} scores, and not {len(scores):,}.")
    for name, value in scores.items():
        if not is_name(name):
            raise CkptdError(
                f"'{shorten(name, 120)}' cannot name a score. Use 1 to {LONGEST_NAME} printable "
                "characters, with no space at either end."
            )
        if not math.isfinite(value):
            raise CkptdError(f"A score must be a finite number, and {name} is {value}.")


def require_evaluator(name: str) -> None:
    if not _EVALUATOR.fullmatch(name):
        raise CkptdError(
            f"'{shorten(name, 80)}' cannot name an evaluator. Use up to 64 letters, digits and -_."
        )


class Expectation(NamedTuple):
    """One `--expect`, such as `accuracy>=0.7`."""

    name: str
    relation: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Expectation:
        with contextlib.suppress(ValueError):
            match = _EXPECTATION.fullmatch(text)
            if match and is_name(match[1]) and math.isfinite(bound := float(match[3])):
                return cls(match[1], match[2], bound)
        raise CkptdError(
            f"--expect takes a name, one of < <= > >= ==, and a number, not '{shorten(text, 80)}'. "
            "Quote it for the shell, as in --expect 'accuracy>=0.7'."
        )

    def shortfall(self, value: float) -> str:
        """Say how a value fails it, or return "". NaN fails every bound."""
        if _TESTS[self.relation](value, self.bound):
            return ""
        shown = f"{value:g}" if f"{value:g}" != f"{self.bound:g}" else repr(value)
        return f"{self.name} is {shown}, where {self.relation} {self.bound:g} is expected"
