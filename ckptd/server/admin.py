"""The `ckptd.v1.Admin` service."""

from collections.abc import AsyncIterator
from typing import Protocol

from ckptd.metrics import Metrics
from ckptd.server.calls import Context, answering, text
from ckptd.types.report import Report
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc, wire


class Marking(Protocol):
    """The daemon's side of these calls."""

    async def tag(self, ref: str, tag: str, *, delete: bool) -> Report: ...
    async def reject(self, ref: str, *, undo: bool) -> Report: ...
    def scrub(self, ref: str) -> AsyncIterator[tuple[Report, str]]: ...


class Admin(ckptd_pb2_grpc.AdminServicer):
    """Translates each call for the daemon, and keeps no state."""

    def __init__(self, marking: Marking, metrics: Metrics) -> None:
        self._marking = marking
        self._metrics = metrics

    async def Tag(self, request: pb.TagRequest, context: Context) -> pb.TagResponse:
        async with answering("Tag", context, self._metrics):
            report = await self._marking.tag(text(request.ref), request.tag, delete=request.delete)
        return pb.TagResponse(report=wire.encode_report(report))

    async def Reject(self, request: pb.RejectRequest, context: Context) -> pb.RejectResponse:
        async with answering("Reject", context, self._metrics):
            report = await self._marking.reject(text(request.ref), undo=request.undo)
        return pb.RejectResponse(report=wire.encode_report(report))

    async def Scrub(
        self, request: pb.ScrubRequest, context: Context
    ) -> AsyncIterator[pb.ScrubResponse]:
        async with answering("Scrub", context, self._metrics):
            async for report, problem in self._marking.scrub(text(request.ref)):
                yield pb.ScrubResponse(report=wire.encode_report(report), problem=problem)
