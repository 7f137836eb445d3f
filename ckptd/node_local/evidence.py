"""From what nodes announce to what `joining` rules on, and from a ruling to a finding. Pure."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from ckptd.cluster.holdings import Holding, ShareSighting
from ckptd.node_local.joining import Piece, Ruling, Share
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing

_HINT = (
    "The job was probably restarted in mid-save. Save again, or resume from the save before. "
    "If its ranks really save so far apart, raise --stall-timeout."
)


def share_of(holding: Holding) -> Share:
    """A share of the first release has only the time of its last file."""
    record, (offset_ns, began_ns, seen_ns, deleted_ns) = (
        holding.record,
        holding.sighting or ShareSighting(),
    )
    written = record.written or {"a share": [0, record.stamp.mtime_ns, 0]}
    if record.not_before_ns and not record.written:  # halfway back to the one that it replaced
        written["a share"][2] = record.stamp.mtime_ns - 2 * (
            record.rank.moment_ns - record.not_before_ns
        )
    pieces = [
        Piece(
            file,
            min(began_ns or mtime_ns, mtime_ns) - offset_ns,
            mtime_ns - offset_ns,
            replaced_ns - offset_ns if replaced_ns else None,
        )
        for file, (_, mtime_ns, replaced_ns) in written.items()
    ]
    return Share(
        holding.node,
        pieces,
        seen_ns - offset_ns if holding.sighting else None,
        deleted_ns - offset_ns if deleted_ns else None,
    )


def leftovers(ruling: Ruling) -> list[tuple[Share, Piece]]:
    """The stale files that are still there, and that the newest save has nothing in place of."""
    new = {piece.file for share in ruling.together for piece in share.pieces}
    nodes = {share.node for share in ruling.together}
    return [
        (share, piece)
        for share, piece in ruling.stale
        if share.node in nodes or (share.deleted_ns is None and piece.file not in new)
    ]


def mixed_save(ruling: Ruling, addresses: Mapping[str, str]) -> Finding:
    def told(files: Sequence[tuple[Share, Piece]]) -> str:
        return listing(
            [
                f"{piece.file} on {addresses.get(node, node)} at {_time(piece.ended_ns)}"
                for (node, *_), piece in files
            ]
        )

    late = [(share, piece) for share in ruling.unconfirmed for piece in share.pieces]
    doubted = leftovers(ruling) or late or ruling.stale
    known = {(share.node, piece.file) for share, piece in doubted}
    rest = [(s, p) for s in ruling.together for p in s.pieces if (s.node, p.file) not in known]
    message = f"Nothing shows that these are of one save. Written earlier: {told(doubted)}."
    if doubted is late:
        message = f"No node confirms that these are still in place: {told(doubted)}."
    message += f" The others: {told(rest)}." * bool(rest)
    return finding(
        "mixed_save", message, hint=_HINT, severity=Severity.INVALID, file=doubted[0][1].file
    )


def _time(at_ns: int) -> str:
    try:
        return f"{datetime.fromtimestamp(at_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (OverflowError, ValueError, OSError):  # an mtime can be set to anything
        return f"{at_ns // 10**9} s since 1970"
