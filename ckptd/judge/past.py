"""The saves of a series that came before one, as the worker that judges it needs them. Pure."""

from collections.abc import Callable, Iterable, Sequence

from ckptd.judge.tracker import Pending
from ckptd.layouts.order import Rank
from ckptd.store.history_table import Entry
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.types.history import HistoryRow
from ckptd.types.stamp import Stamp
from ckptd.verify import course
from ckptd.verify.drift import Past, Standing


def before(
    rank: Rank,
    stamp: Stamp,
    sketched: Sequence[Entry],
    records: Sequence[Record],
    unjudged: Iterable[Pending],
    ledger: Ledger,
    path_of: Callable[[str], str],
) -> list[Past]:
    """Oldest first. `records` are the series', newest first.

    One of them has no sketch here if another node or an older release judged it.
    """

    def is_earlier(other: Rank, theirs: Stamp) -> bool:
        return (other < rank or other.name == rank.name) and not theirs.same_save(stamp)

    found: dict[str, tuple[Rank, Past]] = {}  # by the identity of its files
    for row, at, theirs, judged_ns, sketch in sketched:
        if is_earlier(at, theirs):
            past = Past(row.name, None, Standing.of(row), None, sketch, theirs, judged_ns)
            found[theirs.identity] = at, past
    versions, wanted = {entry.row.version for entry in sketched}, course.LENGTH
    for record in records:
        if not wanted:
            break
        if not is_earlier(record.rank, record.stamp) or record.source is Fate.ABSORBED:
            continue
        standing = Standing.of(HistoryRow.of(ledger.catalog.report(record), record.series, None))
        if standing is Standing.BAD:
            continue
        wanted -= 1
        if record.version in versions:
            continue
        if ledger.catalog.is_mirrored(record):
            path, copy_of = str(ledger.disk.mirror_of(record)), record.name
        elif record.source is Fate.PRESENT and record.name != rank.name:
            path, copy_of = path_of(record.name), None
        else:
            continue
        past = Past(record.name, path, standing, copy_of, stamp=record.stamp)
        found.setdefault(record.stamp.identity, (record.rank, past))
    for other in unjudged:
        if other.rank and other.rank < rank and not other.is_recheck:
            past = Past(other.checkpoint.name, other.checkpoint.path)
            found.setdefault(other.checkpoint.stamp.identity, (other.rank, past))
    return [past for _, past in sorted(found.values(), key=lambda pair: pair[0])]
