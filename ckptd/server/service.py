"""The gRPC calls that find and read mirrors. The proto says what each means."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ckptd.metrics import Metrics
from ckptd.server import reads, subscriptions
from ckptd.server.calls import Backend, Context, has_metadata, in_parts, text
from ckptd.server.deltas import Deltas
from ckptd.server.reads import MirrorReads, Range
from ckptd.store import mirrors
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror
from ckptd.store.record import Record
from ckptd.types.errors import NoMatch, Timeout, Unavailable
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import FORWARDED, BadRequest

_MOST_RANGES = 65_536
_MOST_HOLDERS = 8
_LONGEST_READER = 64
_LONGEST_WAIT_SECONDS = 3600
_NEWS_SECONDS = 2
_ANSWER_SECONDS = 0.2  # kept back from a deadline, so that the answer beats it


@dataclass(eq=False)
class Service:
    """Owns the count of open watches. Event loop only."""

    _backend: Backend
    _reads: MirrorReads
    _ledger: Ledger
    _metrics: Metrics
    _outline: Callable[[str, str], Awaitable[bytes]]

    def __post_init__(self) -> None:
        self.watches = 0
        self._ports = 0, 0
        self._deltas = Deltas(self._reads, self._ledger)

    def offer_bulk(self, grpc_port: int, http_port: int) -> None:
        self._ports = grpc_port, http_port

    async def List(self, request: pb.ListRequest, _: Context) -> AsyncIterator[pb.ListResponse]:
        for report in await self._backend.list(text(request.ref), to_resume=request.to_resume):
            yield pb.ListResponse(report=wire.encode_report(report))

    async def Verdicts(
        self, request: pb.ListRequest, _: Context
    ) -> AsyncIterator[pb.VerdictsResponse]:
        ref, catalog = text(request.ref), self._backend.catalog
        name, records = await self._backend.verdicts(ref, to_resume=request.to_resume)
        marks = [m.encode() for m in catalog.marks.values() if m.holds and not m.result]
        yield pb.VerdictsResponse(name=os.fsencode(name), marks=marks)
        for record in records:
            marks = [mark.encode() for mark in catalog.scorings_on(record.rank, record.save)]
            is_mirrored = catalog.is_mirrored(record)
            yield pb.VerdictsResponse(record=record.encode(), mirrored=is_mirrored, marks=marks)

    async def Wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        left = context.time_remaining()
        seconds = None if left is None else min(left, _LONGEST_WAIT_SECONDS) - _ANSWER_SECONDS
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                report = await self._backend.wait(text(request.name), text(request.path), seconds)
        except TimeoutError:
            raise Timeout("No call waits for more than an hour.") from None
        return pb.WaitResponse(report=wire.encode_report(report))

    async def Resolve(self, request: pb.ResolveRequest, context: Context) -> AsyncIterator[Any]:
        if request.version:
            record = next(iter(self._ledger.catalog.by_version[request.version]), None)
            if record is None:
                raise NoMatch("This daemon does not know that version.")
        else:
            ref, reader = text(request.ref), request.reader[:_LONGEST_READER]
            if answers := await self._from_a_holder(ref, reader, request, context):
                for answer in answers:
                    yield answer
                return
            record = await self._reads.resolve(ref, reader=reader, spread=True)
        mirror = await self._reads.consult(record.version, Mirror.with_table)
        yield self._first_page(record, str(mirror.directory / mirrors.FILES))
        pages = mirror.pages()
        with reads.as_plain_error(record.version):
            while page := await asyncio.to_thread(next, pages, None):
                if (page.tensors and request.omit_tensors) or (
                    request.omit_chunks and not page.files
                ):
                    break
                yield await asyncio.to_thread(wire.encode_page, page)

    async def _from_a_holder(
        self, ref: str, reader: str, request: pb.ResolveRequest, context: Context
    ) -> list[Any]:
        """Resolve a ref through a node that holds its version. Empty if this one is to answer."""
        while not self._ledger.others.is_alone:
            record = await self._backend.resolve(ref, reader)
            request.ref = wire.escape(f"{record.name}@{record.version}")
            if (pages := self._passed_on("Resolve", request, record.version, context)) is None:
                break
            with contextlib.suppress(Unavailable):  # the object store may have it
                rest = [page async for page in pages][1:]
                return [self._first_page(record, ""), *rest]
            if not (record.pieces and await self._is_withdrawn(record)):
                break
        return []

    async def _is_withdrawn(self, record: Record) -> bool:
        """Wait briefly for word from a node that has just found a version to lack a piece."""
        catalog, published = self._backend.catalog, self._ledger.published
        return await published.until(lambda: not catalog.is_mirrored(record), _NEWS_SECONDS)

    def _first_page(self, record: Record, local_path: str) -> pb.ResolveResponse:
        has_files = bool(local_path) and self._ledger.catalog.has_files(record.version)
        return pb.ResolveResponse(
            report=wire.encode_report(self._backend.catalog.report(record)),
            local_path=wire.escape(local_path),
            grpc_port=self._ports[0],
            bulk_port=self._ports[1] if has_files else 0,
            has_files=has_files,
            holders=self._ledger.others.addresses(record.version)[:_MOST_HOLDERS],
        )

    def _passed_on(
        self, method: str, request: Any, version: str, context: Context
    ) -> AsyncIterator[bytes] | None:
        """Return another node's answers, if the version is not here and the call may go on."""
        if self._reads.has(version) or has_metadata(context, FORWARDED):
            return None
        return self._ledger.others.forward(method, request, version)

    async def Release(self, request: pb.ReleaseRequest, _: Context) -> pb.ReleaseResponse:
        self._ledger.release(request.version, request.reader[:_LONGEST_READER])
        return pb.ReleaseResponse()

    async def Select(self, request: pb.SelectRequest, context: Context) -> AsyncIterator[Any]:
        if messages := self._passed_on("Select", request, request.version, context):
            async for message in messages:
                yield message
            return
        await self._reads.open(request.version)
        for part in in_parts(await self._outline(request.version, text(request.select))):
            yield pb.SelectResponse(part=part)

    async def Read(self, request: pb.ReadRequest, context: Context) -> AsyncIterator[bytes]:
        if len(request.ranges) > _MOST_RANGES:
            raise BadRequest(f"A read may have at most {_MOST_RANGES:,} ranges.")
        messages = self._passed_on("Read", request, request.version, context)
        with self._reads.transfer():
            async for message in messages or self._from_the_store(request):
                yield message
                self._metrics.served(wire.payload_bytes(message))

    async def _from_the_store(self, request: pb.ReadRequest) -> AsyncIterator[bytes]:
        def read(mirror: Mirror, wanted: Range) -> bytes:
            return wire.frame((mirror.read_unchecked if is_unchecked else mirror.read)(*wanted))

        mirror, is_unchecked = await self._reads.open(request.version), request.unchecked
        reads.require_within(request.ranges, mirror.files)
        offers = {(r.file, r.offset, r.size_bytes): r.base for r in request.ranges if r.base}
        ranges = chain.from_iterable(
            reads.split(r.file, r.offset, r.size_bytes) for r in request.ranges
        )
        if offers:
            messages = self._deltas.stream(mirror, ranges, offers, read, packed=request.packed)
        else:
            messages = self._reads.stream(mirror, ranges, read)
        async for message in messages:
            yield message

    async def Own(self, request: pb.OwnRequest, _: Context) -> pb.OwnResponse:
        paths = await self._ledger.others.own_files(request.version)
        return pb.OwnResponse(has_all=paths is None, paths=map(wire.escape, paths or ()))

    async def Nodes(self, request: pb.NodesRequest, _: Context) -> pb.NodesResponse:
        return pb.NodesResponse(nodes=map(wire.fields_of, self._ledger.others.nodes()))

    async def Watch(
        self, request: pb.WatchRequest, context: Context
    ) -> AsyncIterator[pb.WatchResponse]:
        ref, backend = text(request.ref), self._backend
        last = subscriptions.Cursor.decode(request.cursor) if request.cursor else None
        await context.send_initial_metadata(())  # the client learns that it has got through
        self.watches += 1
        try:
            changes = subscriptions.changes(backend, self._ledger.published, ref, last)
            async with contextlib.aclosing(changes):
                async for record, at in changes:
                    report = wire.encode_report(backend.catalog.report(record))
                    yield pb.WatchResponse(report=report, cursor=at.encode())
        finally:
            self.watches -= 1
