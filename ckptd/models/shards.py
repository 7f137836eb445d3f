"""A model's weights as safetensors files with their index."""

import json
import math
from pathlib import Path
from typing import Any

from ckptd.formats.arrays import Arrays
from ckptd.formats.safetensors import LARGEST_HEADER_BYTES
from ckptd.objects import to_safetensors
from ckptd.objects.flatten import Weight
from ckptd.types.errors import CkptdError
from ckptd.types.text import listing

INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"
SHARD_BYTES = 5 * 10**9  # well under the 50 GB that the Hub's client downloads

Shards = dict[str, dict[str, Weight]]  # by file name, then by key


def split(weights: dict[str, Weight]) -> Shards:
    groups: list[dict[str, Weight]] = []
    room_bytes = -1
    for key, weight in weights.items():
        if weight.size_bytes > room_bytes:
            groups.append({})
            room_bytes = SHARD_BYTES
        groups[-1][key] = weight
        room_bytes -= weight.size_bytes
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }


def index_of(shards: Shards) -> dict[str, Any]:
    weights = [weight for shard in shards.values() for weight in shard.values()]
    metadata = {
        "total_parameters": sum(math.prod(weight.shape) for weight in weights),
        "total_size": sum(weight.size_bytes for weight in weights),
    }
    names = {key: name for name, shard in shards.items() for key in shard}
    return {"metadata": metadata, "weight_map": dict(sorted(names.items()))}


def write(path: Path, weights: dict[str, Weight], arrays: Arrays) -> None:
    if unfit := [key for key, weight in weights.items() if to_safetensors.unfit(key, weight)]:
        raise CkptdError(f"safetensors cannot hold {listing(unfit)}.")
    with open(path, "wb") as file:
        to_safetensors.write_weights(file, weights, arrays, {})


def offsets_in(path: Path) -> dict[str, int]:
    """Where each tensor of a safetensors file starts. Raises ValueError if it is not one."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, LARGEST_HEADER_BYTES)))
            header.pop("__metadata__", None)
            return {key: 8 + length + entry["data_offsets"][0] for key, entry in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"{path.name} is not a safetensors file") from None


def keys_in(top: Path) -> list[str]:
    """Return the names of a directory's weights. The index will do, without the shards."""
    if (top / "model.safetensors").is_file():
        return list(offsets_in(top / "model.safetensors"))
    for index in (top / INDEX, top / "pytorch_model.bin.index.json"):
        if index.is_file():
            try:
                return list(json.loads(index.read_bytes())["weight_map"])
            except (ValueError, LookupError, TypeError):
                raise ValueError(f"{index.name} is not an index of weights") from None
    return []
