"""The daemon's side of `score`, and of what evaluators report."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from ckptd.daemon.queries import Queries
from ckptd.judge.judge import Judge
from ckptd.metrics import Metrics
from ckptd.series.order import Rank
from ckptd.store import backlog, refs, retention
from ckptd.store.catalog import Interest
from ckptd.store.history_book import HistoryBook
from ckptd.store.ledger import Ledger
from ckptd.store.marks import SCORING, Mark, Result, scores_of
from ckptd.store.record import Fate, Record
from ckptd.types.errors import CkptdError, NoMatch
from ckptd.types.report import SERVABLE, Report
from ckptd.types.scores import MOST_SCORES, require_scores
from ckptd.types.text import listing

_MOST_SCORINGS = 2 * MOST_SCORES  # of one save

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Scoring:
    """Turns scores into marks, which the ledger stores. Event loop only."""

    _ledger: Ledger
    _judge: Judge
    _queries: Queries
    _history: HistoryBook
    _metrics: Metrics
    _tasks: asyncio.TaskGroup

    def __post_init__(self) -> None:
        self._failed = self._metrics.add_counter(
            "evaluations_failed", "Saves on which an evaluator's command failed each time."
        )
        self._mirroring: dict[Record | None, asyncio.Task[None]] = {}
        self._ledger.on_scoring = self._mirror_if_best

    async def score(
        self, ref: str, path: str, scores: Mapping[str, float], *, by: str, **said: str
    ) -> Report:
        """`said` are an evaluator's fields of a `Result`."""
        require_scores(scores)
        catalog = self._queries.catalog
        report, rank, series = await self._save_at(await self._queries.settled(ref, path))
        result = Result(series, rank.moment_ns, scores=tuple(sorted(scores.items())), **said)
        at_ns = catalog.next_mark_ns()
        mark = Mark(at_ns, rank.name, report.version or "", SCORING, by=by, result=result)
        marks = [m for m in catalog.scorings_on(rank, mark.save) if m.key != mark.key] + [mark]
        if len(scores_of(marks)) > MOST_SCORES or len(marks) > _MOST_SCORINGS:
            raise CkptdError(
                f"{rank.name} has as many scores as a save can have, which is {MOST_SCORES}."
            )
        await self._ledger.set_mark(mark)
        await self._ledger.others.flush()
        self._tell(rank.name, result)
        if mirroring := self._mirroring.get(self._ledger.catalog.find(rank.name, mark.save)):
            await asyncio.shield(mirroring)
        record = catalog.find(rank.name, mark.save)
        return catalog.report(record) if record else report

    async def _save_at(self, ref: str) -> tuple[Report, Rank, str]:
        """A name means that save, though it be suspect or long gone. Else it is what is served."""
        catalog = self._queries.catalog
        records, pin = refs.matching(catalog, ref)
        if not records and not refs.is_by_score(pin) and (gone := await self._history.last(ref)):
            report, rank, series = gone.row.as_report(), gone.rank, gone.row.series
        else:
            is_exact = records and ref in (records[0].name, f"{records[0].name}@{records[0].save}")
            record = records[0] if is_exact else refs.choices(catalog, ref)[0]
            record = catalog.step_of(record) or record
            report, rank, series = record.report, record.rank, record.series
        if report.status not in SERVABLE:
            raise NoMatch(f"{rank.name} is {report.status}, so it can have no score.")
        return report, rank, series

    def _tell(self, name: str, result: Result) -> None:
        fields = {"name": name, "evaluator": result.evaluator or None}
        if result.failure:
            self._failed.inc()
            text, fields["event"] = "The evaluator %s failed on %s. %s", "evaluation_failed"
            log.warning(text, result.evaluator, name, result.failure, extra={"fields": fields})
        else:
            scores = listing([f"{key}={value:g}" for key, value in result.scores], 10) or "nothing"
            scored = fields | {"event": "scored", "scores": dict(result.scores)}
            log.info("%s has scored %s.", name, scores, extra={"fields": scored})

    def _mirror_if_best(self, mark: Mark) -> None:
        """Its mirror may have gone before its score came, and its source may go next."""
        catalog, own = self._queries.catalog, self._ledger.catalog.find(mark.name, mark.save)
        if own and own.source is Fate.PRESENT and not catalog.is_mirrored(own):
            rule = self._ledger.policy.rule_of(catalog, own.series)
            good = [r for r in catalog.saves(own.series) if r.is_good and catalog.can_be_had(r)]
            best = retention.best_of(good, rule, self._ledger.others.is_known_whole)
            is_best = any(each.version == own.version for each in best)
            if is_best and own not in self._mirroring:
                self._mirroring[own] = self._tasks.create_task(self._mirror(own))

    async def _mirror(self, record: Record) -> None:
        with contextlib.suppress(CkptdError):
            await self._judge.rejudge(record)
        del self._mirroring[record]

    async def forget_failures(self, interest: Interest) -> None:
        """Have the saves on which an evaluator has failed await it again."""
        catalog = self._queries.catalog
        for record in backlog.covered(catalog, interest):
            for mark in catalog.scorings_on(record.rank, record.save):
                result = mark.result
                if result and result.failure and result.evaluator == interest.evaluator:
                    taken_back = mark._replace(at_ns=catalog.next_mark_ns(), holds=False)
                    await self._ledger.set_mark(taken_back)
