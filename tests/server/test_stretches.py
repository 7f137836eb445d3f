"""How the ranges of a bulk read are handed to its threads."""

from ckptd.server import bulk
from ckptd.v1 import ckptd_pb2 as pb


def test_short_ranges_share_a_stretch_and_long_ones_are_cut(monkeypatch):
    monkeypatch.setattr(bulk, "_STRETCH_BYTES", 10)
    asked = [(0, 0, 2), (0, 2, 1), (0, 5, 0), (1, 0, 4), (1, 8, 25)]
    ranges = [pb.Range(file=file, offset=at, size_bytes=size) for file, at, size in asked]
    assert list(bulk._stretches(ranges)) == [
        [(0, 0, 3), (1, 0, 4), (1, 8, 3)],
        [(1, 11, 10)],
        [(1, 21, 10)],
        [(1, 31, 2)],
    ]
