"""The `ckptd.v1.Checkpoints` service. The proto says what each call means."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import logging
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import grpc

from ckptd.layouts.order import Rank
from ckptd.server.metrics import Metrics
from ckptd.store import mirrors, refs
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.types.errors import AmbiguousRef, CkptdError, NoMatch, reason
from ckptd.types.manifest import CHUNK_BYTES, MirrorFile
from ckptd.types.report import Report
from ckptd.types.text import shorten
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc, wire

Context = Any  # grpc.aio.ServicerContext, which is generic only in its stubs
Code = grpc.StatusCode

_LONGEST_REF = 8192
_READ_AHEAD = 4  # messages
_ALIAS_POLL_SECONDS = 2
_ANSWER_SECONDS = 0.2  # kept back from a deadline, so that the answer beats it

log = logging.getLogger(__name__)


class Backend(Protocol):
    async def list(self, ref: str) -> list[Report]: ...
    async def wait(self, name: str, path: str, seconds: float | None) -> Report: ...
    async def resolve(self, ref: str) -> Record: ...
    async def unalias(self, ref: str) -> str: ...


class _BadRequest(CkptdError):
    pass


class _OutOfRange(CkptdError):
    pass


_CODES = {
    NoMatch: Code.NOT_FOUND,
    AmbiguousRef: Code.INVALID_ARGUMENT,
    _BadRequest: Code.INVALID_ARGUMENT,
    _OutOfRange: Code.OUT_OF_RANGE,
}


class Service(ckptd_pb2_grpc.CheckpointsServicer):
    def __init__(self, backend: Backend, ledger: Ledger, metrics: Metrics) -> None:
        self._backend = backend
        self._ledger = ledger
        self._metrics = metrics

    @contextlib.asynccontextmanager
    async def _call(self, method: str, context: Context) -> AsyncIterator[None]:
        code = Code.CANCELLED
        try:
            yield
            code = Code.OK
        except CkptdError as error:
            code = _CODES.get(type(error), Code.FAILED_PRECONDITION)
            await context.abort(code, shorten(str(error), 800))  # it travels in a header
        except Exception:
            code = Code.INTERNAL
            raise
        finally:
            self._metrics.answered(method, code.name)

    async def List(
        self, request: pb.ListRequest, context: Context
    ) -> AsyncIterator[pb.ListResponse]:
        async with self._call("List", context):
            for report in await self._backend.list(_text(request.ref)):
                yield pb.ListResponse(report=wire.encode_report(report))

    async def Wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        async with self._call("Wait", context):
            left = context.time_remaining()
            seconds = None if left is None else left - _ANSWER_SECONDS
            report = await self._backend.wait(_text(request.name), _text(request.path), seconds)
        return pb.WaitResponse(report=wire.encode_report(report))

    async def Resolve(
        self, request: pb.ResolveRequest, context: Context
    ) -> AsyncIterator[pb.ResolveResponse]:
        async with self._call("Resolve", context):
            record = await self._backend.resolve(_text(request.ref))
            directory = self._ledger.disk.mirror(record.version)
            if await asyncio.to_thread(mirrors.whole_size, directory) is None:
                log.error("The mirror of %s has been damaged or removed.", record.name)
                self._ledger.disown(record.version)
                record = await self._backend.resolve(_text(request.ref))
                directory = self._ledger.disk.mirror(record.version)
            yield pb.ResolveResponse(
                report=wire.encode_report(self._ledger.catalog.report(record)),
                local_path=wire.escape(str(directory / mirrors.FILES)),
            )
            pages = mirrors.read_manifest(directory)
            with self._reading(record.version):
                while page := await asyncio.to_thread(next, pages, None):
                    if page.tensors and request.omit_tensors:
                        break
                    yield await asyncio.to_thread(wire.encode_page, page)

    async def Read(
        self, request: pb.ReadRequest, context: Context
    ) -> AsyncIterator[pb.ReadResponse]:
        async with self._call("Read", context):
            version = request.version
            if version not in self._ledger.catalog.mirror_bytes:
                raise NoMatch(f"There is no mirror of version '{shorten(version, 50)}'.")
            self._ledger.lease(version)
            directory = self._ledger.disk.mirror(version)
            with self._reading(version):
                files = await asyncio.to_thread(mirrors.list_files, directory)
                for wanted in request.ranges:
                    _require_within(wanted, files)
                blocks = _read(directory / mirrors.FILES, files, request.ranges)
                while batch := await asyncio.to_thread(list, islice(blocks, _READ_AHEAD)):
                    self._ledger.lease(version)
                    for data in batch:
                        yield pb.ReadResponse(data=data)
                        self._metrics.served(len(data))

    @contextlib.contextmanager
    def _reading(self, version: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            log.error("Cannot read the mirror of version %s: %s.", version, reason(error))
            raise CkptdError(f"The daemon cannot read its mirror: {reason(error)}.") from None

    async def Watch(
        self, request: pb.WatchRequest, context: Context
    ) -> AsyncIterator[pb.WatchResponse]:
        async with self._call("Watch", context):
            ref, last = _text(request.ref), _decode_cursor(request.cursor)
            await context.send_initial_metadata(())  # the client learns that it has got through
            while True:
                published, target = self._ledger.published, await self._backend.unalias(ref)
                with contextlib.suppress(NoMatch):
                    record = refs.choices(self._ledger.catalog, target)[0]
                    if _is_newer(record, last):
                        last = record.rank, record.version
                        cursor = base64.urlsafe_b64encode(json.dumps(last).encode()).decode()
                        report = wire.encode_report(self._ledger.catalog.report(record))
                        yield pb.WatchResponse(report=report, cursor=cursor)
                with contextlib.suppress(TimeoutError):  # a link can move with no new verdict
                    is_literal = target == ref and last is not None
                    await asyncio.wait_for(
                        published.wait(), None if is_literal else _ALIAS_POLL_SECONDS
                    )


def _text(escaped: str) -> str:
    if len(escaped) > _LONGEST_REF:
        raise _BadRequest(f"A name or ref may have at most {_LONGEST_REF:,} characters.")
    text = wire.unescape(escaped)
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise _BadRequest("No file can have that name.") from None
    return text


def _require_within(wanted: pb.Range, files: list[MirrorFile]) -> None:
    if wanted.file >= len(files):
        raise _OutOfRange(f"There is no file {wanted.file}: the version has {len(files)}.")
    if (end := wanted.offset + wanted.size_bytes) > (file := files[wanted.file]).size_bytes:
        raise _OutOfRange(f"A range ends at byte {end:,}, but {file.path} has {file.size_bytes:,}.")


def _read(directory: Path, files: list[MirrorFile], ranges: Iterable[pb.Range]) -> Iterator[bytes]:
    for wanted in ranges:
        end = wanted.offset + wanted.size_bytes
        with open(directory / files[wanted.file].path, "rb", buffering=0) as file:
            for at in range(wanted.offset, end, CHUNK_BYTES):
                size = min(CHUNK_BYTES, end - at)
                if len(data := os.pread(file.fileno(), size, at)) < size:
                    raise ValueError("the file is shorter than its manifest says")
                yield data


def _decode_cursor(cursor: str) -> tuple[Rank, str] | None:
    if not cursor:
        return None
    try:
        (moment, progress, mtime, name), version = json.loads(base64.urlsafe_b64decode(cursor))
        return Rank(int(moment), tuple(map(int, progress)), int(mtime), str(name)), str(version)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise _BadRequest("The cursor is not one that a watch gave.") from None


def _is_newer(record: Record, last: tuple[Rank, str] | None) -> bool:
    if last is None:
        return True
    rank, version = last
    return record.rank > rank and (record.name, record.version) != (rank.name, version)
