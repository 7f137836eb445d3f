"""What every gRPC call shares: how it finds its function, its errors, and its count.

A *servicer* is any object with methods that are named as the proto's calls. One for a streaming
call yields its answers. It raises `CkptdError` to refuse, and `handlers` does the rest.
"""

import asyncio
import contextlib
import inspect
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from ckptd.metrics import Metrics
from ckptd.store.catalog import Catalog
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.types.report import Report
from ckptd.types.text import shorten
from ckptd.v1 import wire
from ckptd.v1.status import CODES, COPYING, BadRequest

Context = Any  # grpc.aio.ServicerContext, which is generic only in its stubs
Code = grpc.StatusCode

STALL_SECONDS = 60  # for which a client may take nothing that is sent to it
_LONGEST_REF = 8192

is_copying = ContextVar("is_copying", default=False)  # the call under way is another daemon's


class Backend(Protocol):
    """The daemon's side of the calls that change nothing."""

    @property
    def catalog(self) -> Catalog: ...

    async def list(self, ref: str, *, to_resume: bool = False) -> list[Report]: ...
    async def verdicts(self, ref: str, *, to_resume: bool) -> tuple[str, Sequence[Record]]: ...
    async def wait(self, name: str, path: str, seconds: float | None) -> Report: ...
    async def resolve(self, ref: str, reader: str = "") -> Record: ...
    async def unalias(self, ref: str) -> str: ...
    def keeping_best(self, ref: str) -> contextlib.AbstractContextManager[None]: ...


def handlers(service: ServiceDescriptor, servicers: Sequence[object], metrics: Metrics) -> Any:
    """Route each call of a service to the servicer that has a method of its name.

    It takes the place of the stubs' own function, so that an answer may be bytes that are framed
    already.
    """
    found: dict[str, Any] = {}
    for method in service.methods:
        unary: Any = grpc.unary_unary_rpc_method_handler
        kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else unary
        for function in filter(None, (getattr(each, method.name, None) for each in servicers)):
            parse = GetMessageClass(method.input_type).FromString
            found[method.name] = kind(partial(_answer, function, metrics), parse, _serialize)
    return grpc.method_handlers_generic_handler(service.full_name, found)


def _serialize(message: Any) -> Any:
    return message if isinstance(message, bytes) else message.SerializeToString()


async def _answer(function: Any, metrics: Metrics, request: Any, context: Context) -> Any:
    code, response = Code.CANCELLED, None
    is_copying.set(has_metadata(context, COPYING))
    try:
        if inspect.isasyncgenfunction(function):
            async with contextlib.aclosing(function(request, context)) as messages:
                async for message in messages:
                    await _send(context, message)
        else:
            response = await function(request, context)
        code = Code.OK
        return response
    except CkptdError as error:
        code = CODES.get(type(error), Code.FAILED_PRECONDITION)
        await context.abort(code, shorten(str(error), 800))  # it travels in a header
    except _Stalled:
        code = Code.DEADLINE_EXCEEDED  # no status can follow the message that it did not take
        raise asyncio.CancelledError from None
    except grpc.aio.InternalError:  # a write to a client that has gone
        raise asyncio.CancelledError from None
    except Exception:
        code = Code.INTERNAL
        raise
    finally:
        metrics.answered(function.__name__, code.name)


class _Stalled(Exception):
    """The client has taken nothing for `STALL_SECONDS`."""


async def _send(context: Context, message: Any) -> None:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise _Stalled from None


def has_metadata(context: Context, name: str) -> bool:
    return any(key == name for key, _ in context.invocation_metadata())


def in_parts(data: bytes) -> Iterator[bytes]:
    """Cut a long answer into parts that each fit in a message."""
    return (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))


def text(escaped: str) -> str:
    """Unescape a name or a ref from a request, and refuse one that no file can have."""
    if len(escaped) > _LONGEST_REF:
        raise BadRequest(f"A name or ref may have at most {_LONGEST_REF:,} characters.")
    plain = wire.unescape(escaped)
    try:
        os.fsencode(plain)
    except UnicodeEncodeError:
        raise BadRequest("No file can have that name.") from None
    return plain
