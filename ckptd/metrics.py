"""The Prometheus metrics. docs/metrics.md describes each one.

Gauges are read from the catalog at each scrape, so they cannot drift from it and they outlast a
restart. Every counter of a run exists, at 0, from the time that the run is first seen: `increase()`
cannot see the first step of a counter that appears with it.
"""

from __future__ import annotations

import math
import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ckptd._version import __version__
from ckptd.store.catalog import Catalog
from ckptd.store.history_book import HistoryBook
from ckptd.store.space import Usage
from ckptd.types.findings import FAILURE_CODES
from ckptd.types.report import ALARMS, LOW_SCORE, Report, Severity, Status
from ckptd.types.text import printable, shorten

MOST_RUNS = 200
OTHER_RUNS = "(other)"
_IDLE_RUN_SECONDS = 3600  # after this long without a save, a run gives its label to a new one
_VERDICTS = (Status.VALID, Status.PARTIAL, *sorted(ALARMS), Status.UNSUPPORTED)
_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

# Each counter of a run: its help text, its other label, and that label's values.
_RUN_COUNTERS: dict[str, tuple[str, list[str], list[tuple[str, ...]]]] = {
    "checkpoints": ("Verdicts given.", ["status"], [(status,) for status in _VERDICTS]),
    "failures": ("Bad saves, by finding code.", ["reason"], [(code,) for code in FAILURE_CODES]),
    "skipped": ("Saves replaced or deleted before they were judged.", [], [()]),
    "mirror_failures": ("Saves that could not be mirrored.", [], [()]),
}

_M = TypeVar("_M")


class Metrics:
    """The daemon's counters and gauges, and which runs have a label. Event loop only."""

    def __init__(
        self,
        usage: Callable[[], Usage],
        catalog: Catalog,
        roots: Sequence[str],
        backlog: Callable[[], tuple[int, int]],
        history: HistoryBook,
    ) -> None:
        self.low_on_disk: Collection[str] = ()  # runs; `Headroom` owns them
        self._history = history
        self._usage = usage
        self._catalog = catalog
        self._roots = roots
        self._backlog = backlog
        self._active_at: dict[str, float] = {}  # by label
        self._counts: dict[str, Tally[tuple[str, ...]]] = defaultdict(Tally)  # by label
        self._alarmed_at = self._scraped_at = 0.0
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def make(
            kind: Callable[..., _M], name: str, text: str, *labels: str, **options: object
        ) -> _M:
            return kind(f"ckptd_{name}", text, labels, registry=registry, **options)

        make(Gauge, "build_info", "Always 1.", "version").labels(__version__).set(1)
        self._duration = make(
            Histogram,
            "check_duration_seconds",
            "From the start of a check to its verdict.",
            buckets=_BUCKETS,
        )
        self._mirrored = make(Counter, "mirrored_bytes", "Bytes of mirrors published.")
        self._served = make(Counter, "served_bytes", "Bytes of mirrors sent over the network.")
        self._calls = make(
            Counter, "grpc_requests", "gRPC calls that have ended.", "method", "code"
        )
        self.scrubbed = make(Counter, "scrubbed_mirrors", "Mirrors that were read again.")
        self.rotten = make(Counter, "rotten_mirrors", "Mirrors that were found to be damaged.")
        self.webhook_failures = make(Counter, "webhook_failures", "Posts that were not accepted.")
        self.webhook_backlog = make(Gauge, "webhook_backlog", "Posts that are still due.")
        self.transfers = make(Gauge, "transfers", "Reads and downloads under way.")
        self._scanned_at = make(
            Gauge, "last_scan_timestamp_seconds", "When the last scan ended.", "root"
        )
        self._scan_seconds = make(
            Gauge, "scan_duration_seconds", "How long the last scan took.", "root"
        )
        self._unlisted = make(
            Gauge, "scan_errors", "Directories that the last scan could not list.", "root"
        )
        self._exists = make(Gauge, "root_exists", "0 while a watched directory is absent.", "root")
        self._events = make(Gauge, "watcher_events_up", "1 while file events arrive.", "root")

        newest = {run: catalog.by_run[run][0].report.saved_at or 0 for run in self._runs()}
        for run in sorted(newest, key=newest.__getitem__, reverse=True)[:MOST_RUNS]:
            self._active_at[_label(run)] = newest[run]

    def _runs(self) -> list[str]:
        return [run for run in self._catalog.by_run if run.partition("/")[0] in self._roots]

    def discovered(self, run: str) -> str:
        """Note activity in a run, and return the label that it counts under."""
        label, active = _label(run), self._active_at
        if label not in active and len(active) >= MOST_RUNS:
            idlest = min(active, key=active.__getitem__)
            if active[idlest] > time.time() - _IDLE_RUN_SECONDS:
                self._counts[OTHER_RUNS] += Tally()
                return OTHER_RUNS
            del active[idlest]
            self._counts.pop(idlest, None)
        active[label] = time.time()
        return label

    def forget(self, run: str) -> None:
        self._active_at.pop(_label(run), None)
        self._counts.pop(_label(run), None)

    def _count(self, run: str, *key: str) -> None:
        self._counts[self.discovered(run)][key] += 1

    def judged(self, run: str, report: Report, seconds: float) -> None:
        self._duration.observe(seconds)
        if report.status in ALARMS:
            self._alarmed_at = time.monotonic()
        self._count(run, "checkpoints", report.status)
        for code in {item.code for item in report.findings if item.severity is not Severity.NOTE}:
            self._count(run, "failures", code)

    def fell_short(self, run: str) -> None:
        self._alarmed_at = time.monotonic()
        self._count(run, "failures", LOW_SCORE)

    def add_gauge(self, name: str, text: str, value: Callable[[], float]) -> None:
        Gauge(f"ckptd_{name}", text, registry=self._registry).set_function(value)

    def add_counter(self, name: str, text: str) -> Counter:
        return Counter(f"ckptd_{name}", text, registry=self._registry)

    def note_scrape(self) -> None:
        self._scraped_at = time.monotonic()

    @property
    def owes_a_scrape(self) -> bool:
        """Whether there is a Prometheus that has not seen the last alarm."""
        return 0 < self._scraped_at < self._alarmed_at

    def skipped(self, run: str) -> None:
        self._count(run, "skipped")

    def mirror_failed(self, run: str) -> None:
        self._count(run, "mirror_failures")

    def mirrored(self, size_bytes: int) -> None:
        self._mirrored.inc(size_bytes)

    def served(self, size_bytes: int) -> None:
        self._served.inc(size_bytes)

    def answered(self, method: str, code: str) -> None:
        self._calls.labels(method, code).inc()

    def scanned(
        self, root: str, seconds: float, errors: int, has_events: bool, exists: bool
    ) -> None:
        label = _label(root)
        self._scanned_at.labels(label).set_to_current_time()
        self._scan_seconds.labels(label).set(seconds)
        self._unlisted.labels(label).set(errors)
        self._exists.labels(label).set(exists)
        self._events.labels(label).set(has_events)

    def snapshot(self) -> CollectorRegistry:
        """Collect every metric as it is now, so that another thread can encode them."""
        families = [*self._run_counters(), *self._run_gauges(), *self._weights(), *self._totals()]
        registry = CollectorRegistry(auto_describe=False)
        registry.register(_Fixed([*families, *self._registry.collect()]))
        return registry

    def _run_counters(self) -> Iterator[Metric]:
        for name, (text, labels, choices) in _RUN_COUNTERS.items():
            family = CounterMetricFamily(f"ckptd_{name}", text, labels=["run", *labels])
            for run in sorted({*self._active_at, *self._counts}):
                for values in choices:
                    family.add_metric([run, *map(str, values)], self._counts[run][name, *values])
            yield family

    def _run_gauges(self) -> Iterator[Metric]:
        catalog = self._catalog
        statuses: dict[str, set[Status]] = defaultdict(set)
        last_valid: dict[str, float] = {}
        is_low: dict[str, bool] = defaultdict(bool)
        for run in self._runs():
            if len(self._active_at) < MOST_RUNS:  # another node may have judged its saves
                self._active_at.setdefault(_label(run), 0)
            label = _label(run) if _label(run) in self._active_at else OTHER_RUNS
            statuses[label] |= {record.report.status for record in catalog.alarms(run)}
            is_low[label] |= run in self.low_on_disk
            if (at := catalog.last_valid_at(run)) is not None:
                last_valid[label] = max(at, last_valid.get(label, at))
        family = GaugeMetricFamily(
            "ckptd_alarm", "1 while a series' newest save has it.", labels=["run", "status"]
        )
        for label, found in sorted(statuses.items()):
            for status in sorted(ALARMS):
                family.add_metric([label, str(status)], status in found)
        yield family
        sound = {label: not found for label, found in statuses.items()}
        yield _gauge(
            "latest_checkpoint_valid", "0 while the newest save of any series is bad.", sound
        )
        yield _gauge(
            "last_valid_timestamp_seconds", "When the newest valid save was made.", last_valid
        )
        yield _gauge("disk_low", "1 while its disk will not hold its next two saves.", is_low)

    def _weights(self) -> Iterator[Metric]:
        """Yield the figures of each run's newest save.

        Only runs with a label of their own have them, since these figures do not add up.
        """
        rows = {_label(run): row for run, row in self._history.newest.items()}
        for name, text in (
            ("weight_rms", "The RMS of the weight matrices in the newest save."),
            ("update_ratio", "Their change since the save before, over their size."),
        ):
            values = {run: getattr(rows[run], name) for run in rows.keys() & self._active_at}
            yield _gauge(name, text, {r: math.nan if v is None else v for r, v in values.items()})
        scores = GaugeMetricFamily(
            "ckptd_score", "That of the newest save which has it.", labels=["run", "name"]
        )
        for run in sorted(run for run in self._runs() if _label(run) in self._active_at):
            for name, value in sorted(self._catalog.newest_scores(run).items()):
                scores.add_metric([_label(run), _label(name)], value)
        yield scores

    def _totals(self) -> Iterator[Metric]:
        due, writing = self._backlog()
        usage = self._usage()
        for name, text, value in (
            ("backlog", "Saves that are due and have no verdict yet.", due),
            ("writing", "Saves that are still being written.", writing),
            ("store_mirrors", "Mirrors in the store.", usage.mirrors),
            ("store_bytes", "Bytes of mirrors in the store.", usage.mirror_bytes),
            ("store_free_bytes", "Free on its disk.", usage.free_bytes),
            ("store_disk_bytes", "The size of its disk.", usage.disk_bytes),
            ("store_limit_bytes", "The store's cap.", usage.most_bytes),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"ckptd_{name}", text, value)


def _label(run: str) -> str:
    """Return a run's name as a label. One undecodable byte would fail the whole scrape."""
    return shorten(printable(run), 1000)


def _gauge(name: str, text: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"ckptd_{name}", text, labels=["run"])
    for run, value in sorted(values.items()):
        family.add_metric([run], value)
    return family


class _Fixed:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
