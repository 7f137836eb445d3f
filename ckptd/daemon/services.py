"""The gRPC calls that each hand a request to one part of the daemon. The protos say what they mean.

`server/service.py` has those that find and read mirrors.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from urllib.parse import unquote

from ckptd.daemon.evaluations import Evaluations
from ckptd.daemon.fleet import Fleet
from ckptd.daemon.forgetting import Forgetting
from ckptd.daemon.marking import Marking
from ckptd.daemon.overview import Overview
from ckptd.daemon.paths import Paths
from ckptd.daemon.queries import Queries
from ckptd.daemon.scoring import Scoring
from ckptd.daemon.upkeep import Upkeep
from ckptd.judge.authors import Authors
from ckptd.server.calls import Context, text
from ckptd.store.attempts import Author
from ckptd.store.catalog import Interest
from ckptd.store.history_book import HistoryBook
from ckptd.types.errors import NoMatch
from ckptd.types.scores import LONGEST_BACKLOG, LONGEST_FAILURE, USUAL_BACKLOG, require_evaluator
from ckptd.types.text import printable, shorten
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import fleet_pb2, fleet_wire, history_pb2, scores_pb2, wire
from ckptd.v1.status import BadRequest

_LAST_SECOND = 2**63 / 1e9  # that a time in nanoseconds can state


@dataclass(eq=False)
class Services:
    """Translates each call for the part that answers it, and keeps no state."""

    _queries: Queries
    _overview: Overview
    _history: HistoryBook
    _marking: Marking
    _forgetting: Forgetting
    _upkeep: Upkeep
    _fleet: Fleet
    _paths: Paths
    _authors: Authors
    _scoring: Scoring
    _evaluations: Evaluations

    async def Runs(self, request: pb.RunsRequest, _: Context) -> AsyncIterator[pb.RunsResponse]:
        for run in await self._overview.runs(text(request.ref)):
            yield wire.encode_run(run)

    async def Log(self, request: pb.LogRequest, _: Context) -> AsyncIterator[pb.LogResponse]:
        for event in await self._overview.log(text(request.ref)):
            yield pb.LogResponse(**wire.fields_of(event))

    async def Rows(
        self, request: history_pb2.RowsRequest, _: Context
    ) -> AsyncIterator[history_pb2.RowsResponse]:
        for row in await self._history.rows(await self._queries.unalias(text(request.ref))):
            yield history_pb2.RowsResponse(**wire.fields_of(row))

    async def Tag(self, request: pb.TagRequest, context: Context) -> pb.TagResponse:
        ref, by = text(request.ref), _who(request.by, context)
        report = await self._marking.tag(ref, request.tag, delete=request.delete, by=by)
        return pb.TagResponse(report=wire.encode_report(report))

    async def Reject(self, request: pb.RejectRequest, context: Context) -> pb.RejectResponse:
        ref, by = text(request.ref), _who(request.by, context)
        report = await self._marking.reject(ref, undo=request.undo, by=by)
        return pb.RejectResponse(report=wire.encode_report(report))

    async def Accept(self, request: pb.AcceptRequest, context: Context) -> pb.AcceptResponse:
        ref, by = text(request.ref), _who(request.by, context)
        report = await self._marking.accept(ref, undo=request.undo, by=by)
        return pb.AcceptResponse(report=wire.encode_report(report))

    async def Forget(
        self, request: pb.ForgetRequest, context: Context
    ) -> AsyncIterator[pb.ForgetResponse]:
        ref, by, forget = text(request.ref), _who(request.by, context), self._forgetting.forget
        for report in await forget(ref, force=request.force, dry_run=request.dry_run, by=by):
            yield pb.ForgetResponse(report=wire.encode_report(report))

    async def Scrub(self, request: pb.ScrubRequest, _: Context) -> AsyncIterator[pb.ScrubResponse]:
        async for report, problem in self._upkeep.scrub(text(request.ref)):
            yield pb.ScrubResponse(report=wire.encode_report(report), problem=printable(problem))

    async def Attempt(self, request: pb.AttemptRequest, _: Context) -> pb.AttemptResponse:
        path, ended = text(request.directory), request.ended if request.HasField("ended") else None
        are_times = all(0 <= at < _LAST_SECOND for at in (request.began, ended or 0))
        if not (are_times and path.startswith("/") and "\0" not in path):
            raise BadRequest("An attempt needs an absolute path, and times in seconds since 1970.")
        name = await self._paths.locate(path)
        if not (name and (root := self._paths.root_of(name))):
            raise NoMatch(f"{path} is not in a watched directory.")
        job = shorten(text(request.job), 200)
        author = Author(request.began, ended, root.path_of(name), job, request.attempt)
        await self._authors.hear(author)
        return pb.AttemptResponse()

    async def Score(
        self, request: scores_pb2.ScoreRequest, context: Context
    ) -> scores_pb2.ScoreResponse:
        if request.evaluator:
            require_evaluator(request.evaluator)
        elif request.shortfall or request.failure or not request.scores:
            raise BadRequest("Give at least one score. The rest is for evaluators.")
        report = await self._scoring.score(
            text(request.ref),
            text(request.path),
            request.scores,
            by=_who(request.by, context),
            evaluator=request.evaluator,
            shortfall=shorten(printable(request.shortfall), LONGEST_FAILURE),
            failure=request.failure[: 2 * LONGEST_FAILURE],
        )
        return scores_pb2.ScoreResponse(report=wire.encode_report(report))

    async def Take(
        self, request: scores_pb2.TakeRequest, _: Context
    ) -> AsyncIterator[scores_pb2.TakeResponse]:
        interest = (await self.interest_of(request))._replace(
            backlog=min(request.backlog or USUAL_BACKLOG, LONGEST_BACKLOG),
            has_expectations=request.has_expectations,
        )
        turn = self._evaluations.take(interest, once=request.once, holding=text(request.holding))
        async with aclosing(turn):
            async for each in turn:
                if isinstance(each, str):
                    yield scores_pb2.TakeResponse(note=printable(each))
                else:
                    report = self._queries.catalog.report(each)
                    yield scores_pb2.TakeResponse(report=wire.encode_report(report))

    async def Backlog(
        self, request: scores_pb2.BacklogRequest, _: Context
    ) -> AsyncIterator[scores_pb2.BacklogResponse]:
        if request.evaluator:
            records = self._evaluations.awaiting(await self.interest_of(request))
        else:
            ref = await self._queries.unalias(text(request.ref))
            records = self._evaluations.awaiting_expectations(ref)
        for report in map(self._queries.catalog.report, records):
            yield scores_pb2.BacklogResponse(report=wire.encode_report(report))

    async def interest_of(
        self, request: scores_pb2.TakeRequest | scores_pb2.BacklogRequest
    ) -> Interest:
        require_evaluator(request.evaluator)
        if not request.ref:
            raise BadRequest("The ref is empty. Give a name, a directory above names, or a glob.")
        await self._queries.informed.wait()
        ref = await self._queries.unalias(text(request.ref))
        interest = Interest(ref, request.evaluator, request.every)
        if request.retry_failed:
            await self._scoring.forget_failures(interest)
        return interest

    async def Heartbeat(
        self, request: fleet_pb2.HeartbeatRequest, _: Context
    ) -> fleet_pb2.HeartbeatResponse:
        answer = await self._fleet.hear(fleet_wire.decode_heartbeat(request))
        return fleet_pb2.HeartbeatResponse(**answer._asdict())

    async def ListFollowers(self, *_: object) -> AsyncIterator[fleet_pb2.ListFollowersResponse]:
        for status in await self._fleet.fresh_followers():
            yield fleet_pb2.ListFollowersResponse(follower=fleet_wire.encode_status(status))


def _who(said: str, context: Context) -> str:
    """Say who gave an order: the client's own word, its address, and any certificate's name."""
    address = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
    certified = [
        name.decode(errors="replace") for name in context.auth_context().get("x509_common_name", ())
    ]
    return printable(f"{shorten(said, 200)} ({', '.join([*certified, address])})".strip())
