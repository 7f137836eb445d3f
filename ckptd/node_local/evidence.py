"""From what nodes announce to what `joining` rules on, and from a ruling to a finding. Pure."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from ckptd.cluster.holdings import Holding, ShareSighting
from ckptd.node_local.joining import Attempt, RankFile, Ruling, Share
from ckptd.types.findings import finding
from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing

_HINT = (
    "The job was probably restarted in mid-save. Save again, or resume from the save before. "
    "If its ranks really save so far apart, raise --stall-timeout."
)


def share_of(holding: Holding) -> Share:
    """Put the times that a node gives for its share on etcd's clock."""
    offset_ns, began_ns, seen_ns, deleted_ns = holding.sighting or ShareSighting()
    files = [
        RankFile(
            file,
            min(began_ns or mtime_ns, mtime_ns) - offset_ns,
            mtime_ns - offset_ns,
            replaced_ns - offset_ns if replaced_ns else None,
            is_rounded=not mtime_ns % 10**9,
        )
        for file, (_, mtime_ns, replaced_ns) in holding.record.written.items()
    ]
    record, attempt = holding.record, None
    if record.report.job and record.report.attempt and record.attempt_began_ns:
        attempt = Attempt(
            record.report.job, record.report.attempt, record.attempt_began_ns - offset_ns
        )
    deleted = deleted_ns - offset_ns if deleted_ns else None
    return Share(holding.node, files, seen_ns - offset_ns, deleted, attempt)


def leftovers(ruling: Ruling) -> list[tuple[Share, RankFile]]:
    """List the stale files that are still there, and that the newest save has not replaced."""
    new = {file.path for share in ruling.together for file in share.files}
    nodes = {share.node for share in ruling.together}
    return [
        (share, file)
        for share, file in ruling.stale
        if share.node in nodes or (share.deleted_ns is None and file.path not in new)
    ]


def mixed_save(ruling: Ruling, addresses: Mapping[str, str]) -> Finding:
    def told(files: Sequence[tuple[Share, RankFile]]) -> str:
        return listing(
            [
                f"{file.path} on {addresses.get(node, node)} at {_time(file.ended_ns)}"
                for (node, *_), file in files
            ]
        )

    late = [(share, file) for share in ruling.unconfirmed for file in share.files]
    doubted = leftovers(ruling) or late or ruling.stale
    known = {(share.node, file.path) for share, file in doubted}
    rest = [(s, f) for s in ruling.together for f in s.files if (s.node, f.path) not in known]
    message = f"Nothing shows that these are of one save. Written earlier: {told(doubted)}."
    if doubted is late:
        message = f"No node confirms that these are still in place: {told(doubted)}."
    if rest:
        message += f" The others: {told(rest)}."
    return finding(
        "mixed_save", message, hint=_HINT, severity=Severity.INVALID, file=doubted[0][1].path
    )


def _time(at_ns: int) -> str:
    try:
        return f"{datetime.fromtimestamp(at_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (OverflowError, ValueError, OSError):  # an mtime can be set to anything
        return f"{at_ns // 10**9} s since 1970"
