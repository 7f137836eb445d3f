"""The shared values survive the trip through their messages."""

import pytest

from ckptd import Event, HistoryRow, KeptMirror, Node, Report, Run, Severity, Status
from ckptd.types.findings import finding
from ckptd.types.history import Layer
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import history_pb2, wire

ODD = "runs/\udcff\\x5c"  # not UTF-8, and with what looks like an escape
FAULT = finding("truncated", "It ends.", file=ODD, tensor=ODD, offset=0)
REPORT = Report(status=Status.INVALID, name=ODD, step=0, tags=["prod"], findings=[FAULT])
MIRROR = KeptMirror(name=ODD, version="ab", bytes=2, own_bytes=1, reasons=["newest"])
ROW = HistoryRow.of(REPORT, ODD, None, {})
ROW.layers.append(Layer(ODD, 0.5, None, 0, None))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pb.Report, REPORT),
        (pb.RunsResponse, Run(name=ODD, saves=1, newest=REPORT, bad=[REPORT], mirrors=[MIRROR])),
        (pb.Node, Node(id="a", address="127.0.0.1:1", release="1", roots=[ODD])),
        (pb.LogResponse, Event(at=1.5, action="tag", name=ODD, tag="prod")),
        (history_pb2.RowsResponse, ROW),
    ],
)
def test_a_value_comes_back_as_it_was(kind, value):
    sent = kind(**wire.fields_of(value)).SerializeToString()
    assert wire.decode(kind.FromString(sent)) == value


def test_a_status_or_severity_of_a_later_release_raises_no_alarm():
    report = wire.decode(pb.Report(status=99, findings=[pb.Finding(severity=99)]))
    assert (report.status, report.findings[0].severity) == (Status.UNSUPPORTED, Severity.NOTE)
