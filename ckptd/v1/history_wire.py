"""The rows of a history as protobuf messages, and back."""

from dataclasses import fields
from typing import Any

from ckptd.types.history import HistoryRow, Layer
from ckptd.types.report import Status
from ckptd.v1 import ckptd_pb2, history_pb2
from ckptd.v1.wire import escape, unescape


def encode(row: HistoryRow) -> history_pb2.RowsResponse:
    values = vars(row) | {
        "name": escape(row.name),
        "series": escape(row.series),
        "status": f"STATUS_{row.status.name}",
        "layers": [vars(layer) | {"name": escape(layer.name)} for layer in row.layers],
    }
    return history_pb2.RowsResponse(**values)


def decode(message: history_pb2.RowsResponse) -> HistoryRow:
    values = _values(message, HistoryRow) | {
        "series": unescape(message.series),
        "status": Status[ckptd_pb2.Status.Name(message.status).removeprefix("STATUS_")],
        "codes": list(message.codes),
        "layers": [Layer(**_values(layer, Layer)) for layer in message.layers],
    }
    return HistoryRow(**values)


def _values(message: Any, kind: Any) -> dict[str, Any]:
    described = message.DESCRIPTOR.fields_by_name
    return {
        name: None
        if described[name].has_presence and not message.HasField(name)
        else getattr(message, name)
        for name in (item.name for item in fields(kind))
    } | {"name": unescape(message.name)}
