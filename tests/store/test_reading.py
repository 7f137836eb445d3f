"""A mirror's index in memory, and the digests that are kept beside it."""

import hashlib
import random
import shutil
import weakref

import pytest
from blake3 import blake3

from ckptd.server import digests
from ckptd.store import mirrors
from ckptd.store.chunk_index import RecentIndexes
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.manifest import Chunk, Manifest, MirrorFile


def write_mirror(directory, sizes, seed=0):
    """`sizes` has, for each file, the sizes of its chunks."""
    source, manifest = random.Random(seed), Manifest(is_directory=True)
    (directory / mirrors.FILES).mkdir(parents=True)
    for file, chunk_sizes in enumerate(sizes):
        data = b""
        for block in map(source.randbytes, chunk_sizes):
            manifest.chunks.append(Chunk(file, len(data), len(block), blake3(block).digest()))
            data += block
        (directory / mirrors.FILES / f"{file}.bin").write_bytes(data)
        manifest.files.append(MirrorFile(f"{file}.bin", len(data)))
    mirrors.seal(directory, manifest, lambda _: 0)
    return manifest


def test_every_chunk_and_range_is_found(tmp_path):
    manifest = write_mirror(tmp_path, [[], [9, 8, 12], [], [], [10], [8, 8], []])
    mirror = Mirror(tmp_path, shared=True)
    assert [mirror.find(chunk.digest) for chunk in manifest.chunks] == manifest.chunks
    assert mirror.find(b"") is mirror.find(b"\xff" * 32) is None
    for file, (path, size) in enumerate(manifest.files):
        data = (tmp_path / mirrors.FILES / path).read_bytes()
        assert list(mirror.chunks(file)) == [c for c in manifest.chunks if c.file == file]
        for start in range(size + 1):
            for end in range(start, size + 1):
                assert mirror.read(file, start, end - start) == data[start:end]


def test_a_manifest_is_parsed_again_only_when_it_changes(tmp_path, monkeypatch):
    def use():
        mirror = Mirror(tmp_path / "m", shared=True)
        return mirror.read(0, 3, 20), mirror.find(b"")

    write_mirror(tmp_path / "m", [[16] * 100])
    first = use()
    with monkeypatch.context() as patched:
        patched.delattr(mirrors, "parse_page")
        assert use() == first
    shutil.rmtree(tmp_path / "m")
    write_mirror(tmp_path / "m", [[16] * 101], seed=1)
    assert use() != first
    manifest = tmp_path / "m" / mirrors.MANIFEST
    manifest.write_bytes(manifest.read_bytes()[:-50])
    with pytest.raises(Rotten, match="manifest"):
        use()


def test_the_least_recently_used_index_makes_room(tmp_path):
    recent, indexes = RecentIndexes(most_bytes=14_000), {}
    for name in "abcad":
        if name not in indexes:
            write_mirror(tmp_path / name, [[8] * 100])
        indexes.setdefault(name, recent.of(tmp_path / name)).table()
    assert recent.of(tmp_path / "a") is indexes["a"]
    assert recent.of(tmp_path / "b") is not indexes["b"]
    (tmp_path / "a").rename(tmp_path / "e")
    recent.of(tmp_path / "e")
    removed = weakref.ref(indexes.pop("a"))
    assert removed() is None


def test_a_digest_is_kept_and_a_damaged_one_is_not_believed(tmp_path):
    write_mirror(tmp_path, [[100, 50], [70]])
    mirror = Mirror(tmp_path)
    expected = hashlib.sha256((tmp_path / "files/0.bin").read_bytes()).hexdigest()
    assert digests.kept(mirror, 0) is None
    assert digests.compute(mirror, 0) == digests.kept(Mirror(tmp_path), 0) == expected
    whole = (path := tmp_path / "digests/0").read_bytes()
    (tmp_path / "digests/1").write_bytes(whole)
    assert digests.kept(mirror, 1) is None
    for damaged in (b"", whole[:40], whole[:-5], b"x" + whole[1:], b"\xff" * len(whole)):
        path.write_bytes(damaged)
        assert digests.kept(mirror, 0) is None
    shutil.rmtree(path.parent)
    path.parent.touch()  # so that nothing can be stored
    assert digests.compute(mirror, 0) == expected
