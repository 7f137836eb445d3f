"""The rows of a history as protobuf messages, and back."""

from ckptd.types.history import HistoryRow, Layer
from ckptd.types.report import Status
from ckptd.v1 import ckptd_pb2, history_pb2
from ckptd.v1.wire import escape, unescape, values_of


def encode(row: HistoryRow) -> history_pb2.RowsResponse:
    values = vars(row) | {
        "name": escape(row.name),
        "series": escape(row.series),
        "status": f"STATUS_{row.status.name}",
        "layers": [vars(layer) | {"name": escape(layer.name)} for layer in row.layers],
    }
    return history_pb2.RowsResponse(**values)


def decode(message: history_pb2.RowsResponse) -> HistoryRow:
    values = values_of(message) | {
        "series": unescape(message.series),
        "status": Status[ckptd_pb2.Status.Name(message.status).removeprefix("STATUS_")],
        "layers": [Layer(**values_of(layer)) for layer in message.layers],
    }
    return HistoryRow(**values)
