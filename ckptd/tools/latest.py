"""`latest`: the checkpoint that a job should resume from."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.layouts import names, order
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.order import Rank
from ckptd.store import disk, refs
from ckptd.store.record import Record
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError, reason
from ckptd.types.report import SERVABLE, Report, Status
from ckptd.types.text import listing
from ckptd.verify.history import Earlier
from ckptd.verify.offline import Checker

_JOINT = "\0"
_COMPARED = 5  # earlier saves


@dataclass
class _Option:
    rank: Rank  # its name is the absolute path of the source
    path: str
    record: Record | None = None
    copy_of: str | None = None


def latest(
    where: str, store: str | None, checker: Checker, note: Callable[[str], None]
) -> str | None:
    """None if there is no checkpoint yet. Raises if all are bad, or a newer one cannot be read."""
    options = _sources(where, checker, note)
    if store:
        _add_from_store(options, where, Path(os.path.expanduser(store)))
    series: dict[str, list[_Option]] = defaultdict(list)
    for option in sorted(options, key=lambda option: option.rank, reverse=True):
        series[names.series_of(_flat(option.rank.name))].append(option)

    passed_over: list[tuple[Rank, Report]] = []
    heads: dict[str, tuple[_Option, str]] = {}
    # A model that was saved at the top of a run holds nothing to resume from, so it comes last.
    for at_top in (False, True):
        for key, saves in series.items():
            if key.endswith("/.") == at_top and (
                head := _newest_valid(saves, checker, passed_over)
            ):
                heads[key] = head
        if heads:
            break
    if (
        len({(names.run_of(_flat(option.rank.name)), digest) for option, digest in heads.values()})
        > 1
    ):
        keys = (key.replace(_JOINT, "/") for key in heads)
        globs = sorted(key if os.path.isabs(where) else os.path.relpath(key) for key in keys)
        raise AmbiguousRef(f"{where} covers several series. Choose one: {listing(globs, 20)}")
    best = max(
        (option for option, _ in heads.values()), key=lambda option: option.rank, default=None
    )
    newer = [report for rank, report in passed_over if best is None or rank > best.rank]
    for report in newer:
        if report.status is Status.UNREADABLE and not report.rejected:
            raise CkptdError(
                f"{report.path} may be the newest, but cannot be judged. "
                f"{report.findings[0].message}"
            )
    for report in newer:
        why = "rejected." if report.rejected else f"{report.status}: {report.findings[0].message}"
        note(f"Passing over {report.path}, which is {why}")
    if best is None and newer:
        raise BadCheckpoint(f"No checkpoint in {where} is valid.")
    return best.path if best else None


def _sources(where: str, checker: Checker, note: Callable[[str], None]) -> list[_Option]:
    found: dict[str, Checkpoint] = {}
    is_literal = os.path.lexists(where)
    for path in [where] if is_literal else sorted(glob.glob(where)):
        if not is_literal and checker.surveyor.candidates.barred(
            f"./{os.path.basename(path.rstrip('/'))}"
        ):
            continue
        if os.path.isdir(path):
            series, failures = checker.find(path, note)
            if failures:
                raise CkptdError(
                    f"Cannot search {failures[0].path}. {failures[0].findings[0].message}"
                )
            checkpoints = [checkpoint for saves in series for checkpoint in saves]
        elif os.path.exists(path) and (
            is_literal or checker.surveyor.candidates.accepts(os.path.basename(path), path)
        ):
            checkpoints = list(filter(None, [checker.surveyor.at(path)]))
        else:
            continue
        for checkpoint in checkpoints:  # a link is only another name for its target
            found.setdefault(_absolute(checkpoint.path), checkpoint)
    by_series: dict[str, dict[str, str]] = defaultdict(dict)
    for name in found:
        by_series[names.series_of(_flat(name))][_flat(name)] = name
    return [
        _Option(rank._replace(name=group[flat]), found[group[flat]].path)
        for group in by_series.values()
        for flat, rank in order.rank_saves(
            (f, found[n].stamp, None) for f, n in group.items()
        ).items()
    ]


def _flat(path: str) -> str:
    """`step_10/model.pt` as one name, so that it makes a series with `step_20/model.pt`."""
    parent, leaf = os.path.split(path)
    step = os.path.basename(parent)
    is_one = names.is_step_directory(step) and not step.isdecimal() and leaf != "."
    return parent + _JOINT + leaf if is_one and names.series_of(leaf) == leaf else path


def _absolute(path: str) -> str:
    return os.path.realpath(path) + "/." * path.endswith("/.")


def _add_from_store(options: list[_Option], where: str, store: Path) -> None:
    if not (store / "format").exists():  # the daemon may not have run yet
        return
    try:
        disk.require_format(store)
        catalog, watched = disk.read_catalog(store)[0], disk.read_watched(store)
    except OSError as error:
        raise CkptdError(f"Cannot read the store {store}: {reason(error)}.") from None
    by_path = {
        os.path.realpath(watched[root].directory) + name.removeprefix(root): name
        for name in catalog.by_name
        if (root := name.partition("/")[0]) in watched
    }
    sources = {option.rank.name: option for option in options}
    for path in refs.select(os.path.realpath(where), by_path):
        for record in catalog.by_name[by_path[path]]:
            rank, source = record.rank._replace(name=path), sources.get(path)
            if source and source.record is None and record.stamp.mtime_ns == source.rank.mtime_ns:
                source.rank, source.record = rank._replace(mtime_ns=rank.mtime_ns + 1), record
            if record.is_good and catalog.is_mirrored(record):
                options.append(
                    _Option(rank, str(disk.mirror_path(store, record)), record, copy_of=record.name)
                )


def _newest_valid(
    saves: list[_Option], checker: Checker, passed_over: list[tuple[Rank, Report]]
) -> tuple[_Option, str] | None:
    """The option, and the digest of its tensor names."""
    for index, option in enumerate(saves):
        if option.record and option.record.is_rejected:
            report = replace(option.record.report, path=option.path, rejected=True)
            passed_over.append((option.rank, report))
            continue
        before = [o for o in saves[index + 1 :] if not (o.record and o.record.is_rejected)]
        older = [Earlier(o.path, o.copy_of, bool(o.copy_of)) for o in before[:_COMPARED]]
        outcome = checker.examine(
            option.path, earlier=() if option.record else older, copy_of=option.copy_of
        )
        report, digest = outcome.report, outcome.tensor_names_digest
        # The daemon knew the saves before this one, and the user's allow rules.
        judged = option.record.report if option.record else None
        if judged and judged.status in SERVABLE and report.status in SERVABLE:
            report = replace(judged, path=report.path)
        if report.status is Status.VALID:
            return option, digest
        if report.status is not Status.UNSUPPORTED:
            passed_over.append((option.rank, report))
    return None
