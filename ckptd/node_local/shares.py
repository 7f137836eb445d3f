"""Telling which shares belong to one save. Nothing in their files says, so time has to."""

from collections.abc import Iterable

from blake3 import blake3

from ckptd.cluster.holdings import Holding, Holdings
from ckptd.layouts import membership
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.store.record import Record
from ckptd.types.report import Status


def describe_share(
    record: Record, checkpoint: Checkpoint, before: Record | None, node: str
) -> None:
    """`before` is this node's last verdict on the name."""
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


def of_the_newest_save(holdings: Holdings, shares: Iterable[Holding]) -> list[Holding]:
    """Where a node has saved over its share, the others' shares of the earlier save are left out.

    Those are the ones that are nearer in time to that save, or that have had a verdict without it.
    """
    shares = list(shares)
    rewrites = [share.record for share in shares if share.record.not_before_ns]
    floor_ns = max((record.not_before_ns for record in rewrites), default=0)

    def is_current(record: Record) -> bool:
        whole = holdings.whole_of(record)
        is_spent = whole and any(other.shares[0] not in whole.shares for other in rewrites)
        return record.rank.moment_ns >= floor_ns and not is_spent

    return [share for share in shares if is_current(share.record)]
