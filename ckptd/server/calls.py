"""What every gRPC call shares: its errors, its count, and the daemon behind it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import grpc

from ckptd.metrics import Metrics
from ckptd.store.catalog import Catalog
from ckptd.store.reading import Mirror
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError
from ckptd.types.node import Node
from ckptd.types.report import Report
from ckptd.types.text import shorten
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import CODES, COPYING, BadRequest

Context = Any  # grpc.aio.ServicerContext, which is generic only in its stubs
Code = grpc.StatusCode

STALL_SECONDS = 60  # for which a client may take nothing that is sent to it
_LONGEST_REF = 8192


is_copying = ContextVar("is_copying", default=False)


class Backend(Protocol):
    """The daemon's side of the calls that change nothing."""

    @property
    def catalog(self) -> Catalog: ...

    async def list(self, ref: str, *, to_resume: bool = False) -> list[Report]: ...
    async def verdicts(self, ref: str, *, to_resume: bool) -> tuple[str, Sequence[Record]]: ...
    async def wait(self, name: str, path: str, seconds: float | None) -> Report: ...
    async def resolve(self, ref: str) -> Record: ...
    async def unalias(self, ref: str) -> str: ...


class ClusterBackend(Protocol):
    """The other nodes, and the object store."""

    def nodes(self) -> list[Node]: ...

    def addresses(self, version: str) -> list[str]:
        """Of the other nodes that hold its mirror."""

    async def is_whole(self, version: str) -> bool:
        """Whether every piece of a spread mirror is on some node."""

    async def open_spread(self, version: str) -> Mirror:
        """It reads each file from the nodes that hold it."""

    def forward(self, method: str, request: Any, version: str) -> AsyncIterator[bytes]:
        """The answers of a node that has the version. Raises `Unavailable` if none answers."""

    def arriving(self, version: str, ranges: Sequence[pb.Range]) -> AsyncIterator[bytes] | None:
        """Chunks of a version that is still being fetched, each as soon as it is here."""

    async def bring(self, record: Record) -> None:
        """Put its mirror in this node's store, or stop claiming that there is one."""


@contextlib.asynccontextmanager
async def answering(method: str, context: Context, metrics: Metrics) -> AsyncIterator[None]:
    code = Code.CANCELLED
    is_copying.set(has_metadata(context, COPYING))
    try:
        yield
        code = Code.OK
    except _Stalled:
        code = Code.DEADLINE_EXCEEDED  # no status can follow the message that it did not take
        raise asyncio.CancelledError from None
    except CkptdError as error:
        code = CODES.get(type(error), Code.FAILED_PRECONDITION)
        await context.abort(code, shorten(str(error), 800))  # it travels in a header
    except grpc.aio.InternalError:  # a write to a client that has gone
        raise asyncio.CancelledError from None
    except Exception:
        code = Code.INTERNAL
        raise
    finally:
        metrics.answered(method, code.name)


def has_metadata(context: Context, name: str) -> bool:
    return any(key == name for key, _ in context.invocation_metadata())


class _Stalled(Exception):
    pass


async def send(context: Context, message: Any) -> None:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise _Stalled from None


def text(escaped: str) -> str:
    if len(escaped) > _LONGEST_REF:
        raise BadRequest(f"A name or ref may have at most {_LONGEST_REF:,} characters.")
    plain = wire.unescape(escaped)
    try:
        os.fsencode(plain)
    except UnicodeEncodeError:
        raise BadRequest("No file can have that name.") from None
    return plain
