"""Telling which shares belong to one save. Nothing in their files says, so time has to."""

from collections.abc import Iterable

from ckptd.cluster.holdings import Holding, Holdings
from ckptd.store.record import Record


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
