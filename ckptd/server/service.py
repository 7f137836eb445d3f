"""The `ckptd.v1.Checkpoints` service. The proto says what each call means."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import Any

import grpc

from ckptd.server import bases, shelf, watching
from ckptd.server.calls import Backend, BadRequest, Context, Lost, OutOfRange, answering, send, text
from ckptd.server.metrics import Metrics
from ckptd.server.shelf import Range, Shelf
from ckptd.store import mirrors
from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.errors import Timeout
from ckptd.types.manifest import CHUNK_BYTES, MirrorFile
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import delta, wire

_MOST_RANGES = 65_536
_LONGEST_WAIT_SECONDS = 3600
_ANSWER_SECONDS = 0.2  # kept back from a deadline, so that the answer beats it


class Service:
    def __init__(
        self,
        backend: Backend,
        shelf: Shelf,
        ledger: Ledger,
        metrics: Metrics,
        outline: Callable[[str, str], Awaitable[bytes]],
    ) -> None:
        self.watches = 0
        self._backend = backend
        self._shelf = shelf
        self._ledger = ledger
        self._outline = outline
        self._metrics = metrics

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

    async def List(self, request: pb.ListRequest, context: Context) -> None:
        async with answering("List", context, self._metrics):
            for report in await self._backend.list(text(request.ref)):
                await send(context, pb.ListResponse(report=wire.encode_report(report)))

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
            record = await self._shelf.resolve(text(request.ref))
            mirror = await self._shelf.consult(record.version, Mirror.with_table)
            first = pb.ResolveResponse(
                report=wire.encode_report(self._backend.catalog.report(record)),
                local_path=wire.escape(str(mirror.directory / mirrors.FILES)),
            )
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

    async def Select(self, request: pb.SelectRequest, context: Context) -> None:
        async with answering("Select", context, self._metrics):
            await self._shelf.open(request.version)
            outline = await self._outline(request.version, text(request.select))
            for at in range(0, len(outline), CHUNK_BYTES):
                await send(context, pb.SelectResponse(part=outline[at : at + CHUNK_BYTES]))

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        def read(mirror: Mirror, wanted: Range) -> bytes:
            data = (mirror.read_unchecked if request.unchecked else mirror.read)(*wanted)
            base = earlier.read(offers[wanted]) if wanted in offers else None
            difference = base and delta.encode(data, base)
            return wire.frame(difference or data, is_delta=bool(difference))

        async with answering("Read", context, self._metrics):
            if len(request.ranges) > _MOST_RANGES:
                raise BadRequest(f"A read may have at most {_MOST_RANGES:,} ranges.")
            with self._shelf.transfer():
                mirror = await self._shelf.open(request.version)
                for wanted in request.ranges:
                    _require_within(wanted, mirror.files)
                offers = {
                    (r.file, r.offset, r.size_bytes): r.base for r in request.ranges if r.base
                }
                if offers:
                    others = bases.candidates(self._ledger, request.version)
                    earlier = await asyncio.to_thread(bases.Bases, others, set(offers.values()))
                ranges = chain.from_iterable(
                    shelf.split(r.file, r.offset, r.size_bytes) for r in request.ranges
                )
                async for message in self._shelf.stream(mirror, ranges, read):
                    await send(context, message)
                    self._metrics.served(wire.payload_bytes(message))

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        async with answering("Watch", context, self._metrics):
            ref = text(request.ref)
            last = watching.Cursor.decode(request.cursor) if request.cursor else None
            await context.send_initial_metadata(())  # the client learns that it has got through
            self.watches += 1
            try:
                async for record, at in watching.changes(
                    self._backend, self._ledger.published, ref, last
                ):
                    report = wire.encode_report(self._backend.catalog.report(record))
                    await send(context, pb.WatchResponse(report=report, cursor=at.encode()))
            finally:
                self.watches -= 1


def _serialize(message: Any) -> Any:
    return message if isinstance(message, bytes) else message.SerializeToString()


def _require_within(wanted: pb.Range, files: list[MirrorFile]) -> None:
    if wanted.file >= len(files):
        raise OutOfRange(f"There is no file {wanted.file}: the version has {len(files)}.")
    if (end := wanted.offset + wanted.size_bytes) > (file := files[wanted.file]).size_bytes:
        raise OutOfRange(f"A range ends at byte {end:,}, but {file.path} has {file.size_bytes:,}.")
