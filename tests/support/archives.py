"""Stable-Baselines3 zips, .nemo tars and torchsnapshots, laid out as their writers do."""

import io
import json
import tarfile
import tempfile
import zipfile
from pathlib import Path

import torch
from directories import adam, write_json
from saves import save, weights

SLAB = "batched/0a1b2c3d-0000-4000-8000-123456789abc"


def _saved(value, format="torch-zip"):
    with tempfile.TemporaryDirectory() as scratch:
        return save(value, Path(scratch, "a.pt"), format, "cuda:0").read_bytes()


def sb3(path, state=None, format="torch-zip", compression=zipfile.ZIP_STORED, members=None):
    """With `members`, only so many are written, as when the save raises."""
    contents = {
        "data": json.dumps({"policy_class": {":type:": "type"}, "num_timesteps": 640}, indent=4),
        "pytorch_variables.pth": _saved({}, format),
        "policy.pth": _saved(state or weights(), format),
        "policy.optimizer.pth": _saved({"state": {}, "param_groups": []}, format),
        "_stable_baselines3_version": "2.7.0",
    }
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in list(contents.items())[:members]:
            archive.writestr(name, data)
    return path


def nemo(path, state=None, format="torch-zip", compression="", weights_name="model_weights.ckpt"):
    contents = {
        "model_config.yaml": b"target: a.Model\n",
        weights_name: _saved(state or weights(), format),
        "tokenizer.model": b"pieces" * 100,
    }
    with tarfile.open(path, f"w:{compression}") as archive:
        archive.add(path.parent, ".", recursive=False)
        for name, data in contents.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def weights_in(path):
    """As the trainer reads them, where there is no GPU. zipfile checks the member's CRC."""
    if path.suffix == ".nemo":
        with tarfile.open(path) as archive:
            assert archive.extractfile("./tokenizer.model").read() == b"pieces" * 100
            return torch.load(archive.extractfile("./model_weights.ckpt"))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return torch.load(io.BytesIO(archive.read("policy.pth")))


def snapshot(directory, state=None):
    """Two ranks: a replicated model in a slab, a sharded table, and each rank's own progress."""
    slab = bytearray()

    def raw(tensor, replicated=False):
        start = len(slab)
        slab.extend(tensor.contiguous().numpy().tobytes())
        return {
            "type": "Tensor",
            "location": SLAB,
            "serializer": "buffer_protocol",
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
            "replicated": replicated,
            "byte_range": [start, len(slab)],
        }

    state = state or weights()
    manifest = {"0/model": {"type": "OrderedDict", "keys": list(state)}}
    manifest |= {f"0/model/{name}": raw(tensor, True) for name, tensor in state.items()}
    for rank, rows in enumerate(torch.arange(10.0).view(5, 2).chunk(2)):
        shard = {"offsets": [3 * rank, 0], "sizes": list(rows.shape), "tensor": raw(rows)}
        manifest |= {
            f"{rank}/table": {"type": "ShardedTensor", "shards": [shard]},
            f"{rank}/progress": {"type": "dict", "keys": ["step", 0, "a/b"]},
            f"{rank}/progress/step": {"type": "int", "serialized_value": "7"},
            f"{rank}/progress/0": {"type": "list"},
            f"{rank}/progress/0/0": {"type": "str", "serialized_value": f"of {rank}"},
        }
    location = "0/progress/a%2Fb"
    manifest[location] = {"type": "object", "location": location, "serializer": "torch_save"}
    save(adam()["state"][0]["step"], directory / location, device="cuda:0")
    (directory / "batched").mkdir()
    (directory / SLAB).write_bytes(slab)
    write_json(directory / ".snapshot_metadata", {"world_size": 2, "manifest": manifest})
    return directory
