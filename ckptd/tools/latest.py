"""`latest`: the checkpoint that a job should resume from."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.layouts import filesystem, names, parts
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files
from ckptd.layouts.order import Rank
from ckptd.store import disk, refs
from ckptd.store.forgotten import read_forgotten
from ckptd.store.record import Fate, Record
from ckptd.system import places
from ckptd.tools.resumable import Head, look_alikes, resumable
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError, reason
from ckptd.types.history import HistoryRow
from ckptd.types.report import SERVABLE, Report, Status
from ckptd.types.text import listing
from ckptd.verify.drift import Past, Standing
from ckptd.verify.history import Earlier
from ckptd.verify.offline import Checker, earlier_at, in_series

_COMPARED = 5  # earlier saves
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z")


@dataclass
class _Option:
    rank: Rank  # its name is the absolute path of the source
    path: str
    series: str
    source: Checkpoint | None = None  # None for a mirror
    record: Record | None = None

    @property
    def is_rejected(self) -> bool:
        return bool(self.record and self.record.is_rejected)

    @property
    def earlier(self) -> Earlier:
        if self.source:
            return earlier_at(self.source)
        return Earlier(self.path, self.record.name if self.record else None, is_deleted=True)

    @property
    def past(self) -> list[Past]:
        """Nothing for a mirror whose source is listed too."""
        standing = Standing.UNJUDGED
        if self.record:
            report = replace(self.record.report, rejected=self.is_rejected)
            standing = Standing.of(HistoryRow.of(report, self.series, None))
        if self.source:
            return [Past.of(self.source, standing)]
        assert self.record
        mirror = Past(self.rank.name, standing, self.path, True, stamp=self.record.stamp)
        return [mirror] * (self.record.source is not Fate.PRESENT)


def latest(
    where: str, store: str | None, checker: Checker, note: Callable[[str], None]
) -> str | None:
    """None if there is no checkpoint yet. Raises if all are bad, or a newer one cannot be read."""
    options = [
        _Option(rank, save.path, save.series, save)
        for ranked in in_series(_sources(where, checker, note))
        for rank, save in ranked
    ]
    if store:
        _add_from_store(options, where, Path(os.path.expanduser(store)))
    series: dict[str, list[_Option]] = defaultdict(list)
    for option in sorted(options, key=lambda option: option.rank, reverse=True):
        series[option.series].append(option)

    passed_over: list[tuple[Rank, Report]] = []
    heads: list[Head] = []
    # A model that was saved at the top of a run holds nothing to resume from, so it comes last.
    for at_top in (False, True):
        for key, saves in series.items() if not heads else ():
            if key.endswith("/.") == at_top:
                heads += _newest_valid(saves, checker, passed_over)
    best = resumable(heads)
    if heads and best is None:
        keys = (head.series for head in heads)
        globs = sorted(key if places.is_absolute(where) else os.path.relpath(key) for key in keys)
        raise AmbiguousRef(
            f"{where} covers several series. Choose one: {listing(globs, 20)}. "
            "If they are the saves of one run, say so with --checkpoint."
        )
    if best and (alike := look_alikes(heads, best)):
        note(f"Taking {listing(alike, 20)} for one run. If they are not, give the glob of one.")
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
    if best is None and any(report.status is not Status.UNSUPPORTED for report in newer):
        raise BadCheckpoint(f"No checkpoint in {where} is valid.")
    if best is None and (unknown := [r.path for r in newer] or _archives_in(where, checker)):
        raise CkptdError(
            f"{unknown[0]} may be a checkpoint, of a kind that ckptd does not read. If it is "
            "not, pass it over with --exclude."
        )
    return best.path if best else None


def _sources(where: str, checker: Checker, note: Callable[[str], None]) -> list[Checkpoint]:
    """Links are followed only if nothing else is found: most lead to a base model or to data."""
    candidates, fs = checker.candidates, Files()
    if not where:  # as an unset variable gives
        raise CkptdError("The path to search is empty.")
    try:
        paths = filesystem.matching(fs, where)
    except (OSError, ValueError) as error:
        raise CkptdError(f"Cannot search {where}: {reason(error)}.") from None
    for above in () if paths else (Path(where), *Path(where).parents):
        _refuse_a_broken_link(str(above))
    if paths != [where]:
        paths = [p for p in paths if not candidates.barred(f"./{os.path.basename(p.rstrip('/'))}")]
    found: list[Checkpoint] = []
    seen = set()
    while paths and not found:
        links = []
        for path in paths:
            if (real := places.real(path)) in seen:
                continue
            seen.add(real)
            _refuse_a_broken_link(path)
            if (
                path == where
                or filesystem.is_directory(fs, path)
                or candidates.accepts(os.path.basename(path), path, fs)
            ):
                checkpoints, failures, more = checker.find(path, note)
                if failures:
                    cause = failures[0].findings[0].message
                    raise CkptdError(f"Cannot search {failures[0].path}. {cause}")
                found += checkpoints
                links += more
        paths = links
    return found


def _refuse_a_broken_link(path: str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise CkptdError(f"{path} may lead to a checkpoint, but its target is not there.")


def _archives_in(where: str, checker: Checker) -> list[str]:
    """Those that are named as saves are."""
    found = []
    for path in filesystem.files_below(Files(), where):
        file = os.path.basename(path)
        is_barred = checker.candidates.barred(f"./{os.path.relpath(path, where)}")
        if file.endswith(_ARCHIVES) and names.is_like_a_save(file) and not is_barred:
            found.append(path)
    return found


def _add_from_store(options: list[_Option], where: str, store: Path) -> None:
    if not (store / "format").exists():  # the daemon may not have run yet
        return
    try:
        disk.require_format(store)
        catalog, watched = disk.read_catalog(store)[0], disk.read_watched(store)
    except OSError as error:
        raise CkptdError(f"Cannot read the store {store}: {reason(error)}.") from None
    by_path = {
        places.real(watched[root].directory) + name.removeprefix(root): name
        for name in catalog.by_name
        if (root := name.partition("/")[0]) in watched
    }
    sources = {option.rank.name: option for option in options}
    identities = {option.source.stamp.identity for option in options if option.source}
    forgotten = {name: saves for _, each in read_forgotten(store) for name, saves in each.items()}
    for name, saves in forgotten.items():
        if (root := name.partition("/")[0]) in watched and any(
            catalog.is_rejected(name, s) for s in saves
        ):
            option = sources.get(places.real(watched[root].directory) + name.removeprefix(root))
            if option and option.source and option.source.stamp.identity in saves:
                options.remove(option)
    for path in refs.select(places.real(where), by_path):
        for record in catalog.by_name[by_path[path]]:
            rank, source = record.rank._replace(name=path), sources.get(path)
            if source and source.record is None and record.stamp.mtime_ns == source.rank.mtime_ns:
                source.rank, source.record = rank._replace(mtime_ns=rank.mtime_ns + 1), record
            is_renamed = source is None and record.stamp.identity in identities
            is_wanted = not (record.is_member or is_renamed) or path == places.real(where)
            if record.is_good and catalog.has_files(record.version) and is_wanted:
                step = names.step_directory_of(record.name, record.series)
                above = path[: len(path) - len(record.name) + len(step)]
                series = names.series_of(above, record.series.rpartition("/")[2])
                options.append(
                    _Option(rank, str(disk.mirror_path(store, record)), series, None, record)
                )


def _newest_valid(
    saves: list[_Option], checker: Checker, passed_over: list[tuple[Rank, Report]]
) -> list[Head]:
    """One head, or none. `saves` are newest first."""
    for index, option in enumerate(saves):
        if option.record and option.is_rejected:
            report = replace(option.record.report, path=option.path, rejected=True)
            passed_over.append((option.rank, report))
            continue
        before = [other for other in saves[index + 1 :] if not other.is_rejected][:_COMPARED]
        judged = option.record.report if option.record else None
        outcome = checker.examine(
            option.path,
            earlier=() if judged else [other.earlier for other in before],
            copy_of=None if option.source else option.earlier.copy_of,
            listed=_with_expected(option, before, saves[:index]),
            past=() if judged else [p for o in reversed(saves[index + 1 :]) for p in o.past],
        )
        report = outcome.report
        # The daemon knew the saves before this one, and the user's allow rules.
        if (
            judged
            and report.status in SERVABLE
            and (judged.status in SERVABLE or _lacked_a_part(judged))
        ):
            report = replace(judged, path=report.path)
        if report.status is Status.VALID:
            digest, has_optimizer = outcome.tensor_names_digest, outcome.has_optimizer
            return [Head(option.rank, option.path, option.series, digest, has_optimizer)]
        if report.status is not Status.UNSUPPORTED or names.is_like_a_save(
            names.leaf_of(option.path)
        ):
            passed_over.append((option.rank, report))
    return []


def _lacked_a_part(report: Report) -> bool:
    return any(item.code == "missing_file" for item in report.findings)


def _with_expected(
    option: _Option, before: list[_Option], later: list[_Option]
) -> Checkpoint | None:
    """A valid verdict of the daemon's stands, unless parts have gone since."""
    save, record = option.source, option.record
    if save is None or not save.is_directory:
        return save
    if record and record.is_good and record.parts:
        return save._replace(expected=record.parts)
    earlier = {}
    for other in reversed(before):
        if other.record and other.record.parts and other.record.is_good:
            earlier[other.rank.name] = parts.Before(other.record.parts, True)
        elif other.source:
            earlier[other.rank.name] = parts.Before(parts.before(other.source, save), None)
    fuller = [parts.and_size(other.source) for other in later if other.source]
    return save._replace(expected=parts.expected(save, earlier.values(), fuller))
