"""The `ckptd.v1.Shares` service, which carries JSON to and from whatever answers each call."""

import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc

from ckptd.metrics import Metrics
from ckptd.server.calls import Context, answering, send
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import CHUNK_BYTES
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1.status import BadRequest

Answerers = Mapping[str, Callable[[Any], Awaitable[bytes]]]  # by method


def add_to(server: grpc.aio.Server, answerers: Answerers, metrics: Metrics) -> None:
    async def answer(method: str, request: pb.SharesRequest, context: Context) -> None:
        async with answering(method, context, metrics):
            if method not in answerers:
                raise CkptdError("This daemon has no shares: that needs --etcd and --node-local.")
            try:
                data = await answerers[method](json.loads(request.json))
            except CkptdError:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                raise BadRequest(f"The request is malformed: {error}.") from None
            for at in range(0, len(data), CHUNK_BYTES):
                await send(context, pb.SharesResponse(part=data[at : at + CHUNK_BYTES]))

    service = pb.DESCRIPTOR.services_by_name["Shares"]
    handlers: dict[str, Any] = {
        method.name: grpc.unary_stream_rpc_method_handler(
            partial(answer, method.name),
            pb.SharesRequest.FromString,
            pb.SharesResponse.SerializeToString,
        )
        for method in service.methods
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )
