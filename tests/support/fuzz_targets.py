"""What the fuzzer does with its bytes: each target makes a checkpoint of them for one parser.

A zip's CRC would stop nearly every change at the door, so the targets for what is inside a zip
build a sound one around their bytes.
"""

import contextlib
import shutil
import zipfile
from collections import OrderedDict

import archives
import directories
import dtensors
import numpy as np
import torch
from old_writers import lua, save_t7, save_tar
from saves import rezip, save
from torch.distributed.tensor import Replicate, Shard

import ckptd
from ckptd.objects.options import Options
from ckptd.tools import convert, diff, inspection, salvage


def _state():
    flat = torch.arange(12.0)
    return {"w": flat[:6].view(2, 3).t(), "b": flat[6:], "n": torch.tensor([3]), "step": 7}


def _rich_state():
    return {
        **_state(),
        "module": torch.nn.Linear(2, 2),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        "meta": torch.empty(2, device="meta"),
        "odd": OrderedDict(a=np.arange(2.0), b={1, 2}, c=torch.device("cuda"), d=(b"x", 1j)),
    }


def _lua_model():
    return lua("nn.Sequential", modules=[lua("cudnn.Linear", **_state()), "text", True])


def _script(path):
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), path)
    return path


def _tensors():
    return {"a": torch.ones(2, 2), "b": torch.arange(3)}


def _dcp(top):
    return directories.distributed(top, state={"model": _state(), "list": [1, torch.ones(1)]})


def _dtensors(top):
    def files(share, rank):
        return {f"rank_{rank}.pt": {"w": share(torch.ones(3, 2)), "list": [_tensors()]}}

    return dtensors.save_ranks(top / "a", (1, 2), [Replicate(), Shard(0)], files)


# For each: what writes the seed, and the file or zip record in it that the bytes replace.
TARGETS = {
    "zip": (lambda top: save(_state(), top / "a.pt", device="cuda:0"), None),
    "deflated-zip": (
        lambda top: rezip(save(_state(), top / "a.pt"), compression=zipfile.ZIP_DEFLATED),
        None,
    ),
    "pickle": (lambda top: save(_rich_state(), top / "a.pt", device="cuda:0"), "data.pkl"),
    "pickle-4": (lambda top: save(_rich_state(), top / "a.pt", protocol=4), "data.pkl"),
    "torchscript": (lambda top: _script(top / "a.pt"), "data.pkl"),
    "legacy": (lambda top: save(_state(), top / "a.pt", "torch-legacy", "cuda:0"), None),
    "tar": (lambda top: save_tar(_state(), top / "a.pt"), None),
    "safetensors": (lambda top: save(_tensors(), top / "a.safetensors", "safetensors"), None),
    "torch7": (lambda top: save_t7(_lua_model(), top / "a.t7"), None),
    "torch7-ascii": (lambda top: save_t7(_lua_model(), top / "a.t7", ascii=True), None),
    "index": (lambda top: directories.sharded(top / "a"), "model.safetensors.index.json"),
    "trainer-state": (lambda top: directories.trainer(top / "checkpoint-1"), "trainer_state.json"),
    "dcp-metadata": (lambda top: _dcp(top / "a"), ".metadata"),
    "dcp-shard": (lambda top: _dcp(top / "a"), "__0_0.distcp"),
    "sb3": (lambda top: archives.sb3(top / "a.zip", _tensors()), None),
    "deflated-sb3": (
        lambda top: archives.sb3(top / "a.zip", _tensors(), compression=zipfile.ZIP_DEFLATED),
        None,
    ),
    "nemo": (lambda top: archives.nemo(top / "a.nemo", _tensors()), None),
    "gzipped-nemo": (lambda top: archives.nemo(top / "a.nemo", _tensors(), compression="gz"), None),
    "snapshot": (lambda top: archives.snapshot(top / "a", _tensors()), ".snapshot_metadata"),
    "dtensors": (_dtensors, "rank_1.pt/data.pkl"),
}


class Target:
    def __init__(self, name, top):
        write, part = TARGETS[name]
        self.path, self.out = write(top), top / "out"
        self.file, self.record = self.path / (part or ""), None
        if self.file.parent.is_file():
            self.file, self.record = self.file.parent, self.file.name
            with zipfile.ZipFile(self.file) as archive:
                self.seed = archive.read(f"{archive.namelist()[0].split('/')[0]}/{self.record}")
        else:
            self.seed = self.file.read_bytes()

    def run(self, data):
        """Nothing may raise but ckptd's own errors, and what is valid has a valid mirror."""
        if self.record:
            rezip(self.file, lambda name, old: data if name == self.record else old)
        else:
            self.file.write_bytes(data)
        shutil.rmtree(self.out, ignore_errors=True)
        path, report = str(self.path), ckptd.check(self.path)
        with contextlib.suppress(ckptd.CkptdError):
            list(inspection.lines(found := inspection.inspect(path, None)))
            if sum(entry.get("bytes", 0) for entry in found.entries) > 1 << 20:
                return report  # a stride of 0 makes a huge tensor of few bytes
        if report.status == "valid":
            convert.mirror(path, mirror := str(self.out / self.path.name))
            assert ckptd.check(mirror).status == "valid"
            tools = [
                lambda: ckptd.load(path),
                lambda: diff.diff(path, mirror, None),
                lambda: self._export("torch"),
                lambda: self._export("safetensors"),
            ]
        else:
            tools = [lambda: salvage.salvage(path, str(self.out / "rest.pt"))]
        for tool in tools:
            with contextlib.suppress(ckptd.CkptdError):
                tool()
        return report

    def _export(self, to):
        convert.export(str(self.path), str(self.out / to), Options(to=to, lossy=True))
