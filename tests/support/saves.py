"""Writing checkpoints with the real writers, and damaging them in ways a reader can follow."""

import argparse
import collections
import struct
import zipfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

FORMATS = ["torch-zip", "torch-legacy", "safetensors"]
TORCH_FORMATS = FORMATS[:2]


def weights(seed=0, rows=64):
    generator = torch.Generator().manual_seed(seed)
    return {
        "fc.weight": torch.randn(rows, 128, generator=generator),
        "fc.bias": torch.randn(rows, generator=generator),
        "head.weight": torch.randn(8, rows, generator=generator),
    }


def diverged(seed=0):
    state = weights(seed)
    state["fc.weight"][3, 5] = float("nan")
    return state


def save(value, path, format="torch-zip", device="cpu", protocol=2):
    """torch's own writer tags each storage with `device`, exactly as it does on that device."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if format == "safetensors":
        path.write_bytes(safetensors.torch.save(value))
        return path
    zipped = format == "torch-zip"
    with mock.patch("torch.serialization.location_tag", return_value=device), path.open("wb") as f:
        torch.save(value, f, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return path


def cut(path, share=0.6):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    return path


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    return path


def flip(path, offset, mask=1):
    return overwrite(path, offset, bytes([path.read_bytes()[offset] ^ mask]))


def record_range(path, name):
    """Where a zip record's data starts, and its size."""
    with zipfile.ZipFile(path) as archive:
        info = next(i for i in archive.infolist() if i.filename.partition("/")[2] == name)
    lengths = struct.unpack_from("<HH", path.read_bytes(), info.header_offset + 26)
    return info.header_offset + 30 + sum(lengths), info.file_size


def rezip(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED, zip64=False):
    """Write a zip again with Python's writer. `edit` returns a record's new bytes, or None."""
    with zipfile.ZipFile(path) as archive:
        records = [(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records:
            if (data := edit(name.partition("/")[2], data)) is not None:
                with archive.open(name, "w", force_zip64=zip64) as record:
                    record.write(data)
    return path


class Reduces:
    """Pickles as a call to any function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def codes(report):
    return {finding.code for finding in report.findings}


def only(report, code):
    (finding,) = [finding for finding in report.findings if finding.code == code]
    return finding


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    base = torch.randn(6, 10)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [base, base.t(), base[2:4, ::3], base[1].expand(3, 10), base],
        "nested": ({"a": [torch.ones(2), None]}, {3: torch.arange(4)}, collections.deque([1])),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "sparse": [torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(torch.randn(5), 0.1, 3, torch.qint8),
        "args": argparse.Namespace(lr=0.1, device="cuda:0"),
        "step": 120,
        "empty": torch.empty(0, 3),
    }
