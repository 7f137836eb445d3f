"""DCP saves as a job of many ranks leaves them, written by one process."""

import io
import pickle
import sys
import zlib

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

ROWS, COLUMNS = 2, 64  # of one slice


def _zips(seed):
    """Yields what `torch.save` writes for random slices. Filling in one zip is quicker."""
    random, file = torch.Generator().manual_seed(seed), io.BytesIO()
    torch.save(first := torch.randn(ROWS, COLUMNS, generator=random), file)

    def crc(data):
        return zlib.crc32(data).to_bytes(4, "little")

    head, tail = file.getvalue().split(first.numpy().tobytes())
    tail = tail.split(crc(first.numpy()))
    while True:
        for values in torch.randn(1000, ROWS, COLUMNS, generator=random).numpy():
            yield head + values.tobytes() + crc(values).join(tail)


def write(directory, ranks, tensors, *, with_shards=True, seed=0):
    """Each rank has some rows of each tensor, as under FSDP."""
    directory.mkdir(parents=True)
    keys = [f"model.layers.{number}.weight" for number in range(tensors)]
    table = {
        key: dcp.TensorStorageMetadata(
            dcp.TensorProperties(torch.float32), torch.Size([ROWS * ranks, COLUMNS]), []
        )
        for key in keys
    }
    places, zips = {}, _zips(seed)
    for rank in range(ranks):
        name, shard = sys.intern(f"__{rank}_0.distcp"), io.BytesIO()
        for number, key in enumerate(keys):
            origin, start, size = torch.Size([ROWS * rank, 0]), 263_721 * number, 263_721
            if with_shards:
                start, size = shard.tell(), shard.write(next(zips))
            table[key].chunks.append(dcp.ChunkStorageMetadata(origin, torch.Size([ROWS, COLUMNS])))
            places[dcp.MetadataIndex(key, origin, rank)] = _StorageInfo(name, start, size)
        if with_shards:
            (directory / name).write_bytes(shard.getvalue())
    with open(directory / ".metadata", "wb") as file:
        pickle.dump(dcp.Metadata(table, storage_data=places), file)
    return directory
