"""The daemon's side of `ls --runs`, `du` and `log`."""

from collections import defaultdict
from dataclasses import dataclass, replace

from ckptd.daemon.absences import Absences
from ckptd.daemon.headroom import Headroom
from ckptd.daemon.queries import Queries
from ckptd.layouts.names import series_of
from ckptd.store import pieces, refs, retention
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.store.runs import summary
from ckptd.types.event import Event
from ckptd.types.report import Report
from ckptd.types.run import NODE_REF, KeptMirror, Run

_Words = defaultdict[str, dict[str, None]]  # by version, each reason once and in order


@dataclass(eq=False)
class Overview:
    """Reads the catalog and the log, and writes neither. Event loop only."""

    _ledger: Ledger
    _queries: Queries
    _headroom: Headroom
    _absences: Absences | None

    async def runs(self, ref: str) -> list[Run]:
        await self._queries.informed.wait()
        ref = await self._queries.unalias(ref)
        if self._absences:
            await self._absences.catch_up()
        by_run: dict[str, list[Record]] = defaultdict(list)
        for record in refs.matching(self._queries.catalog, ref)[0]:
            by_run[record.run].append(record)
        words = self._reasons({record.version for each in by_run.values() for record in each})
        return self.with_hazards([self._run(*each, words) for each in by_run.items()], ref)

    def _reasons(self, versions: set[str]) -> _Words:
        """Collect the reasons to keep each version, from all the series that share it."""
        catalog, words = self._ledger.catalog, _Words(dict)
        is_whole = self._ledger.others.is_known_whole
        for series in {r.series for version in versions for r in catalog.by_version[version]}:
            for reason in retention.reasons_in(catalog, series, self._ledger.policy, is_whole):
                for record in reason.records:
                    words[record.version][reason.words] = None
        return words

    def _run(self, name: str, records: list[Record], words: _Words) -> Run:
        mirrors = self._mirrors(records, words)
        size_bytes = self._ledger.room.taken_by(mirror.version for mirror in mirrors)
        run = summary(self._queries.catalog, name, records)
        return replace(run, bytes=size_bytes, mirrors=mirrors)

    def with_hazards(self, runs: list[Run], ref: str = "") -> list[Run]:
        """Add each run's hazards, and what gone nodes have left of the runs that a ref covers."""
        found = {run.name: run for run in runs}
        for name in found.keys() & self._headroom.hazards.keys():
            found[name] = replace(found[name], hazards=[self._headroom.hazards[name]])
        gone = self._absences.hazards() if self._absences else []
        names = {report.name or "" for _, left in gone for run in left for report in run.reports}
        covered = set(refs.select(ref, names))
        for hazard, left in gone:
            for last in left:
                if last.name in found or any(report.name in covered for report in last.reports):
                    run = self._merged(found[last.name], last) if last.name in found else last
                    found[run.name] = replace(run, hazards=[*run.hazards, hazard])
            if not (left or ref):
                name = NODE_REF + hazard.node
                found[name] = Run(name=name, saves=0, newest=None, hazards=[hazard])
        return [found[name] for name in sorted(found)]

    def _merged(self, run: Run, last: Run) -> Run:
        """Add to a run what only a gone node knew. Bad saves have no replicas, so they go first."""
        catalog = self._queries.catalog

        def newer(*reports: Report | None) -> Report | None:
            return max(filter(None, reports), key=lambda each: each.saved_at or 0, default=None)

        def is_lost(bad: Report) -> bool:
            """Whether no live node knows of this save, or of a later one in its series."""
            later = catalog.by_name[bad.name or ""] + catalog.saves(series_of(bad.name or ""))
            return bad not in run.bad and all(
                (record.report.saved_at or 0) < (bad.saved_at or 0) for record in later
            )

        good = last.last_good
        if good and (known := catalog.find(good.name or "", good.version or "")):
            good = catalog.report(known) if known.is_good else None
        return replace(
            run,
            saves=max(run.saves, last.saves),
            newest=newer(run.newest, last.newest),
            last_good=newer(run.last_good, good),
            bad=[*filter(is_lost, last.bad), *run.bad],
        )

    def _mirrors(self, records: list[Record], words: _Words) -> list[KeptMirror]:
        ledger, catalog = self._ledger, self._ledger.catalog
        records = [*records, *(piece for r in records for piece in pieces.held(catalog, r))]
        mirrored = {r.version: r for r in records if catalog.is_mirrored(r)}
        holds = {
            "being read": ledger.leases.holds,
            "a mark is damaged": ledger.may_be_tagged,
            "needed by the cluster": ledger.others.holds_on_to,
        }
        return [
            KeptMirror(
                name=record.name,
                version=version,
                bytes=catalog.mirror_bytes[version],
                own_bytes=ledger.room.freed_by([version]),
                reasons=[*words[version], *(why for why, does in holds.items() if does(version))],
            )
            for version, record in mirrored.items()
        ]

    async def log(self, ref: str) -> list[Event]:
        """List a ref's events, oldest first. `REF@TAG` gives the history of that tag."""
        events, ref = self._ledger.journal.events, await self._queries.unalias(ref)
        if refs.is_by_score(refs.split(ref)[1]):
            best = refs.choices(self._queries.catalog, ref)[0]
            ref = f"{best.name}@{best.version}"
        names = {event.name for event in events}
        base, pin = (ref, "") if refs.select(ref, names) else refs.split(ref)
        covered = set(refs.select(base, names))
        pinned = (e for e in events if e.tag == pin or (e.version or "").startswith(pin.lower()))
        return sorted((e for e in pinned if e.name in covered), key=lambda event: event.at)
