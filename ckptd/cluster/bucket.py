"""The object store's layout, which docs/cluster.md describes. Every method blocks.

A version's contents list is written first and deleted last, so no file is ever left that nothing
names. Its manifest is written last and deleted first, so whatever has one is whole.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from blake3 import blake3

from ckptd.client.versions import require_sound
from ckptd.cluster.holdings import REMOTE, Holding
from ckptd.store import mirrors
from ckptd.store.marks import Mark
from ckptd.store.reading import Mirror, Rotten
from ckptd.store.record import Fate, Record
from ckptd.system.object_store import PART_BYTES, ObjectStore
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk, Manifest

FORMAT = 1
OWN = ".ckptd"
_ABANDONED_SECONDS = 86400
_RANGE_BYTES = 16 << 20
_UNSAFE = re.compile(r"""[^\w =,+@()!.-]|\A\.\.?\Z""")


def key_of(record: Record) -> str:
    return f"{record.version}-{blake3(os.fsencode(record.name)).hexdigest(8)}"


def _spelt(path: str) -> str:
    """Percent-encode a path, since a key cannot hold every character, nor `.` as a step."""

    def escape(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in os.fsencode(match[0]))

    return "/".join(_UNSAFE.sub(escape, step) for step in path.split("/"))


def path_of(record: Record, file: str | None = None) -> str:
    """Return the key of one of a version's files; by default, of what a loader would be given."""
    top = f"{_spelt(record.name.removesuffix('/.'))}/{record.version}"
    if file is None and record.is_directory:
        return top
    return f"{top}/{_spelt(file or record.name.rpartition('/')[2])}"


def _path_of_mark(mark: Mark) -> str:
    return f"{OWN}/marks/{blake3(mark.encode()).hexdigest(16)}.json"


class Bucket(ObjectStore):
    """An object store that holds mirrors. It keeps no state, so any thread may call it."""

    def url_of(self, record: Record) -> str:
        return f"{self.url}/{path_of(record)}"

    def is_ckptds(self) -> bool:
        found = self.get(f"{OWN}/format")
        if found is not None and found.strip() != b"%d" % FORMAT:
            raise CkptdError(f"{self.url} was written by a later ckptd. Upgrade this one.")
        return found is not None

    def index(self, known: dict[str, Holding | Mark | None]) -> dict[str, Holding | Mark | None]:
        """Read the manifests and marks that are not `known`. Returns all, by path and time."""
        paths = {
            f"{path} {item['last_modified']} {item['e_tag']}": path
            for folder in ("manifests", "marks")
            for path, item in self.listing(f"{OWN}/{folder}").items()
        }
        new = [key for key in paths if key not in known]
        with ThreadPoolExecutor(16, "ckptd-remote") as pool:
            items = pool.map(self._item, [paths[key] for key in new])
            found = known | dict(zip(new, items, strict=True))
        return {key: found[key] for key in paths}

    def records_near(self, root: str) -> list[Record]:
        """Read the manifests of the versions that have files under a root's name."""
        steps = {step for path in self.listing(_spelt(root)) for step in path.split("/")}
        manifests = self.listing(f"{OWN}/manifests") if steps else ()
        paths = [path for path in manifests if Path(path).stem.partition("-")[0] in steps]
        with ThreadPoolExecutor(16, "ckptd-remote") as pool:
            items = pool.map(self._item, paths)
            return [item.record for item in items if isinstance(item, Holding)]

    def _item(self, path: str) -> Holding | Mark | None:
        decode = Mark.decode if path.startswith(f"{OWN}/marks") else partial(Holding.decode, REMOTE)
        data = self.get(path)
        with contextlib.suppress(ValueError):
            return decode(data or b"")
        return None

    def put_mark(self, mark: Mark) -> None:
        self.put(_path_of_mark(mark), mark.encode())

    def remove_marks(self, marks: Iterable[Mark]) -> None:
        self.delete(map(_path_of_mark, marks))

    def begin(self, record: Record, mirror: Mirror) -> Holding:
        """Write its list of contents, which must come before any file. Raises `Rotten`."""
        if not self.is_ckptds():
            self.put(f"{OWN}/format", b"%d\n" % FORMAT)
        copy = replace(record, source=Fate.ELSEWHERE, is_foreign=True)
        holding = Holding(REMOTE, copy, sum(file.size_bytes for file in mirror.files))
        pages = (mirror.with_table().directory / mirrors.MANIFEST).read_bytes()
        self.put(f"{OWN}/contents/{key_of(record)}.jsonl", holding.encode() + b"\n" + pages)
        return holding

    def upload_files(self, record: Record, mirror: Mirror, only: set[str] | None = None) -> None:
        """Send the files that are not there already. Raises `Rotten`."""
        for index, (file, size_bytes) in enumerate(mirror.files):
            is_wanted = only is None or file in only
            if is_wanted and self.size_of(path := path_of(record, file)) != size_bytes:
                self._upload_file(path, map(mirror.read_chunk, mirror.chunks(index)), size_bytes)

    def upload(self, record: Record, mirror: Mirror) -> tuple[str, Holding]:
        """Send a version. Returns its manifest's path, and what that says. Raises `Rotten`."""
        holding = self.begin(record, mirror)
        self.upload_files(record, mirror)
        self.put(path := f"{OWN}/manifests/{key_of(record)}.json", holding.encode())
        return path, holding

    def _upload_file(self, path: str, blocks: Iterator[bytes], size_bytes: int) -> None:
        failures: list[Exception] = []

        def noting_failure() -> Iterator[bytes]:  # obstore would hide its type
            try:
                yield from blocks
            except Exception as error:
                failures.append(error)
                raise

        try:
            self.put(
                path, noting_failure() if size_bytes > PART_BYTES else b"".join(blocks), size_bytes
            )
        except Exception:
            if failures:
                raise failures[0] from None
            raise

    def manifest_of(self, record: Record) -> Manifest:
        """Read an upload's list of contents. Raises `Rotten`."""
        manifest, lines = Manifest(), self.get(f"{OWN}/contents/{key_of(record)}.jsonl") or b""
        try:
            for page in map(mirrors.parse_page, lines.splitlines()[1:]):
                manifest.files += page.files
                manifest.chunks += page.chunks
                manifest.tensors += page.tensors
                manifest.is_directory |= page.is_directory
            require_sound(manifest)
        except (ValueError, TypeError, CkptdError):
            raise Rotten("its list of contents is missing or damaged") from None
        return manifest

    def require_files(self, record: Record, manifest: Manifest) -> None:
        for file in manifest.files:
            if self.size_of(path_of(record, file.path)) != file.size_bytes:
                raise Rotten(f"{file.path} is missing or has the wrong size")

    def download(
        self, record: Record, manifest: Manifest, deliver: Callable[[Chunk, memoryview], None]
    ) -> None:
        """Fetch each chunk, check it and deliver it. Raises `Rotten`."""

        def work(batch: list[Chunk]) -> None:
            file, start = manifest.files[batch[0].file], batch[0].offset
            end = batch[-1].offset + batch[-1].size_bytes
            data = self.read(path_of(record, file.path), start, end)
            for chunk in batch:
                part = data[chunk.offset - start :][: chunk.size_bytes]
                if blake3(part).digest() != chunk.digest:
                    raise Rotten(
                        f"the bytes of {file.path} at offset {chunk.offset:,} have changed"
                    )
                deliver(chunk, part)

        self.require_files(record, manifest)
        batches = groupby(manifest.chunks, lambda chunk: (chunk.file, chunk.offset // _RANGE_BYTES))
        with ThreadPoolExecutor(4, "ckptd-remote") as pool:
            list(pool.map(work, (list(batch) for _, batch in batches)))

    def remove(self, record: Record) -> None:
        self.delete([f"{OWN}/manifests/{key_of(record)}.json"])
        self.delete(self.listing(path_of(record, "-").rpartition("/")[0]))
        self.delete([f"{OWN}/contents/{key_of(record)}.jsonl"])

    def sweep(self, index: dict[str, Holding | Mark | None]) -> None:
        """Remove replaced marks, and what unfinished uploads and removals have left."""
        long_ago = time.time() - _ABANDONED_SECONDS
        marks = {key.split()[0]: item for key, item in index.items() if isinstance(item, Mark)}
        # A reader that has listed only the old mark must still be able to get it.
        settled = {m.key: m for m in sorted(marks.values()) if m.at_ns < long_ago * 1e9}
        self.delete(path for path, mark in marks.items() if mark < settled.get(mark.key, mark))
        whole = {Path(path).stem for path in self.listing(f"{OWN}/manifests")}
        for path, item in self.listing(f"{OWN}/contents").items():
            if item["last_modified"].timestamp() < long_ago and Path(path).stem not in whole:
                with contextlib.suppress(ValueError):
                    self.remove(Record.decode((self.get(path) or b"").partition(b"\n")[0]))
