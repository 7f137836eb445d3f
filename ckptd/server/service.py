"""The `ckptd.v1.Checkpoints` service. The proto says what each call means."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import grpc

from ckptd.metrics import Metrics
from ckptd.server import bases, reads, shares, subscriptions
from ckptd.server.calls import Backend, ClusterBackend, Context, answering, has_metadata, send, text
from ckptd.server.reads import MirrorReads, Range
from ckptd.store import leases, mirrors
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Record
from ckptd.types.errors import NoMatch, Timeout, Unavailable
from ckptd.types.event import Event
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.run import Run
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import delta, wire
from ckptd.v1.status import FORWARDED, BadRequest, Lost

_MOST_RANGES = 65_536
_MOST_HOLDERS = 8
_LONGEST_READER = 64
_LONGEST_WAIT_SECONDS = 3600
_NEWS_SECONDS = 2
_ANSWER_SECONDS = 0.2  # kept back from a deadline, so that the answer beats it


class Overview(Protocol):
    """The daemon's side of the calls that sum things up."""

    async def runs(self, ref: str) -> list[Run]: ...
    async def log(self, ref: str) -> list[Event]: ...


@dataclass(eq=False)
class Service:
    """Owns the count of open watches. Event loop only."""

    _backend: Backend
    _overview: Overview
    _reads: MirrorReads
    _ledger: Ledger
    _metrics: Metrics
    _outline: Callable[[str, str], Awaitable[bytes]]
    _shares: shares.Answerers

    def __post_init__(self) -> None:
        self.watches = 0
        self._ports = 0, 0

    def offer_bulk(self, grpc_port: int, http_port: int) -> None:
        self._ports = grpc_port, http_port

    def add_to(self, server: grpc.aio.Server) -> None:
        """In place of the stubs' own function, so that `Read` can send bytes that it has framed."""
        service, handlers = pb.DESCRIPTOR.services_by_name["Checkpoints"], {}
        for method in service.methods:
            kind: Any = grpc.unary_stream_rpc_method_handler
            handlers[method.name] = (
                kind if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )(
                getattr(self, method.name),
                getattr(pb, method.input_type.name).FromString,
                _serialize,
            )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )
        shares.add_to(server, {**self._shares, "Own": self._own_files}, self._metrics)

    async def _own_files(self, version: str) -> bytes:
        is_all_own = any(not r.is_foreign for r in self._ledger.catalog.by_version[version])
        own = None if is_all_own else self._shares.get("Own")
        return await own(version) if own else b"null"

    async def List(self, request: pb.ListRequest, context: Context) -> None:
        async with answering("List", context, self._metrics):
            for report in await self._backend.list(text(request.ref), to_resume=request.to_resume):
                await send(context, pb.ListResponse(report=wire.encode_report(report)))

    async def Verdicts(self, request: pb.ListRequest, context: Context) -> None:
        async with answering("Verdicts", context, self._metrics):
            ref, catalog = text(request.ref), self._backend.catalog
            name, records = await self._backend.verdicts(ref, to_resume=request.to_resume)
            marks = [m.encode() for m in catalog.marks.values() if m.holds and not m.is_tag]
            await send(context, pb.VerdictsResponse(name=os.fsencode(name), marks=marks))
            for record in records:
                data, mirrored = record.encode(), catalog.is_mirrored(record)
                await send(context, pb.VerdictsResponse(record=data, mirrored=mirrored))

    async def Wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        async with answering("Wait", context, self._metrics):
            left = context.time_remaining()
            seconds = None if left is None else min(left, _LONGEST_WAIT_SECONDS) - _ANSWER_SECONDS
            name, path = text(request.name), text(request.path)
            try:
                async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                    report = await self._backend.wait(name, path, seconds)
            except TimeoutError:
                raise Timeout("No call waits for more than an hour.") from None
        return pb.WaitResponse(report=wire.encode_report(report))

    async def Resolve(self, request: pb.ResolveRequest, context: Context) -> None:
        async with answering("Resolve", context, self._metrics):
            leases.reader.set(request.reader[:_LONGEST_READER])
            if request.version:
                record = next(iter(self._ledger.catalog.by_version[request.version]), None)
                if record is None:
                    raise NoMatch("This daemon does not know that version.")
            elif (record := await self._resolve(request, context)) is None:
                return
            mirror = await self._reads.consult(record.version, Mirror.with_table)
            first = self._first_page(record, str(mirror.directory / mirrors.FILES))
            first.bulk_port *= not self._reads.is_spread(record.version)
            await send(context, first)
            pages = mirror.pages()
            try:
                while page := await asyncio.to_thread(next, pages, None):
                    if (page.tensors and request.omit_tensors) or (
                        request.omit_chunks and not page.files
                    ):
                        break
                    await send(context, await asyncio.to_thread(wire.encode_page, page))
            except Rotten as rot:
                raise Lost(f"The mirror of {record.name} has rotted: {rot}.") from None

    async def _resolve(self, request: pb.ResolveRequest, context: Context) -> Record | None:
        """None if another node has answered."""
        ref = text(request.ref)
        while self._reads.elsewhere:
            record = await self._backend.resolve(ref)
            if (elsewhere := self._way_to(record.version, context)) is None:
                break
            request.ref = wire.escape(f"{record.name}@{record.version}")
            pages = elsewhere.forward("Resolve", request, record.version)
            with contextlib.suppress(Unavailable):  # the object store may have it
                await anext(pages)
                rest = [page async for page in pages]
                for page in (self._first_page(record, ""), *rest):
                    await send(context, page)
                return None
            if not (record.pieces and await self._is_withdrawn(record)):
                break
        return await self._reads.resolve(ref, spread=True)

    async def _is_withdrawn(self, record: Record) -> bool:
        """A node that has just found a spread version to lack a piece says so through etcd."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NEWS_SECONDS):
                while self._backend.catalog.is_mirrored(record):
                    await self._ledger.published.next.wait()
        return not self._backend.catalog.is_mirrored(record)

    def _first_page(self, record: Record, local_path: str) -> pb.ResolveResponse:
        elsewhere = self._reads.elsewhere
        return pb.ResolveResponse(
            report=wire.encode_report(self._backend.catalog.report(record)),
            local_path=wire.escape(local_path),
            grpc_port=self._ports[0],
            bulk_port=self._ports[1] if local_path else 0,
            holders=elsewhere.addresses(record.version)[:_MOST_HOLDERS] if elsewhere else (),
        )

    def _way_to(self, version: str, context: Context) -> ClusterBackend | None:
        """Set if the version is not here, and this call may be passed on."""
        is_forwarded = has_metadata(context, FORWARDED)
        return None if self._reads.has(version) or is_forwarded else self._reads.elsewhere

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        async with answering("Release", context, self._metrics):
            self._ledger.release(request.version, request.reader[:_LONGEST_READER])
        return pb.ReleaseResponse()

    async def Select(self, request: pb.SelectRequest, context: Context) -> None:
        async with answering("Select", context, self._metrics):
            if elsewhere := self._way_to(request.version, context):
                async for message in elsewhere.forward("Select", request, request.version):
                    await send(context, message)
                return
            await self._reads.open(request.version)
            outline = await self._outline(request.version, text(request.select))
            for at in range(0, len(outline), CHUNK_BYTES):
                await send(context, pb.SelectResponse(part=outline[at : at + CHUNK_BYTES]))

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        async with answering("Read", context, self._metrics):
            if len(request.ranges) > _MOST_RANGES:
                raise BadRequest(f"A read may have at most {_MOST_RANGES:,} ranges.")
            messages = self._from_the_store(request)
            if elsewhere := self._way_to(request.version, context):
                arriving = elsewhere.arriving(request.version, request.ranges)
                messages = arriving or elsewhere.forward("Read", request, request.version)
            with self._reads.transfer():
                async for message in messages:
                    await send(context, message)
                    self._metrics.served(wire.payload_bytes(message))

    async def _from_the_store(self, request: pb.ReadRequest) -> AsyncIterator[bytes]:
        def read(mirror: Mirror, wanted: Range) -> bytes:
            data = (mirror.read_unchecked if is_unchecked else mirror.read)(*wanted)
            base = earlier.read(offers[wanted]) if wanted in offers else None
            difference = base and delta.encode(data, base)
            return wire.frame(difference or data, is_delta=bool(difference))

        mirror, is_unchecked = await self._reads.open(request.version), request.unchecked
        reads.require_within(request.ranges, mirror.files)
        offers = {(r.file, r.offset, r.size_bytes): r.base for r in request.ranges if r.base}
        if offers:
            others = bases.candidates(self._ledger, request.version)
            earlier = await asyncio.to_thread(bases.Bases, others, set(offers.values()))
        ranges = chain.from_iterable(
            reads.split(r.file, r.offset, r.size_bytes) for r in request.ranges
        )
        async for message in self._reads.stream(mirror, ranges, read):
            yield message

    async def Nodes(self, request: pb.NodesRequest, context: Context) -> pb.NodesResponse:
        async with answering("Nodes", context, self._metrics):
            nodes = self._reads.elsewhere.nodes() if self._reads.elsewhere else []
        return pb.NodesResponse(nodes=[pb.Node(**wire.fields_of(node)) for node in nodes])

    async def Runs(self, request: pb.RunsRequest, context: Context) -> None:
        async with answering("Runs", context, self._metrics):
            for run in await self._overview.runs(text(request.ref)):
                await send(context, wire.encode_run(run))

    async def Log(self, request: pb.LogRequest, context: Context) -> None:
        async with answering("Log", context, self._metrics):
            for event in await self._overview.log(text(request.ref)):
                await send(context, pb.LogResponse(**wire.fields_of(event)))

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        async with answering("Watch", context, self._metrics):
            ref = text(request.ref)
            last = subscriptions.Cursor.decode(request.cursor) if request.cursor else None
            await context.send_initial_metadata(())  # the client learns that it has got through
            self.watches += 1
            try:
                async for record, at in subscriptions.changes(
                    self._backend, self._ledger.published, ref, last
                ):
                    report = wire.encode_report(self._backend.catalog.report(record))
                    await send(context, pb.WatchResponse(report=report, cursor=at.encode()))
            finally:
                self.watches -= 1


def _serialize(message: Any) -> Any:
    return message if isinstance(message, bytes) else message.SerializeToString()
