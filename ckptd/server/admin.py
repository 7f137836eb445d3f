"""The `ckptd.v1.Admin` service."""

from collections.abc import AsyncIterator
from typing import Protocol
from urllib.parse import unquote

from ckptd.metrics import Metrics
from ckptd.server.calls import Context, answering, text
from ckptd.types.report import Report
from ckptd.types.text import printable, shorten
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc, wire


class Marking(Protocol):
    """The daemon's side of these calls."""

    async def tag(self, ref: str, tag: str, *, delete: bool, by: str) -> Report: ...
    async def reject(self, ref: str, *, undo: bool, by: str) -> Report: ...
    async def accept(self, ref: str, *, undo: bool, by: str) -> Report: ...
    def scrub(self, ref: str) -> AsyncIterator[tuple[Report, str]]: ...


class Forgetting(Protocol):
    """The daemon's side of `Forget`."""

    async def forget(self, ref: str, *, force: bool, dry_run: bool, by: str) -> list[Report]: ...


class Admin(ckptd_pb2_grpc.AdminServicer):
    """Translates each call for the daemon, and keeps no state."""

    def __init__(self, marking: Marking, forgetting: Forgetting, metrics: Metrics) -> None:
        self._marking, self._forgetting = marking, forgetting
        self._metrics = metrics

    async def Tag(self, request: pb.TagRequest, context: Context) -> pb.TagResponse:
        async with answering("Tag", context, self._metrics):
            report = await self._marking.tag(
                text(request.ref), request.tag, delete=request.delete, by=_who(request.by, context)
            )
        return pb.TagResponse(report=wire.encode_report(report))

    async def Reject(self, request: pb.RejectRequest, context: Context) -> pb.RejectResponse:
        async with answering("Reject", context, self._metrics):
            report = await self._marking.reject(
                text(request.ref), undo=request.undo, by=_who(request.by, context)
            )
        return pb.RejectResponse(report=wire.encode_report(report))

    async def Accept(self, request: pb.AcceptRequest, context: Context) -> pb.AcceptResponse:
        async with answering("Accept", context, self._metrics):
            ref, by = text(request.ref), _who(request.by, context)
            report = await self._marking.accept(ref, undo=request.undo, by=by)
        return pb.AcceptResponse(report=wire.encode_report(report))

    async def Forget(
        self, request: pb.ForgetRequest, context: Context
    ) -> AsyncIterator[pb.ForgetResponse]:
        async with answering("Forget", context, self._metrics):
            ref, by = text(request.ref), _who(request.by, context)
            for report in await self._forgetting.forget(
                ref, force=request.force, dry_run=request.dry_run, by=by
            ):
                yield pb.ForgetResponse(report=wire.encode_report(report))

    async def Scrub(
        self, request: pb.ScrubRequest, context: Context
    ) -> AsyncIterator[pb.ScrubResponse]:
        async with answering("Scrub", context, self._metrics):
            async for report, problem in self._marking.scrub(text(request.ref)):
                yield pb.ScrubResponse(
                    report=wire.encode_report(report), problem=printable(problem)
                )


def _who(said: str, context: Context) -> str:
    """A client can say anything, so its address, and any certificate's name, go with that."""
    address = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
    certified = [
        name.decode(errors="replace") for name in context.auth_context().get("x509_common_name", ())
    ]
    return printable(f"{shorten(said, 200)} ({', '.join([*certified, address])})".strip())
