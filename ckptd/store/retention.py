"""Which mirrors and records are worth keeping. Nothing here deletes anything."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ckptd.layouts import names
from ckptd.store.catalog import Catalog, newest_first
from ckptd.store.record import Fate, Record
from ckptd.types.report import ALARMS, Status

_GONE_ALARMS = 10  # bad saves that stay listed after their files have gone


class Best(NamedTuple):
    """The argument of `--keep-best`."""

    how_many: int
    key: str
    is_highest: bool = False


@dataclass(frozen=True)
class Rule:
    """What one run keeps in each series."""

    keep_last: int = 3
    keep_every: int = 0
    keep_best: Best | None = None


@dataclass(frozen=True)
class Policy:
    """Every run's rule, and the store's cap."""

    usual: Rule = field(default_factory=Rule)
    by_run: Sequence[tuple[str, dict[str, Any]]] = ()  # a glob, and what differs where it matches
    most_bytes: int | None = None

    def rule_for(self, name: str) -> Rule:
        """For a step directory, a checkpoint that lies in none, or a series."""
        rule, run = self.usual, names.run_of(name)
        for glob, changes in self.by_run:
            if fnmatchcase(run, glob) or fnmatchcase(run, f"{glob}/*"):
                rule = replace(rule, **changes)
        return rule


class Worth(IntEnum):
    """Why a mirror is kept. When room is short, the lowest go first, and `VITAL` never."""

    EVIDENCE = 1  # the newest suspect save, and the newest rejected one
    RECENT = 2
    MILESTONE = 3
    BEST = 4
    VITAL = 5  # the last good one, or tagged


def worths(records: Sequence[Record], rule: Rule) -> dict[str, Worth]:
    """The versions to keep of one series' records, which come newest first.

    Pass only those with a mirror, so that neither bad saves nor a full store push out a good one.
    """
    saves: dict[str, Record] = {}  # a renamed save counts once, under its present name
    for record in records:
        is_new = record.stamp.identity not in saves or record.source is Fate.PRESENT
        if is_new and not record.is_member:
            saves[record.stamp.identity] = record
    # So does one that was added to.
    states = {(r.name, r.rank.moment_ns): r for r in reversed(saves.values()) if r.is_good}
    good = newest_first(states.values())
    suspect = [record for record in saves.values() if record.report.status is Status.SUSPECT]
    shares = [record for record in records if record.is_open_share][: max(2, rule.keep_last)]
    kept = {
        Worth.EVIDENCE: suspect[:1] + [record for record in records if record.is_rejected][:1],
        Worth.RECENT: good[: rule.keep_last],
        Worth.MILESTONE: [record for record in good if _is_milestone(record, rule.keep_every)],
        Worth.BEST: (_best(good, rule.keep_best) if rule.keep_best else []) + shares,
        Worth.VITAL: good[:1] + [r for r in records if r.tags] + _inherited(records, good, rule),
    }
    return {record.version: worth for worth, group in kept.items() for record in group}


def _inherited(records: Sequence[Record], good: list[Record], rule: Rule) -> list[Record]:
    """An upgrade deletes nothing: steps that were runs of their own stay until new ones come."""
    old = [r for r in records if r.is_inherited and r.step_directory != r.name]
    steps = {record.step_directory for record in old}
    new = {record.step_directory for record in good} - steps
    return old if len(new) < rule.keep_last else []


def _is_milestone(record: Record, every: int) -> bool:
    return bool(every) and record.report.step is not None and record.report.step % every == 0


def _best(records: list[Record], best: Best) -> list[Record]:
    scored = [record for record in records if best.key in record.scores]
    scored.sort(key=lambda record: record.scores[best.key], reverse=best.is_highest)
    return scored[: best.how_many]


def wanted(catalog: Catalog, series: str, policy: Policy) -> dict[str, Worth]:
    mirrored = [record for record in catalog.by_series[series] if catalog.is_mirrored(record)]
    return worths(mirrored, policy.rule_for(mirrored[0].step_directory)) if mirrored else {}


def dispensable(catalog: Catalog, policy: Policy) -> list[str]:
    """The versions that may go to make room, in the order in which they should."""
    worth = dict.fromkeys(catalog.mirror_bytes, 0)
    for series in catalog.by_series:
        for version, level in wanted(catalog, series, policy).items():
            worth[version] = max(worth[version], level)
    return sorted(
        (version for version, level in worth.items() if level < Worth.VITAL),
        key=lambda version: (worth[version], [r.rank for r in catalog.by_version[version][:1]]),
    )


def spent_records(catalog: Catalog, series: str) -> list[Record]:
    """Records with neither a source nor a mirror, other than the last few alarms."""
    records = catalog.by_series[series]
    gone = [r for r in records if r.source is not Fate.PRESENT and not catalog.is_mirrored(r)]
    alarms = [r for r in gone if r.report.status in ALARMS and r.source is not Fate.ABSORBED]
    # A share must know of the one that it replaces, and a tag must be able to explain itself.
    replaced = [
        r for r in gone if r.source is Fate.REPLACED and r.shares and r is catalog.latest(r.name)
    ]
    kept = {*alarms[:_GONE_ALARMS], *replaced}
    return [r for r in gone if not (r.tags or r in kept or catalog.whole_of(r))]
