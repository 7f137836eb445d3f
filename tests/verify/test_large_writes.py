"""A large mirror is written past the page cache, and is the same file for it."""

import errno
import fcntl
import os
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from saves import save

from ckptd.system import large_writes
from ckptd.system.large_writes import DirectWriter
from ckptd.verify import mirror
from ckptd.verify.offline import Checker

BLOCK = 16 << 10


@pytest.fixture
def fd(tmp_path, monkeypatch):
    monkeypatch.setattr(large_writes, "_BLOCK_BYTES", BLOCK)
    try:
        os.close(os.open(tmp_path / "out", os.O_RDWR | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    with open(tmp_path / "out", "r+b", buffering=0) as file:
        yield file.fileno()


@pytest.mark.parametrize("size", [100, BLOCK, 9 * BLOCK, 9 * BLOCK + 1])
def test_parts_from_several_threads_make_the_file(fd, size):
    chance = random.Random(size)
    for cuts in (2, 5, 60):
        data = chance.randbytes(size)
        edges = [0, *sorted(chance.sample(range(1, size), cuts)), size]
        parts = [(low, data[low:high]) for low, high in pairwise(edges)]
        writer = DirectWriter(fd, parts[::2], size)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(writer.write, *zip(*parts[1::2], strict=True)))
        writer.finish()
        assert os.pread(fd, size + 1, 0) == data


def test_a_part_that_never_came_is_an_error(fd):
    writer = DirectWriter(fd, [], 3 * BLOCK)
    writer.write(0, bytes(2 * BLOCK))
    with pytest.raises(OSError, match="never written"):
        writer.finish()


def test_a_failed_write_is_raised(fd):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    writer = DirectWriter(fd, [], 3 * BLOCK)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.write(0, bytes(3 * BLOCK))
            writer.finish()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.close()


def test_bytes_that_were_read_into_their_room_are_written(fd):
    data = random.Random(0).randbytes(2 * BLOCK)
    writer = DirectWriter(fd, [(0, data[:9])], len(data))
    assert writer.room(BLOCK - 1, 2) is None
    for start, end in ((BLOCK, 2 * BLOCK), (9, BLOCK)):
        (room := writer.room(start, end - start))[:] = data[start:end]
        writer.write(start, room)
    writer.finish()
    assert os.pread(fd, 3 * BLOCK, 0) == data


@pytest.mark.parametrize("block_bytes", [BLOCK, 2 << 20])  # smaller and larger than a chunk
@pytest.mark.parametrize("format", ["torch-zip", "torch-legacy", "safetensors"])
def test_either_way_gives_the_same_mirror(fd, tmp_path, monkeypatch, format, block_bytes):
    def mirrored(name):
        with Checker() as checker:
            outcome = checker.examine(str(path), mirror_in=tmp_path / name)
        return outcome.manifest, (tmp_path / name / "files/a.pt").read_bytes()

    def refuse(fd, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, command, flags)

    state = {f"{n}.weight": torch.randn(n * 7919 % 400_000) for n in range(0, 400, 20)}
    path = save(state, tmp_path / "a.pt", format, "cuda:0")
    usual, real = mirrored("usual"), fcntl.fcntl
    monkeypatch.setattr(mirror, "CACHED_BYTES", 0)
    monkeypatch.setattr(large_writes, "_BLOCK_BYTES", block_bytes)
    with monkeypatch.context() as patch:
        patch.delattr(mirror, "CachedWriter")
        assert mirrored("direct") == usual
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert mirrored("refused") == usual
