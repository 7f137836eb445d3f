"""From a checkpoint to a request, and from its outcome to a record. All of it is pure."""

from dataclasses import replace
from typing import Any

from ckptd.judge.pending import Kind, Pending
from ckptd.judge.settings import JudgeSettings
from ckptd.layouts import names
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.series import order
from ckptd.series.order import Rank
from ckptd.store import share
from ckptd.store.catalog import Catalog
from ckptd.store.marks import IMPLIED, REJECTION, Mark
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Policy
from ckptd.types.findings import allowances_for
from ckptd.types.report import SERVABLE, Severity, Status
from ckptd.verify.examine import Outcome, Request
from ckptd.watch.timing import Completeness


def request_for(checkpoint: Checkpoint, settings: JudgeSettings, policy: Policy) -> Request:
    best = policy.rule_for(checkpoint.step_directory).keep_best
    return Request(
        checkpoint=checkpoint,
        versioned=True,
        allowances=[
            rule
            for run in {checkpoint.run, names.run_of(checkpoint.name)}
            for rule in allowances_for(run, settings.allowances)
        ],
        score_key=best.key if best else None,
    )


def record_of(
    outcome: Outcome, checkpoint: Checkpoint, rank: Rank, saved_at: float | None, **more: Any
) -> Record:
    report = replace(outcome.report, path=None, name=checkpoint.name, saved_at=saved_at)
    digest, scores = outcome.tensor_names_digest, outcome.scores
    return Record(
        report,
        rank,
        checkpoint.stamp,
        digest,
        checkpoint.is_directory,
        scores=scores,
        series=checkpoint.series,
        has_optimizer=outcome.has_optimizer,
        has_weights=outcome.has_weights,
        **more,
    )


def record_after(
    catalog: Catalog, pending: Pending, outcome: Outcome, node: str
) -> tuple[Record, bool]:
    """The record that follows this node's last on the name, and whether its status is news."""
    assert pending.rank
    checkpoint, rank, former = pending.checkpoint, pending.rank, pending.former
    saved_at: float | None = checkpoint.stamp.mtime_ns / 1e9
    before, parts = catalog.latest(checkpoint.name), _parts_of(catalog, pending)
    pause = None if pending.is_preexisting or not checkpoint.is_directory else pending.pause_seconds
    is_repeat = before is not None and _is_repeat(before, pending, outcome.report.version)
    if before and is_repeat:
        if Status.VALID in (before.report.status, before.verdict.status):
            parts, pause = before.parts or parts, before.pause_seconds
            is_touched = before.version == outcome.report.version and pending.kind != Kind.RECHECK
            if is_touched and outcome.report.status is Status.SUSPECT:  # against later saves
                outcome = replace(outcome, report=before.verdict)
        saved_at, former = before.report.saved_at, before
        outcome = replace(outcome, scores=before.scores | outcome.scores)
        rank = order.just_after([before.rank])
    elif before:
        rank = order.replacing(rank, [before.rank])
    record = record_of(outcome, checkpoint, rank, saved_at, parts=parts)
    record.pause_seconds = pause if record.report.status in SERVABLE else None
    if before and is_repeat:
        record.is_kept, record.content = before.is_kept, before.content
    if record.report.status is Status.PARTIAL:
        share.describe(record, checkpoint, before, node)
    return record, former is None or former.verdict.status is not record.report.status


def selections_in(catalog: Catalog, step: Record, checkpoint: Checkpoint) -> list[Record]:
    """The selections that belong to a step's new verdict: unchanged, and of no other save."""
    stamps = {f"{checkpoint.name}/{file.path}": file.stamp for file in checkpoint.files or ()}

    def is_unchanged(selection: Record) -> bool:
        if selection.name in stamps:
            return selection.stamp.same_save(stamps[selection.name])
        times = [s.mtime_ns for name, s in stamps.items() if name.startswith(f"{selection.name}/")]
        return bool(times) and max(times) <= selection.stamp.mtime_ns

    return [
        record
        for record in catalog.by_series[step.series]
        if record.is_selection
        and record.step_directory == step.name
        and (catalog.step_of(record) or step).rank.moment_ns == step.rank.moment_ns
        and is_unchanged(record)
    ]


def inherited_rejections(catalog: Catalog, step: Record, selection: Record) -> list[Mark]:
    """A step is rejected if a file of it was, while that was a checkpoint of its own."""
    marks = (mark for mark in catalog.marks_on(selection, REJECTION) if mark.by != IMPLIED)
    return [mark._replace(name=step.name, save=step.save, content=step.content) for mark in marks]


def _parts_of(catalog: Catalog, pending: Pending) -> frozenset[str]:
    """The parts that later steps must have too.

    In a series of lone checkpoints, what joins one after its verdict is an export, and no part.
    """
    name, records = pending.checkpoint.name, catalog.by_series[pending.series]
    own = (r for r in records if r.is_selection and r.is_good and r.step_directory == name)
    others = (r for r in records if r.is_good and not r.is_selection and r.step_directory != name)
    lone, last = next(own, None), next(others, None)
    is_export = lone and last and last.name != last.step_directory
    return (lone.parts if lone and is_export else None) or pending.parts


def _is_repeat(before: Record, pending: Pending, version: str | None) -> bool:
    has_same_bytes = not before.is_gone and before.version == version
    was_added_to = pending.kind is Kind.RECHECK and before.report.status in SERVABLE
    stamp = pending.checkpoint.stamp  # s3fs gives new inode numbers at each mount
    is_alike = not (before.is_gone or before.version or version) and before.stamp[1:3] == stamp[1:3]
    return has_same_bytes or was_added_to or is_alike or before.stamp.same_save(stamp)


def completeness_of(
    outcome: Outcome, checkpoint: Checkpoint, *, is_overwrite: bool
) -> Completeness:
    report = outcome.report
    grave = [item for item in report.findings if item.severity is not Severity.NOTE]
    codes = {item.code for item in grave}
    if codes & {"empty", "truncated", "missing_file"} or checkpoint.is_filling:
        return Completeness.INCOMPLETE
    if checkpoint.is_directory:
        lacks_files = any(
            item.code == "structure_changed" and item.tensor is None for item in grave
        )
        if lacks_files or (is_overwrite and "mixed_save" in codes):
            return Completeness.INCOMPLETE
    if (
        report.status in (Status.INVALID, Status.UNSUPPORTED)
        or outcome.blank_tail
        or "zeroed" in codes
    ):
        return Completeness.DOUBTFUL
    return Completeness.PROVEN if "crc" in report.checks else Completeness.WHOLE


def was_only_a_stage(pending: Pending) -> bool:
    """Whether it has since become something else, of which it was no more than the beginning."""
    if pending.fate is Fate.PRESENT or pending.was_a_save:
        return False
    return (
        pending.completeness >= Completeness.DOUBTFUL
        or pending.fate is Fate.ABSORBED
        or pending.is_forgotten
        or pending.checkpoint.is_directory
    )
