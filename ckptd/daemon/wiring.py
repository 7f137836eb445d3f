"""Building the daemon's parts, each from those before it."""

import asyncio
import time
from dataclasses import replace

from ckptd.cluster.cluster import Cluster
from ckptd.daemon.absences import Absences
from ckptd.daemon.evaluations import Evaluations
from ckptd.daemon.fleet import EtcdFleetState, Fleet, LocalFleetState
from ckptd.daemon.forgetting import Forgetting
from ckptd.daemon.headroom import Headroom
from ckptd.daemon.interests import Interests
from ckptd.daemon.marking import Marking
from ckptd.daemon.outliner import Outliner
from ckptd.daemon.overview import Overview
from ckptd.daemon.paths import Paths
from ckptd.daemon.queries import Queries
from ckptd.daemon.scoring import Scoring
from ckptd.daemon.services import Services
from ckptd.daemon.settings import Settings
from ckptd.daemon.sources import Sources
from ckptd.daemon.upkeep import Upkeep
from ckptd.judge.judge import Judge
from ckptd.judge.selections import Selections
from ckptd.judge.tracker import Tracker
from ckptd.judge.verdicts import Verdicts
from ckptd.judge.webhook import Webhook
from ckptd.metrics import Metrics
from ckptd.node_local.assembly import Assembler
from ckptd.node_local.service import SharesService
from ckptd.server.reads import MirrorReads
from ckptd.server.service import Service
from ckptd.store.disk import Disk
from ckptd.store.history_book import HistoryBook
from ckptd.store.ledger import Ledger
from ckptd.store.space import Space
from ckptd.watch.timing import Patience
from ckptd.workers.examiner import Examiner
from ckptd.workers.throttle import ReadRate


class Parts:
    """Building them starts nothing, and none is replaced afterwards."""

    def __init__(self, settings: Settings, disk: Disk, tasks: asyncio.TaskGroup) -> None:
        self.settings = settings = _with_roots(settings)
        judging = settings.judging
        sources = Sources(settings.roots, judging.candidates)
        self.ledger = ledger = Ledger(disk, settings.policy, sources.has)
        self.space = space = Space(ledger, settings.min_free_bytes)
        self.cluster = cluster = (
            Cluster(settings.cluster, ledger, space) if settings.cluster else None
        )
        catalog = ledger.others.catalog
        self.roots = [root.name for root in settings.roots]
        self.history = history = HistoryBook(disk.path, catalog, is_read_only=disk.is_read_only)
        self.metrics = metrics = Metrics(
            space.usage,
            catalog,
            self.roots,
            lambda: self.tracker.backlog(time.monotonic()),
            history,
        )
        patience = Patience(judging.settle_seconds, judging.stall_seconds, judging.learns_stalls)
        self.tracker: Tracker = Tracker(ledger.catalog, patience, ledger.set_fate, metrics.skipped)
        self.webhook = Webhook(settings.webhook, disk, metrics) if settings.webhook else None
        self.verdicts = verdicts = Verdicts(
            settings=judging,
            roots=settings.roots,
            ledger=ledger,
            tracker=self.tracker,
            history=history,
            metrics=metrics,
            webhook=self.webhook,
        )
        rate = ReadRate(disk.path / "pace", settings.max_read_rate)
        self.examiner = examiner = Examiner(space, judging.read_seconds, rate)
        self.judge = judge = Judge(verdicts, examiner, tasks)
        self.selections = selections = Selections(judging, ledger, self.tracker, judge, examiner)
        paths = Paths(settings.roots, judging.candidates)
        member = cluster.member if cluster else None
        self.interests = interests = Interests(ledger, member)
        self.queries = queries = Queries(
            judging, ledger, self.tracker, judge, selections, paths, interests
        )
        self.upkeep = upkeep = Upkeep(ledger, examiner, judge, queries, metrics)
        self.reads = reads = MirrorReads(ledger, queries, upkeep.mend)
        self.service = Service(queries, reads, ledger, metrics, Outliner(ledger, examiner, reads))
        marking = Marking(ledger, judge, queries)
        self.headroom = Headroom(verdicts)
        self.absences = Absences(cluster, metrics, self.webhook) if cluster and member else None
        self.overview = Overview(ledger, queries, self.headroom, self.absences)
        self.forgetting = Forgetting(
            ledger, self.tracker, judge, queries, marking, metrics, history, self.absences
        )
        self.evaluations = evaluations = Evaluations(
            ledger=ledger,
            tracker=self.tracker,
            judge=judge,
            queries=queries,
            interests=interests,
            member=member,
            metrics=metrics,
            settle_seconds=judging.settle_seconds,
        )
        self.fleet = Fleet(
            EtcdFleetState(member) if member else LocalFleetState(disk.path), metrics
        )
        self.services = services = Services(
            queries,
            self.overview,
            history,
            marking,
            self.forgetting,
            upkeep,
            self.fleet,
            paths,
            verdicts.authors,
            Scoring(ledger, judge, queries, history, metrics, tasks),
            evaluations,
        )
        self.servicers: list[object] = [self.service, services]
        self.assembler = None
        if cluster and member:
            self.servicers.append(SharesService(cluster, examiner))
            if judging.node_local:
                self.assembler = Assembler(
                    judging, cluster, examiner, verdicts, judge, self.tracker
                )
        metrics.transfers.set_function(lambda: reads.transfers)
        metrics.add_gauge(
            "store_over_cap_bytes", "By how much mirrors pass the cap.", ledger.excess_bytes
        )
        metrics.add_gauge(
            "store_damaged_marks", "Marks that cannot be read.", lambda: len(ledger.damaged_marks)
        )


def _with_roots(settings: Settings) -> Settings:
    """Tell both users of the `[runs."GLOB"]` tables where the names lie, so that they agree."""
    roots, judging = [(root.name, root.path) for root in settings.roots], settings.judging
    judging = replace(judging, candidates=replace(judging.candidates, roots=roots))
    return replace(settings, judging=judging, policy=replace(settings.policy, roots=roots))
