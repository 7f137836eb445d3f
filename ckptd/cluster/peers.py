"""Calling the other daemons."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

import grpc

from ckptd.client.connection import OPTIONS, Connection, Credentials
from ckptd.types.errors import CkptdError, NoMatch, Unavailable
from ckptd.v1.status import CODES, COPYING, FORWARDED

_ERRORS = {code: error for error, code in CODES.items()}
_TRY_ANOTHER = "UNAVAILABLE", "CANCELLED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "DATA_LOSS"


class Peers:
    """Keeps no connection open, so a node that has left costs nothing."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def connection(self, address: str) -> Connection:
        """For a thread that copies a version."""
        return Connection(address, self.copying())

    def copying(self) -> Credentials:
        return replace(self._credentials, extra=((COPYING, "1"),))

    async def forward(
        self, addresses: Sequence[str], method: str, request: Any, *, is_copying: bool = False
    ) -> AsyncIterator[bytes]:
        """The answers of the first that has any, as they came."""
        failure: CkptdError = Unavailable("No node holds that version now.")
        credentials = self.copying() if is_copying else self._credentials
        tls, metadata = credentials.tls, (*credentials.metadata, (FORWARDED, "1"))
        route = method if method.startswith("/") else f"/ckptd.v1.Checkpoints/{method}"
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
