"""The daemon's side of `ls --runs`, `du` and `log`."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile

from ckptd.daemon.queries import Queries
from ckptd.store import pieces, refs, retention
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.types.event import Event
from ckptd.types.report import ALARMS
from ckptd.types.run import KeptMirror, Run

_Words = defaultdict[str, dict[str, None]]  # by version, each reason once and in order


@dataclass(eq=False)
class Overview:
    """Reads the catalog and the log, and writes neither. Event loop only."""

    _ledger: Ledger
    _queries: Queries

    async def runs(self, ref: str) -> list[Run]:
        await self._queries.informed.wait()
        by_run: dict[str, list[Record]] = defaultdict(list)
        for record in refs.matching(self._queries.catalog, await self._queries.unalias(ref))[0]:
            by_run[record.run].append(record)
        words = self._reasons({record.version for each in by_run.values() for record in each})
        return [self._run(name, records, words) for name, records in sorted(by_run.items())]

    def _reasons(self, versions: set[str]) -> _Words:
        """Collect the reasons to keep each version, from all the series that share it."""
        catalog, words = self._ledger.catalog, _Words(dict)
        for series in {r.series for version in versions for r in catalog.by_version[version]}:
            for reason in retention.reasons_in(catalog, series, self._ledger.policy):
                for record in reason.records:
                    words[record.version][reason.words] = None
        return words

    def _run(self, name: str, records: list[Record], words: _Words) -> Run:
        catalog = self._queries.catalog
        saves = [record for record in records if not record.is_selection] or records
        last_good = next((record for record in saves if record.is_good), None)
        streaks = {
            record
            for alarm in catalog.alarms(name)
            for record in (alarm, *takewhile(lambda r: not r.is_good, catalog.saves(alarm.series)))
        }
        bad = (r for r in saves if r in streaks and r.report.status in ALARMS and not r.is_rejected)
        mirrors = self._mirrors(records, words)
        return Run(
            name=name,
            saves=len(saves),
            newest=catalog.report(saves[0]),
            last_good=catalog.report(last_good) if last_good else None,
            bad=list(map(catalog.report, bad)),
            bytes=self._ledger.room.taken_by(mirror.version for mirror in mirrors),
            mirrors=mirrors,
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
        names = {event.name for event in events}
        base, at, pin = ref.rpartition("@")
        if (covered := set(refs.select(ref, names))) or not at:
            found = [event for event in events if event.name in covered]
        else:
            covered = set(refs.select(base, names))
            pinned = (
                e for e in events if e.tag == pin or (e.version or "").startswith(pin.lower())
            )
            found = [event for event in pinned if event.name in covered]
        return sorted(found, key=lambda event: event.at)
