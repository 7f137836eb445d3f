"""What the other nodes' holdings change in this node's retention. Nothing here deletes anything.

Clean-up needs no lock. A node removes a mirror only when newer ones make it needless, and always
keeps its own newest, so no two nodes can each count on the other's copy.
"""

from ckptd.cluster.holdings import REMOTE, Holdings
from ckptd.store import pieces, retention
from ckptd.store.catalog import Catalog, newest_first
from ckptd.store.ledger import Ledger
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Worth


def surplus(series: str, ledger: Ledger, holdings: Holdings) -> set[str]:
    """The versions that are recent here, but not among the saves of all nodes."""
    policy, local = ledger.policy, ledger.catalog
    on_nodes = {
        h.record.version
        for h in holdings.in_series(series)
        if h.node != REMOTE and h.size_bytes is not None
    }
    spread = {r: pieces.held(local, r) for r in local.by_series[series] if r.pieces}
    records = [r for r in holdings.catalog.by_series[series] if r.version in on_nodes]
    # The nodes that have a whole's manifest may only be away.
    records += [r for r, held in spread.items() if held and r.version not in on_nodes]
    kept = retention.worths(newest_first(records), policy.rule_for(series))
    mine = retention.wanted(local, series, policy)
    found = {v for v, worth in mine.items() if worth is Worth.RECENT and v not in kept}
    for whole, held in spread.items():
        versions = {piece.version for piece in held}
        if local.mirror_bytes.get(whole.version) == 0:  # only its manifest
            versions.add(whole.version)
        if whole.version in kept:
            found -= versions
        elif whole.is_good:  # a node's newest piece is of no use by itself
            found |= {v for v in versions if mine.get(v) is not Worth.MILESTONE}
    return found


def is_awaited(record: Record, local: Catalog, holdings: Holdings) -> bool:
    """A share by its whole; a whole by the nodes that have yet to close their shares.

    A piece stays while any node has its whole's manifest, which may be leased there.
    """
    if pieces.is_piece(record):
        wholes = (h.record for h in holdings.named(record.name) if h.size_bytes == 0)
        return any(record in pieces.held(local, whole) for whole in wholes)
    if record.is_open_share:
        return record.source is Fate.PRESENT and not holdings.whole_of(record)
    return any(
        other.is_open_share and size_bytes is not None and other.shares[0] in record.shares
        for _, other, size_bytes, *_ in holdings.in_series(record.series)
    )
