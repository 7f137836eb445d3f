"""Finding, among a run's mirrors, the chunks that a client says it has."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ckptd.store.ledger import Ledger
from ckptd.store.reading import Mirror, Rotten
from ckptd.types.manifest import Chunk

_MOST_SEARCHED = 16


def candidates(ledger: Ledger, version: str) -> list[Path]:
    """List the other mirrors of the version's run: its own series first, and the newest first."""
    catalog, found = ledger.catalog, []
    for record in catalog.by_version[version]:
        found += catalog.by_series[record.series] + catalog.by_run[record.run]
    versions = dict.fromkeys(r.version for r in found if catalog.is_mirrored(r))
    return [ledger.disk.mirror(v) for v in versions if v != version][:_MOST_SEARCHED]


class Bases:
    """Finds chunks in some mirrors by their digests, and reads them. Every method blocks."""

    def __init__(self, directories: Iterable[Path], digests: set[bytes]) -> None:
        self._places: dict[bytes, tuple[Mirror, Chunk]] = {}
        for directory in directories:
            if not (missing := digests - self._places.keys()):
                break
            with contextlib.suppress(Rotten, OSError):
                mirror = Mirror(directory, shared=True)
                found = filter(None, map(mirror.find, missing))
                self._places |= {chunk.digest: (mirror, chunk) for chunk in found}

    def read(self, digest: bytes) -> bytes | None:
        with contextlib.suppress(KeyError, Rotten, OSError):
            mirror, chunk = self._places[digest]
            return mirror.read_chunk(chunk)
        return None
