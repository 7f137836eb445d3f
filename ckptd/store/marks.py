"""Tags, rejections, acceptances and scores: what users have said about a save."""

from __future__ import annotations

import bisect
import json
import re
from typing import Any, NamedTuple

from ckptd.layouts import names
from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

TAG = re.compile(r"(?![0-9a-fA-F]+\Z)\w[\w.-]{0,63}\Z", re.ASCII)
REJECTION, ACCEPTANCE, SCORING = "", "!", "="  # in place of a tag
IMPLIED = "-"  # in place of who gave the order: it follows from another mark, and is not logged
FORMER_RUN = "former-run-"  # begins the tag on the last good save of a run that was begun anew


class Holder(NamedTuple):
    """A save that was given a tag."""

    at_ns: int
    name: str
    save: str


class Result(NamedTuple):
    """What an evaluator made of a save, or the scores that a user gave it."""

    series: str
    moment_ns: int  # the save's, which stays the same when a file is added to it
    evaluator: str = ""
    scores: tuple[tuple[str, float], ...] = ()
    shortfall: str = ""  # how the scores failed the evaluator's expectations
    failure: str = ""  # why its command gave no result

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Result:
        scores = tuple((str(name), float(value)) for name, value in content["scores"])
        texts = {key: str(content[key]) for key in ("series", "evaluator", "shortfall", "failure")}
        return cls(moment_ns=int(content["moment_ns"]), scores=scores, **texts)


class Mark(NamedTuple):
    """Of two marks with one key the later holds, so taking one back is a mark too."""

    at_ns: int
    name: str
    save: str  # a record's `save`
    tag: str
    holds: bool = True
    by: str = ""
    content: str = ""  # a rejection or an acceptance is also on each save with this content
    before: tuple[Holder, ...] = ()  # the tag's earlier holders, latest first
    result: Result | None = None  # of a scoring

    @property
    def is_tag(self) -> bool:
        return self.tag not in (REJECTION, ACCEPTANCE, SCORING)

    @property
    def folder(self) -> str:
        """Where a store keeps it."""
        return "scores" if self.result else "marks"

    @property
    def key(self) -> str:
        """A tag is on one save of a series of names at a time.

        Scores of other names, or of another evaluator, have another key. So two nodes can each
        take some at the same time, and lose none.
        """
        if result := self.result:
            source = (result.evaluator,) if result.evaluator else ("", *dict(result.scores))
            return "\0".join(("scores", self.name, self.save, *source))
        if self.is_tag:
            return f"tag\0{names.series_of(self.name)}\0{self.tag}"
        return f"{'acceptance' if self.tag else 'rejection'}\0{self.name}\0{self.save}"

    @property
    def holders(self) -> tuple[Holder, ...]:
        return (Holder(self.at_ns, self.name, self.save), *self.before) if self.holds else ()

    def encode(self) -> bytes:
        """The stored form, in which an acceptance has the tag `null`.

        A scoring has no tag at all, so that a release that knows no scores passes over it.
        """
        content = self._asdict() | {"tag": None if self.tag == ACCEPTANCE else self.tag}
        if self.result:
            content["result"] = self.result._asdict()
        del content["tag" if self.result else "result"]
        return json.dumps(content).encode()

    @classmethod
    def decode(cls, data: bytes) -> Mark:
        """Raise ValueError if the bytes are not a mark."""
        try:
            content = {"by": "", "content": "", "before": (), "result": None} | json.loads(data)
            if content["result"] is not None:
                content |= {"tag": SCORING, "result": Result.from_dict(content["result"])}
            mark = cls(*(content[field] for field in cls._fields))
            before = tuple(Holder(int(at), str(name), str(save)) for at, name, save in mark.before)
        except (KeyError, TypeError) as error:
            raise ValueError(f"bad field {error}") from None
        mark = mark._replace(tag=ACCEPTANCE if content["tag"] is None else mark.tag, before=before)
        if list(map(type, mark[:-1])) != [int, str, str, str, bool, str, str, tuple]:
            raise ValueError("a field has the wrong type")
        return mark


class Marks:
    """The latest mark of each key, indexed by the saves that it bears on. Event loop only."""

    def __init__(self) -> None:
        self.by_key: dict[str, Mark] = {}
        self.last_ns = 0  # the time of the latest
        self.scorings: dict[str, list[Mark]] = {}  # by series, of the oldest save first
        self._by_subject: dict[str, set[Mark]] = {}  # by name, and by content

    def take(self, mark: Mark) -> set[str]:
        """Returns the names and contents that it bears on: none, if a later mark is known."""
        old = self.by_key.get(mark.key)
        if old and old >= mark:
            return set()
        if old:
            self.drop(old)
        self.by_key[mark.key], self.last_ns = mark, max(self.last_ns, mark.at_ns)
        if mark.result:
            bisect.insort(self.scorings.setdefault(mark.result.series, []), mark, key=_place)
        for subject in _subjects(mark):
            self._by_subject.setdefault(subject, set()).add(mark)
        # A rejection moves the tags of its save to their earlier holders.
        tags = (other for other in self._by_subject.get(mark.name, ()) if other.is_tag)
        return {mark.name}.union(*map(_subjects, (mark, old, *tags)))

    def drop(self, mark: Mark) -> None:
        del self.by_key[mark.key]
        for subject in _subjects(mark):
            self._by_subject[subject].discard(mark)
            if not self._by_subject[subject]:
                del self._by_subject[subject]
        if mark.result:
            self.scorings[mark.result.series].remove(mark)
            if not self.scorings[mark.result.series]:
                del self.scorings[mark.result.series]

    def scorings_on(self, name: str, save: str, moment_ns: int) -> list[Mark]:
        """Earliest first. A failure holds only for the very files that it was on."""
        return sorted(
            mark
            for mark in self._by_subject.get(name, ())
            if (result := mark.result)
            and (mark.save == save or (result.moment_ns == moment_ns and not result.failure))
        )

    def on(self, kind: str, name: str, save: str, content: str) -> list[Mark]:
        """The rejections or acceptances that hold for a save."""
        named = {mark for mark in self._by_subject.get(name, ()) if mark.save == save}
        return [mark for mark in named | self._by_subject.get(content, set()) if mark.tag == kind]

    def tags_naming(self, name: str) -> list[Mark]:
        return [mark for mark in self._by_subject.get(name, ()) if mark.is_tag]


def results_of(scorings: list[Mark]) -> dict[str, Result]:
    """Each evaluator's last result, by its name."""
    return {m.result.evaluator: m.result for m in scorings if m.result and m.result.evaluator}


def scores_of(scorings: list[Mark]) -> dict[str, float]:
    """Of two scores with one name, the later holds."""
    return {name: value for mark in scorings if mark.result for name, value in mark.result.scores}


def _place(scoring: Mark) -> tuple[int, str, int]:
    return scoring.result.moment_ns if scoring.result else 0, scoring.name, scoring.at_ns


def _subjects(mark: Mark | None) -> set[str]:
    if not (mark and mark.holds):
        return set()
    return {*(holder.name for holder in mark.holders), mark.content} - {""}


def require_tag(tag: str) -> None:
    if not TAG.match(tag):
        raise CkptdError(
            f"'{shorten(tag, 80)}' cannot be a tag. Use up to 64 letters, digits and -_. "
            "with at least one that is not a hex digit."
        )
