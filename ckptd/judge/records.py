"""From a checkpoint to a request, and from its outcome to a record. All of it is pure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from blake3 import blake3

from ckptd.judge.settings import JudgeSettings
from ckptd.judge.tracker import Pending
from ckptd.layouts import membership, names
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.order import Rank
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Policy
from ckptd.types.findings import allowances_for
from ckptd.types.report import Severity, Status
from ckptd.verify.examine import Outcome, Request
from ckptd.verify.history import Earlier
from ckptd.watch.timing import Look


def request_for(
    checkpoint: Checkpoint, earlier: Sequence[Earlier], settings: JudgeSettings, policy: Policy
) -> Request:
    best = policy.rule_for(checkpoint.name).keep_best
    return Request(
        checkpoint=checkpoint,
        versioned=True,
        earlier=earlier,
        allowances=allowances_for(names.run_of(checkpoint.name), settings.allowances),
        score_key=best.key if best else None,
    )


def record_of(
    outcome: Outcome, checkpoint: Checkpoint, rank: Rank, saved_at: float | None, **more: Any
) -> Record:
    report = replace(outcome.report, path=None, name=checkpoint.name, saved_at=saved_at)
    digest, scores = outcome.tensor_names_digest, outcome.scores
    return Record(
        report, rank, checkpoint.stamp, digest, checkpoint.is_directory, scores=scores, **more
    )


def record_after(
    before: Record | None, pending: Pending, outcome: Outcome, node: str
) -> tuple[Record, bool]:
    """The record that follows this node's last on the name, and whether its status is news."""
    assert pending.rank
    checkpoint, rank, former = pending.checkpoint, pending.rank, pending.former
    saved_at: float | None = checkpoint.stamp.mtime_ns / 1e9
    if before and _is_repeat(before, checkpoint, outcome.report.version):
        rank = before.rank._replace(mtime_ns=before.rank.mtime_ns + 1)
        saved_at, former = before.report.saved_at, before
        outcome = replace(outcome, scores=before.scores | outcome.scores)
    elif before:  # a save is newer than the one that it replaced, whatever its mtime says
        rank = max(rank, rank._replace(moment_ns=before.rank.moment_ns + 1))
    record = record_of(outcome, checkpoint, rank, saved_at)
    if record.report.status is Status.PARTIAL:
        _describe_share(record, checkpoint, before, node)
    return record, former is None or former.report.status is not record.report.status


def _is_repeat(before: Record, checkpoint: Checkpoint, version: str | None) -> bool:
    has_same_bytes = not before.is_gone and before.version == version
    return has_same_bytes or before.stamp.same_save(checkpoint.stamp)


def _describe_share(
    record: Record, checkpoint: Checkpoint, before: Record | None, node: str
) -> None:
    weights = [f for f in checkpoint.members if membership.looks_like_weights(f.path)]
    files = weights or list(checkpoint.members)
    # A file that is added later, such as a log of results, does not make it another save.
    stamps = ascii((checkpoint.name, [(file.path, *file.stamp[:3]) for file in files]))
    record.shares = [f"{node}/{blake3(stamps.encode()).hexdigest(6)}"]
    if before is None:
        return
    record.not_before_ns = before.not_before_ns
    if before.shares and (before.shares == record.shares or before.version == record.version):
        record.shares, record.is_assembled = before.shares, before.is_assembled
    elif before.report.status is not Status.UNREADABLE and all(
        f.stamp.mtime_ns > before.stamp.mtime_ns for f in files
    ):
        record.not_before_ns = (before.rank.moment_ns + record.rank.moment_ns) // 2


def look_of(outcome: Outcome, checkpoint: Checkpoint, *, is_overwrite: bool) -> Look:
    report = outcome.report
    grave = [item for item in report.findings if item.severity is not Severity.NOTE]
    codes = {item.code for item in grave}
    if codes & {"empty", "truncated", "missing_file"} or checkpoint.is_filling:
        return Look.INCOMPLETE
    if checkpoint.is_directory:
        lacks_files = any(
            item.code == "structure_changed" and item.tensor is None for item in grave
        )
        if lacks_files or (is_overwrite and "mixed_save" in codes):
            return Look.INCOMPLETE
    if (
        report.status in (Status.INVALID, Status.UNSUPPORTED)
        or outcome.blank_tail
        or "zeroed" in codes
    ):
        return Look.DOUBTFUL
    return Look.PROVEN if "crc" in report.checks else Look.WHOLE


def was_only_a_stage(pending: Pending) -> bool:
    """Whether it has since become something else, of which it was no more than the beginning."""
    if pending.fate is Fate.PRESENT or pending.was_a_save:
        return False
    return (
        pending.look >= Look.DOUBTFUL
        or pending.fate is Fate.ABSORBED
        or pending.checkpoint.is_directory
    )
