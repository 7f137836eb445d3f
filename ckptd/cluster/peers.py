"""Calling the other daemons."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import grpc

from ckptd.client.connection import OPTIONS, Connection, Credentials
from ckptd.client.versions import Version, ask_for
from ckptd.types.errors import CkptdError, NoMatch, Unavailable
from ckptd.types.manifest import Manifest
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire
from ckptd.v1.status import CODES, COPYING, FORWARDED

_ERRORS = {code: error for error, code in CODES.items()}
_TRY_ANOTHER = "UNAVAILABLE", "CANCELLED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "DATA_LOSS"


class Peers:
    """Calls other daemons. It keeps no connection open, so a node that has left costs nothing."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self.copying = replace(credentials, extra=((COPYING, "1"),))  # they get no long lease

    @contextlib.contextmanager
    def open(self, version: str, near: Sequence[str], far: Sequence[str]) -> Iterator[Version]:
        """Get a version ready to be read from the `near` nodes, and else from the `far`. Blocks."""
        with contextlib.ExitStack() as stack:
            daemons = {
                address: stack.enter_context(contextlib.closing(Connection(address, self.copying)))
                for address in dict.fromkeys([*near, *far])
            }
            failure = CkptdError("No node holds that version now.")
            for daemon in daemons.values():
                try:
                    first, manifest = ask_for(daemon, pb.ResolveRequest(version=version))
                except CkptdError as error:
                    failure = error
                    continue
                holders = [daemons[address] for address in near] or [daemon]
                others = [other for other in daemons.values() if other not in holders]
                yield Version(wire.decode_report(first.report), manifest, "", holders, others)
                return
            raise failure

    def manifest(self, version: str, addresses: Sequence[str]) -> Manifest:
        """Fetch a version's manifest from the first node that has it. Blocks."""
        with self.open(version, [], addresses) as found:
            return found.manifest

    async def forward(
        self, addresses: Sequence[str], method: str, request: Any, *, is_copying: bool = False
    ) -> AsyncIterator[bytes]:
        """Make a call on each node in turn, and yield the answers of the first that has any."""
        failure: CkptdError = Unavailable("No node holds that version now.")
        credentials = self.copying if is_copying else self._credentials
        tls, metadata = credentials.tls, (*credentials.metadata, (FORWARDED, "1"))
        route = f"/ckptd.v1.{method}" if "/" in method else f"/ckptd.v1.Checkpoints/{method}"
        for address in addresses:
            has_answered = False
            channel = (
                grpc.aio.secure_channel(address, tls, OPTIONS)
                if tls
                else grpc.aio.insecure_channel(address, OPTIONS)
            )
            try:
                async with channel:
                    call: Any = channel.unary_stream(route)
                    async for message in call(request.SerializeToString(), metadata=metadata):
                        has_answered = True
                        yield message
                return
            except grpc.aio.AioRpcError as error:
                if error.code().name in _TRY_ANOTHER:
                    failure = Unavailable(f"The node at {address} cannot serve that version now.")
                else:
                    failure = _ERRORS.get(error.code(), CkptdError)(error.details() or "")
                    if not isinstance(failure, NoMatch):
                        break
            if has_answered:
                break
        raise failure
