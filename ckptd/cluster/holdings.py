"""One catalog of what this node, the other nodes and the object store hold."""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ckptd.store import pieces
from ckptd.store.catalog import Catalog
from ckptd.store.forgotten import Forgotten
from ckptd.store.record import Fate, Record
from ckptd.types.report import SERVABLE, Status

REMOTE = "remote"
_FINDINGS_SENT = 5


class ShareSighting(NamedTuple):
    """What a node has seen of its share, by its own clock. A time that it does not know is 0."""

    offset_ns: int = 0  # how far that clock is ahead of etcd's
    began_ns: int = 0  # when it first saw the share being written
    seen_ns: int = 0  # when it last made sure that nothing has been saved over it
    deleted_ns: int = 0


class Holding(NamedTuple):
    """One node's, or the object store's, word on one save."""

    node: str  # its id, or REMOTE
    record: Record
    size_bytes: int | None  # of its mirror there, if it has one
    replicas: int = 1  # the copies that its node asks for
    sighting: ShareSighting | None = None  # for a share
    is_public: bool = True  # else it was sent to this node alone
    is_manifest_only: bool = False  # its mirror there has no files

    def encode(self) -> bytes:
        report = self.record.as_judged or self.record.report
        report = replace(report, findings=report.findings[:_FINDINGS_SENT])
        brief = replace(self.record, report=report, as_judged=None, parts=frozenset())
        extra: dict[str, object] = {"size_bytes": self.size_bytes, "replicas": self.replicas}
        if self.is_manifest_only:
            extra["is_manifest_only"] = True
        if self.sighting:
            extra["sighting"] = self.sighting._asdict()
        return json.dumps(json.loads(brief.encode()) | extra, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, node: str, data: bytes) -> Holding:
        """Raise ValueError if the bytes are not a holding."""
        record, content = Record.decode(data), json.loads(data)
        size_bytes, replicas = content.get("size_bytes"), content.get("replicas", 1)
        is_version = len(record.version) in (0, 40) and not record.version.strip("0123456789abcdef")
        if not (is_version and isinstance(size_bytes, int | None) and isinstance(replicas, int)):
            raise ValueError("a field has the wrong form")
        seen, fields = content.get("sighting"), ShareSighting._fields
        if seen and not (isinstance(seen, dict) and all(type(seen.get(f)) is int for f in fields)):
            raise ValueError("its sighting has the wrong form")
        sighting = ShareSighting(*map(seen.get, fields)) if seen else None
        is_manifest_only = bool(content.get("is_manifest_only"))
        return cls(node, record, size_bytes, replicas, sighting, is_manifest_only=is_manifest_only)


class Holdings:
    """Owns the others' saves, and the catalog that merges them with ours. Event loop only."""

    def __init__(self, node: str, replicas: int, local: Catalog, forgotten: Forgotten) -> None:
        self.catalog = Catalog(marks_of=local)
        self.latest_moment_ns = 0  # of any save that has been heard of
        self.broken: set[str] = set()  # manifests here that lack a piece; `Spread` sets it
        self.on_refresh: Callable[[set[str]], None] = lambda runs: None
        self._node, self._local, self._forgotten = node, local, forgotten
        self._replicas = replicas
        self._foreign: dict[str, dict[str, Holding]] = defaultdict(dict)  # by series, then by key
        self._series_by_key: dict[str, str] = {}
        self._holdings: dict[str, list[Holding]] = {}  # by series
        for series in local.by_series:
            self.refresh(series)

    def hear(self, key: str, holding: Holding | None) -> set[str]:
        """Take in a holding, or its end. Returns the series that need a `refresh`."""
        touched = set()
        if (series := self._series_by_key.pop(key, None)) is not None:
            del self._foreign[series][key]
            touched.add(series)
        if holding:
            self._series_by_key[key] = series = holding.record.series
            self._foreign[series][key] = holding
            touched.add(series)
        return touched

    def in_series(self, series: str) -> list[Holding]:
        return self._holdings.get(series, [])

    def named(self, name: str) -> list[Holding]:
        series = {record.series for record in self.catalog.by_name[name]}
        return [h for each in series for h in self.in_series(each) if h.record.name == name]

    def of(self, version: str) -> list[Holding]:
        """Return the holdings of a version, whether or not they have its mirror."""
        series = {record.series for record in self.catalog.by_version[version]}
        return [h for each in series for h in self.in_series(each) if h.record.version == version]

    def on_others(self, version: str) -> list[Holding]:
        return [h for h in self.of(version) if h.node not in (self._node, REMOTE)]

    def is_uploaded(self, version: str) -> bool:
        return any(holding.node == REMOTE for holding in self.of(version))

    def replicas(self, version: str) -> int:
        """Return the most copies of a version that any of its nodes asks for, this one included."""
        return max([self._replicas, *(holding.replicas for holding in self.on_others(version))])

    def own(self, series: str) -> list[Holding]:
        """Return this node's holdings, but for its pieces, which no client is told of."""
        local, holdings = self._local, []
        for record in local.by_series[series]:
            size_bytes = local.mirror_bytes.get(record.version)
            is_manifest_only = record.version in local.manifest_only
            if is_manifest_only and record.version in self.broken:
                size_bytes, is_manifest_only = None, False
            if not pieces.is_piece(record):
                holding = Holding(self._node, record, size_bytes, self._replicas)
                holdings.append(holding._replace(is_manifest_only=is_manifest_only))
        return holdings

    def refresh(self, series: str) -> None:
        """Work out again the holdings of a series, and its records in the merged catalog."""
        catalog, holdings = self.catalog, self.own(series)
        for holding in self._foreign.get(series, {}).values():
            record = holding.record
            if not self._forgotten.has(record.home, record.name, record.save):
                holdings.append(holding)
        versions = {h.record.version for h in (*self.in_series(series), *holdings)}
        self.on_refresh({h.record.run for h in self.in_series(series)[:1] + holdings[:1]})
        self._holdings[series] = holdings
        if not holdings:
            del self._holdings[series]
        if not self._foreign.get(series):
            self._foreign.pop(series, None)

        for record in catalog.by_series[series]:
            catalog.remove(record)
        judged = {
            s
            for h in holdings
            if h.record.report.status is not Status.PARTIAL
            for s in h.record.shares
        }
        saves: dict[tuple[str, str], list[Record]] = defaultdict(list)
        for _, record, *_ in holdings:
            self.latest_moment_ns = max(self.latest_moment_ns, record.rank.moment_ns)
            is_share = record.report.status is Status.PARTIAL
            if not is_share or (record.is_open_share and not judged.issuperset(record.shares)):
                saves[record.name, record.version].append(record)
        for records in saves.values():
            merged = copy.copy(max(records, key=_authority))
            merged.rank = max(record.rank for record in records)
            catalog.add(merged)
        for version in versions:
            catalog.mirror_bytes.pop(version, None)
        listed = {version: catalog.by_version[version] for version in versions}
        for each in {record.series for records in listed.values() for record in records}:
            for _, record, size_bytes, *_ in self.in_series(each):
                if size_bytes is not None and listed.get(record.version):
                    known = catalog.mirror_bytes.get(record.version, 0)
                    catalog.mirror_bytes[record.version] = max(known, size_bytes)

    def whole_of(self, share: Record) -> Record | None:
        """Return the verdict on the checkpoint that a share has gone into."""
        wholes = (
            r for r in self.catalog.by_name[share.name] if r.report.status is not Status.PARTIAL
        )
        return next((r for r in wholes if share.shares and share.shares[0] in r.shares), None)


def _authority(record: Record) -> tuple[bool, int, bool, bool]:
    """Rank the nodes' records of one save. The one with the source knows best of its fate."""
    is_copy = record.source is Fate.ELSEWHERE
    joined_ns = record.stamp.mtime_ns if record.pieces else 0  # the same bytes, of later shares
    return record.source is Fate.PRESENT, joined_ns, not is_copy, record.report.status in SERVABLE
