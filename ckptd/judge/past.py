"""The saves of a series that came before one, as the worker that judges it needs them."""

from collections.abc import Callable, Iterable

from ckptd.judge.pending import Pending
from ckptd.layouts.order import Rank
from ckptd.store.history_book import HistoryBook
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate
from ckptd.types.history import HistoryRow
from ckptd.types.stamp import Stamp
from ckptd.verify import course
from ckptd.verify.drift import Past, Standing


async def before(
    series: str,
    rank: Rank,
    stamp: Stamp,
    book: HistoryBook,
    ledger: Ledger,
    path_of: Callable[[str], str] | None = None,
    pending: Iterable[Pending] = (),
) -> list[Past]:
    """Oldest first. A verdict has no sketch here if another node or an older release gave it."""

    def is_earlier(other: Rank, theirs: Stamp) -> bool:
        return (other < rank or other.name == rank.name) and not theirs.same_save(stamp)

    sketched, catalog = await book.sketched(series), ledger.catalog
    found: dict[str, tuple[Rank, Past]] = {}  # by the identity of its files
    for row, at, theirs, judged_ns, sketch in sketched:
        if is_earlier(at, theirs):
            past = Past(
                row.name, Standing.of(row), sketch=sketch, stamp=theirs, judged_ns=judged_ns
            )
            found[theirs.identity] = at, past
    versions, wanted = {entry.row.version for entry in sketched}, course.LENGTH
    for index, record in enumerate(r for r in catalog.saves(series) if is_earlier(r.rank, r.stamp)):
        standing = Standing.of(HistoryRow.of(catalog.report(record), series, None))
        is_bad = standing in (Standing.BAD, Standing.DIVERGED)
        if is_bad and index:  # the update ratio is since the last, even if bad
            continue
        path = str(ledger.disk.mirror_of(record)) if catalog.is_mirrored(record) else None
        if not path and path_of and record.source is Fate.PRESENT and record.name != rank.name:
            path = path_of(record.name)
        if path and record.version not in versions:
            depth = record.name.count("/") - record.step_directory.count("/")
            past = Past(
                record.name, standing, path, catalog.is_mirrored(record), depth, stamp=record.stamp
            )
            found.setdefault(record.stamp.identity, (record.rank, past))
        if not (wanted := wanted - (not is_bad)):
            break
    for other in pending:
        if other.rank and other.rank < rank and not (other.is_recheck or other.has_shrunk):
            save = other.checkpoint
            found.setdefault(save.stamp.identity, (other.rank, Past.of(save)))
    return [past for _, past in sorted(found.values(), key=lambda pair: pair[0])]
