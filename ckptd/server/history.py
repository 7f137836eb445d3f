"""The `ckptd.v1.History` service."""

from dataclasses import dataclass

from ckptd.metrics import Metrics
from ckptd.server.calls import Backend, Context, answering, send, text
from ckptd.store.history_book import HistoryBook
from ckptd.v1 import history_pb2, history_pb2_grpc, wire


@dataclass(eq=False)
class HistoryService(history_pb2_grpc.HistoryServicer):
    """Translates the call for the book, and keeps no state."""

    _book: HistoryBook
    _backend: Backend
    _metrics: Metrics

    async def Rows(self, request: history_pb2.RowsRequest, context: Context) -> None:
        async with answering("Rows", context, self._metrics):
            for row in await self._book.rows(await self._backend.unalias(text(request.ref))):
                await send(context, history_pb2.RowsResponse(**wire.fields_of(row)))
