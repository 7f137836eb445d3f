"""The rows of `ckptd jobs`: each job's entries, with what its stores or daemons know of its run."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ckptd.client.client import Client
from ckptd.job.listed import ALIVE, RUNNING, Entry, Listed, jobs_in, size_of
from ckptd.resume.known import Known, KnownToDaemon, KnownToStore
from ckptd.resume.sources import as_glob
from ckptd.store import holder
from ckptd.store.record import Record
from ckptd.system import users
from ckptd.system.waiting import poll_until
from ckptd.types.errors import CkptdError, NoMatch, reason
from ckptd.types.report import Report
from ckptd.types.run import Run
from ckptd.watch.blocking import BlockingCalls

_PATIENCE_SECONDS = 20  # for one store or daemon
# A job has the first of these that one of its nodes has.
_STATES = (*ALIVE, "failed", "killed", "lost", "refused", "stopped", "finished")

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One job in one directory. The saves and the size are the run's, as it is now."""

    directory: str
    job: str
    user: str
    hosts: list[str]
    state: str
    status: int | None
    began: float
    ended: float | None
    last_good: Report | None
    alarms: list[Report]
    hazards: list[dict[str, Any]]  # its daemon's other alarms, while it runs
    store: str
    store_bytes: int | None
    server: str | None
    page: str | None
    problems: list[str]  # why some of it is not known

    def to_dict(self) -> dict[str, Any]:
        last_good = self.last_good and self.last_good.to_dict()
        alarms = [report.to_dict() for report in self.alarms]
        return asdict(self) | {"last_good": last_good, "alarms": alarms}


class _Saves(NamedTuple):
    """What one store or daemon knows of a run."""

    good: Mapping[Record, Report] = {}
    alarms: Sequence[Report] = ()
    store_bytes: int | None = None
    problem: str | None = None
    hazards: Sequence[dict[str, Any]] = ()
    jobs: Container[str] | None = None  # that have used the store, if the answer is the store's


def summaries(listed: Sequence[Listed]) -> list[Summary]:
    """Oldest first."""
    jobs: dict[tuple[str, str], list[Listed]] = defaultdict(list)
    for each in listed:
        jobs[each.entry.job, each.entry.directory].append(each)
    sources = {_source(each.entry): each.entry for each in listed}
    saves = ask_each({key: partial(_saves_of, entry) for key, entry in sources.items()})
    for key in sources.keys() - saves.keys():
        saves[key] = _Saves(problem=f"{sources[key].server or sources[key].store} does not answer.")
    return [_summary(entries, saves) for entries in jobs.values()]


def ask_each(calls: Mapping[str, Callable[[], _T]]) -> dict[str, _T]:
    """Make calls that do not raise, and leave out those that hang, as on a dead mount."""

    async def ask() -> dict[str, _T]:
        late: dict[str, _T] = {}
        blocking = BlockingCalls[_T](late.__setitem__)
        found = await blocking.run(list(calls), lambda key: calls[key]())
        await poll_until(lambda: len(blocking.overdue(_PATIENCE_SECONDS)) == len(blocking.stuck))
        return found | late

    return asyncio.run(ask())


def _source(entry: Entry) -> str:
    return repr((entry.directory, entry.store, entry.server and _given(entry).server))


def _given(entry: Entry) -> holder.Daemon:
    return holder.Daemon(entry.host, entry.server or "")


def _not_here(entry: Entry) -> _Saves:
    return _Saves(problem=f"The store {entry.store} of {entry.host} is not found here.")


def _summary(entries: list[Listed], saves: Mapping[str, _Saves]) -> Summary:
    """A requeue or a job id that is used again outdates the entries that had ended by then."""
    last = entries[-1]
    nodes = [e for e in entries if e is last or e.state in ALIVE or e.seen > last.entry.began]
    if any(e.state != "refused" for e in nodes):  # one that was refused has ended no other
        nodes = [e for e in nodes if e.state != "refused" or e.entry.command]
    main = min(nodes, key=lambda e: _STATES.index(e.state) if e.state in _STATES else 0)
    sources = {_source(e.entry): e.entry for e in nodes}
    pairs = ((saves[key], entry) for key, entry in sources.items())
    known = [s if s.jobs is None or entry.is_of(s.jobs) else _not_here(entry) for s, entry in pairs]
    good = {record: report for each in known for record, report in each.good.items()}
    sizes = [each.store_bytes for each in known if each.store_bytes is not None]
    pages = (e.entry.page for e in nodes if e.state == RUNNING and e.entry.page)
    return Summary(
        directory=last.entry.directory,
        job=last.entry.job,
        user=users.name_of(last.owner),
        hosts=sorted({e.entry.host for e in nodes}),
        state=main.state,
        status=main.entry.status,
        began=entries[0].entry.began,
        ended=None if main.state in ALIVE else max(e.seen for e in nodes),
        last_good=good[max(good, key=lambda record: record.rank)] if good else None,
        alarms=list({(r.name, r.version): r for each in known for r in each.alarms}.values()),
        hazards=[hazard for each in known for hazard in each.hazards if main.state == RUNNING],
        store=last.entry.store,
        store_bytes=sum(sizes) if sizes else None,
        server=last.entry.server,
        page=next(pages, None),
        problems=[each.problem for each in known if each.problem],
    )


def _saves_of(entry: Entry) -> _Saves:
    store, size = Path(entry.store), None
    try:
        if os.path.isdir(store):
            os.listdir(store)  # or one that is closed to this user would pass for empty
            size = size_of(store)
        elif not entry.server:
            return _not_here(entry)
        good, alarms = dict[Record, Report](), list[Report]()
        knowns, hazards = _known(entry, store)
        for known in knowns:
            catalog = known.catalog
            good |= {r: catalog.report(r) for r in known.paths if r.is_good and not r.is_selection}
            for run in sorted({record.run for record in known.paths}):
                alarms += (catalog.report(r) for r in catalog.alarms(run) if r in known.paths)
        return _Saves(good, alarms, size, None, hazards, None if entry.server else jobs_in(store))
    except Exception as error:  # whatever it is, the other jobs are listed
        why = f"The saves of {entry.directory} are not known. {reason(error).rstrip('.')}."
        return _Saves(store_bytes=size, problem=why)


def _known(entry: Entry, store: Path) -> tuple[list[Known], list[dict[str, Any]]]:
    """A daemon is asked first, since it has the verdicts that a full store lacks."""
    directories = list(entry.mounts)
    daemon = _given(entry) if entry.server else holder.daemon_of(store)
    if daemon and daemon.server:
        try:
            with Client(daemon.server, **entry.credentials) as client:  # type: ignore[arg-type]
                ask = partial(KnownToDaemon, client, is_directory=True, to_resume=False)
                runs: list[Run] = []
                for directory in directories:
                    with contextlib.suppress(NoMatch):
                        runs += client.runs(directory)
                hazards = [each for run in runs for each in run.to_dict()["hazards"]]
                return list(map(ask, directories)), hazards
        except CkptdError:
            if entry.server:
                raise
    elif entry.server:
        raise CkptdError(f"Its daemon listens only on {entry.host}.")
    return [KnownToStore(store, as_glob(directory)) for directory in directories], []
