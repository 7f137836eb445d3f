"""Which mirrors and records are worth keeping. Nothing here deletes anything."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from ckptd.layouts.candidates import Roots, table_applies
from ckptd.store import backlog, pieces, refs
from ckptd.store.catalog import Catalog, newest_first
from ckptd.store.record import Fate, Record
from ckptd.types.report import ALARMS, LOW_SCORE, Severity, Status

_GONE_ALARMS = 10  # bad saves that stay listed after their files have gone
UNDO_DAYS = 2  # for which a rejected save keeps its mirror
_UNDECIDED_SECONDS = 3600  # for which a piece awaits its whole's verdict, once its share has gone
_BREAKS = {"reset", "diverged"}  # the save before one of these is the way back
_LOW_SCORE_BREAKS = 3  # with a way back. A noisy score may cross its bound again and again
_IDLE_SECONDS, _IDLE_INTERVALS = 3600, 3  # a series that has not saved for both has finished

Whole = Callable[[Record], bool]  # `Others.is_known_whole`


def _always(record: Record) -> bool:
    return True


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
    roots: Roots = ()

    def rule_for(self, name: str) -> Rule:
        """For a step directory, or a checkpoint that lies in none."""
        rule, top = self.usual, name.partition("/")[0]
        path = dict(self.roots).get(top, top) + name.removeprefix(top)
        for glob, changes in self.by_run:
            if table_applies(glob, name, path, self.roots):
                rule = replace(rule, **changes)
        return rule

    def rule_of(self, catalog: Catalog, series: str) -> Rule:
        """A series has the rule of its newest save."""
        newest = catalog.by_series[series][:1]
        return self.rule_for(newest[0].step_directory) if newest else self.usual


class Worth(IntEnum):
    """When room is short, the lowest go first, and `VITAL` never."""

    FINISHED = 1  # of a series that has ended, and with a source to make it again from
    EVIDENCE = 2
    UNSCORED = 3
    RECENT = 4
    MILESTONE = 5
    BEST = 6
    LAST_GOOD = 7  # with a source
    VITAL = 8


class Reason(NamedTuple):
    """Why some mirrors are kept."""

    worth: Worth
    words: str
    records: Sequence[Record]


def reasons(records: Sequence[Record], rule: Rule, is_whole: Whole = _always) -> list[Reason]:
    """For one series' records, which come newest first.

    Pass only those with a mirror, so that neither bad saves nor a full store push out a good one.
    """
    saves: dict[str, Record] = {}  # a renamed save counts once, under its present name
    for record in records:
        is_new = record.stamp.identity not in saves or record.source is Fate.PRESENT
        if is_new and not record.is_selection:
            saves[record.stamp.identity] = record
    # So does one that was added to.
    states = {(r.name, r.rank.moment_ns): r for r in reversed(saves.values()) if r.is_good}
    good = newest_first(states.values())
    suspect = [record for record in saves.values() if record.report.status is Status.SUSPECT]
    shares = [record for record in records if record.is_open_share][: max(2, rule.keep_last)]
    since_ns = time.time_ns() - UNDO_DAYS * 86400 * 10**9
    rejected = [record for record in records if record.is_rejected]
    undoable = [record for record in rejected if record.rejected_at_ns > since_ns]
    milestones = [record for record in good if _is_milestone(record, rule.keep_every)]
    return [
        Reason(Worth.EVIDENCE, "newest suspect", suspect[:1]),
        Reason(Worth.EVIDENCE, "rejected", rejected[:1] + undoable),
        Reason(Worth.RECENT, "--keep-last", good[: rule.keep_last]),
        Reason(Worth.MILESTONE, "--keep-every", milestones),
        Reason(Worth.BEST, "--keep-best", best_of(good, rule, is_whole)),
        Reason(Worth.BEST, "share", shares),
        Reason(Worth.BEST, "earlier holder of a tag", [r for r in records if r.former_tags]),
        Reason(Worth.LAST_GOOD, "last good", good[:1]),
        Reason(Worth.VITAL, "only copy", _without_source(good[:1] + undoable)),
        Reason(Worth.VITAL, "tagged", [record for record in records if record.tags]),
        Reason(Worth.VITAL, "from before the upgrade", _kept(records, good, rule)),
    ]


def worths(records: Sequence[Record], rule: Rule, is_whole: Whole = _always) -> dict[str, Worth]:
    """The versions to keep."""
    return _highest(reasons(records, rule, is_whole))


def _highest(found: list[Reason]) -> dict[str, Worth]:
    ordered = sorted(found, key=lambda reason: reason.worth)
    return {record.version: reason.worth for reason in ordered for record in reason.records}


def awaited_shares(records: Sequence[Record]) -> list[Record]:
    """The shares of the next good save: the newest, or the one before if the job died in that.

    They follow this node's own share of the last good one. The whole may rank later, since it has
    the time at which the slowest node saw its share.
    """
    last = next((record for record in records if record.is_good), None)
    ids = set(last.shares if last else ())
    own = next((r for r in records if not r.is_foreign and ids.intersection(r.shares)), last)
    newer = takewhile(lambda record: record is not own, records)
    return [record for record in newer if record.is_open_share][:2]


def _without_source(records: list[Record]) -> list[Record]:
    return [record for record in records if record.source is not Fate.PRESENT]


def _kept(records: Sequence[Record], good: list[Record], rule: Rule) -> list[Record]:
    """An upgrade deletes nothing: steps that were runs of their own stay until new ones come."""
    old = [record for record in records if record.is_kept]
    steps = {record.step_directory for record in old}
    new = {record.step_directory for record in good} - steps
    return old if len(new) < rule.keep_last else []


def _is_milestone(record: Record, every: int) -> bool:
    return bool(every) and record.report.step is not None and record.report.step % every == 0


def best_of(good: Sequence[Record], rule: Rule, is_whole: Whole) -> list[Record]:
    """Those that --keep-best asks for."""
    if (best := rule.keep_best) is None:
        return []
    ranked = refs.ranked_by(good, best.key, is_highest=best.is_highest)
    return _leading(ranked, best.how_many, is_whole)


def _leading(ranked: list[Record], count: int, is_whole: Whole) -> list[Record]:
    """The first few whole saves, and the others among them, whose nodes may only be away."""
    found = []
    for record in ranked:
        if count > 0:
            found.append(record)
            count -= is_whole(record)
    return found


def _breaks(saves: Sequence[Record]) -> dict[Record, Record]:
    """The last good save before each reset, divergence or low score, and that, until a ruling."""
    found: dict[Record, Record] = {}
    lows: list[tuple[Record, Record]] = []
    last_good = None
    for record in reversed(saves):
        verdict = record.as_judged or record.report
        codes = {item.code for item in verdict.findings if item.severity is Severity.SUSPECT}
        if last_good and codes & {*_BREAKS, LOW_SCORE}:
            is_ruled_on = record.as_judged or record.is_rejected
            if codes & _BREAKS and not is_ruled_on:
                found[last_good] = record
            elif not is_ruled_on:
                lows.append((last_good, record))
            last_good = None
        last_good = record if record.is_good else last_good
    return found | dict(lows[-_LOW_SCORE_BREAKS:])


def _for_interests(catalog: Catalog, series: str, is_whole: Whole) -> Iterator[Reason]:
    for each in sorted(catalog.interests):
        if each.evaluator:
            awaiting = filter(catalog.can_be_had, backlog.awaiting(catalog, each, series))
            worth = Worth.RECENT if backlog.is_a_claim(each) else Worth.UNSCORED
            yield Reason(worth, f"awaits {each.evaluator}", [*awaiting][-each.backlog :])
            ways_back = backlog.ways_back(catalog, each, series)[-_LOW_SCORE_BREAKS:]
            yield Reason(Worth.MILESTONE, f"last to pass {each.evaluator}", ways_back)
        else:
            base, pin = refs.split(each.ref)
            is_covered = refs.select(base, {record.name for record in catalog.by_series[series]})
            saves = filter(
                catalog.can_be_had, refs.matching(catalog, base)[0] if is_covered else ()
            )
            best = _leading(refs.ranking(saves, pin), 1, is_whole)
            yield Reason(Worth.BEST, f"followed as @{pin}", [r for r in best if r.series == series])


def of_interest(catalog: Catalog, series: str, is_whole: Whole) -> set[str]:
    """The versions that evaluators and followers need kept, and their pieces that are here."""
    saves = [r for reason in _for_interests(catalog, series, is_whole) for r in reason.records]
    return {each.version for save in saves for each in (save, *pieces.held(catalog, save))}


def reasons_in(
    catalog: Catalog, series: str, policy: Policy, is_whole: Whole = _always
) -> list[Reason]:
    """A piece is kept for whatever reasons its whole would be."""
    records = catalog.by_series[series]
    held = {record: pieces.held(catalog, record) for record in records if record.pieces}
    present = [record for record in records if catalog.is_mirrored(record) or held.get(record)]
    if not present:
        return []
    ways_back = [record for record in _breaks(catalog.saves(series)) if record in present]
    awaited = awaited_shares(records)
    found = [
        *reasons(
            [r for r in present if not pieces.is_piece(r)],
            policy.rule_of(catalog, series),
            is_whole,
        ),
        Reason(Worth.MILESTONE, "last before a reset, divergence or low score", ways_back),
        *_for_interests(catalog, series, is_whole),
        Reason(Worth.VITAL, "awaited share", awaited),
        *_undecided(present, {piece for each in held.values() for piece in each}, len(awaited)),
    ]

    def mirrored(records: Sequence[Record]) -> list[Record]:
        return [
            each for r in records for each in (r, *held.get(r, ())) if catalog.is_mirrored(each)
        ]

    return [reason._replace(records=mirrored(reason.records)) for reason in found]


def _undecided(records: Sequence[Record], decided: set[Record], due: int) -> list[Reason]:
    """The newest piece of each open share, and the last few others that may yet get a whole."""
    newest = sorted(
        (record for record in records if pieces.is_piece(record) and record not in decided),
        key=lambda record: record.stamp.mtime_ns,
        reverse=True,
    )
    shares = [record.shares for record in records if record.is_open_share]
    awaited = [next((p for p in newest if p.shares == ids), None) for ids in shares]
    since_ns = time.time_ns() - _UNDECIDED_SECONDS * 10**9
    joined = [piece.shares for piece in decided]
    recent = [p for p in newest if p.stamp.mtime_ns > since_ns and p.shares not in joined]
    return [
        Reason(Worth.BEST, "share", [*filter(None, awaited), *recent[:2]]),
        Reason(Worth.VITAL, "awaited share", list(filter(None, awaited[:due]))),
    ]


def wanted(
    catalog: Catalog, series: str, policy: Policy, is_whole: Whole = _always
) -> dict[str, Worth]:
    return _highest(reasons_in(catalog, series, policy, is_whole))


def good_versions(catalog: Catalog) -> set[str]:
    """The versions of the good saves, and of those pieces of them that are here."""
    saves = [r for series in catalog.by_series for r in catalog.by_series[series] if r.is_good]
    held = (piece for save in saves if save.pieces for piece in pieces.held(catalog, save))
    return {record.version for record in (*saves, *held)}


def dispensable(catalog: Catalog, policy: Policy, is_whole: Whole = _always) -> list[str]:
    """The versions that may go to make room, in the order in which they should."""
    worth = dict.fromkeys(catalog.mirror_bytes, 0)
    for series in catalog.by_series:
        kept = wanted(catalog, series, policy, is_whole)
        saves = [record for record in catalog.by_series[series] if record.version in kept]
        # While a mirror with no source stays, so does the last good one, which is worth more.
        has_sources = not _without_source(saves)
        is_over = bool(saves) and has_finished(catalog.saves(series))
        for record in saves:
            level = kept[record.version]
            if is_over and record.source is Fate.PRESENT and level < Worth.VITAL:
                level = Worth.FINISHED if has_sources or level < Worth.LAST_GOOD else level
            worth[record.version] = max(worth[record.version], level)

    # The newest of all stays, or a store that is too small would protect nothing.
    newest = max(
        (v for v, level in worth.items() if level >= Worth.LAST_GOOD),
        key=catalog.age_key,
        default="",
    )
    versions = (v for v, level in worth.items() if level < Worth.VITAL and v != newest)
    return sorted(versions, key=lambda version: (worth[version], catalog.age_key(version)))


def has_finished(saves: Sequence[Record]) -> bool:
    times = [record.rank.moment_ns / 1e9 for record in saves[:2]]
    interval = max((later - earlier for later, earlier in pairwise(times)), default=0)
    return bool(times) and time.time() - times[0] > max(_IDLE_SECONDS, _IDLE_INTERVALS * interval)


def spent_records(catalog: Catalog, series: str) -> list[Record]:
    """Records with neither a source nor a mirror, other than the last few alarms.

    A step and its selections go together.
    """
    records = catalog.by_series[series]
    gone = [r for r in records if r.source is not Fate.PRESENT and not catalog.is_mirrored(r)]
    alarms = [r for r in gone if r.report.status in ALARMS and not r.is_selection]
    alarms = catalog.lasting_alarms(series) + alarms
    # What has replaced a save may prove to be that save, touched. A share must know of it too.
    replaced = [r for r in gone if r.source is Fate.REPLACED and r is catalog.latest(r.name)]
    breaks = _breaks(catalog.saves(series)) if alarms else {}
    stand_ins = [record for record in gone if record.pieces and pieces.held(catalog, record)]
    # A share says nothing by itself, so its whole's verdict lasts as long as it does.
    here = {share for r in records if r.source is Fate.PRESENT for share in r.shares}
    stand_ins += [record for record in gone if not here.isdisjoint(record.shares)]
    wholes = [catalog.step_of(r) for r in records if r.tags or catalog.is_mirrored(r)]
    kept = {*alarms[:_GONE_ALARMS], *replaced, *breaks.values(), *stand_ins, *wholes}
    kept.update(catalog.gone_back(series).values())  # or the alarms that they ended would return
    spent = [record for record in gone if not (record.tags or record in kept)]
    no_whole = {None, *spent}
    return [record for record in spent if catalog.step_of(record) in no_whole]
