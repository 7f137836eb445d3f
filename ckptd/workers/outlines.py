"""Working out a mirror's outline. It parses the checkpoint, so it runs in a worker."""

import base64
import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from blake3 import blake3

from ckptd.formats import content
from ckptd.formats.description import OtherFormat, Refusal, Storage
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Save
from ckptd.layouts.survey import Surveyor
from ckptd.objects import selection
from ckptd.objects.outline import Encoder
from ckptd.store import mirrors
from ckptd.store.reading import Mirror, Rotten
from ckptd.system.sums import fast_sum
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk

_GAP_BYTES = 256  # a zip's record header: sending it costs less than another digest

Span = tuple[int, int]  # a start and an end


def outline(mirror: Mirror, name: str, select: str) -> bytes:
    top = mirror.directory / mirrors.FILES
    try:
        for file in range(len(mirror.files)):
            mirror.descriptor(file)  # none may be missing, or a link
        path = top if mirror.is_directory else top / mirror.files[0].path
        checkpoint = Surveyor().at(str(path), copy_of=name)
        assert checkpoint
        with open_save(checkpoint) as save:
            return of(mirror, save, select)
    except (Refusal, OtherFormat, SourceChanged) as trouble:
        mirror.verify()
        raise CkptdError(f"The mirror cannot be taken apart: {trouble}") from None


def of(mirror: Mirror, save: Save, select: str) -> bytes:
    if refusal := next((m.refusal for m in save.members.values() if m.refusal), None):
        raise refusal
    encoder = Encoder(selection.select(save.root, select))
    indices = {file.path: index for index, file in enumerate(mirror.files)}
    entries = (entry for page in mirror.pages() for entry in page.tensors)
    devices = {(t.file, t.offset): t.device for t in entries if t.device != "cpu"}
    for tensor, row in encoder.tensors:
        if (storage := tensor.storage) and storage.offset is not None:
            place = indices[storage.file.path], storage.offset + tensor.offset_bytes
            row[-1] = devices.get(place) or "cpu"

    wanted: dict[int, list[Span]] = defaultdict(list)

    def locate(storage: Storage) -> list[Any]:
        if storage.offset is None or storage.packed_bytes is not None:
            data = storage.inline or b""
            if storage.offset is not None:
                data = b"".join(content.blocks(save.reader(storage.file.file), storage))
            return [storage.size_bytes, base64.b64encode(data).decode()]
        file = indices[storage.file.path]
        if storage.size_bytes:
            wanted[file].append((storage.offset, storage.offset + storage.size_bytes))
        return [storage.size_bytes, file, storage.offset, storage.file.description.big_endian]

    places, pieces = list(map(locate, encoder.storages)), list[Chunk]()
    for member, description in save.described:
        plain = (s for s in description.storages if s.tensors and s.packed_bytes is None)
        data = sorted((s.offset, s.offset + s.size_bytes) for s in plain if s.offset is not None)
        if member.path not in indices:
            raise Rotten(f"{member.path} has been added to it")
        pieces += _pieces(mirror, indices[member.path], sorted(wanted[indices[member.path]]), data)
    metadata = {} if mirror.is_directory else save.described[0][1].metadata
    return encoder.finish(places, pieces, metadata, selection.left_behind(save.root, select))


def _pieces(mirror: Mirror, file: int, wanted: list[Span], data: list[Span]) -> Iterator[Chunk]:
    """Every chunk that is not all tensor data is verified, since the outline was read from it."""
    for chunk in mirror.chunks(file):
        whole = chunk.offset, chunk.offset + chunk.size_bytes
        spans = _within(wanted, whole)
        if spans == [whole]:
            yield chunk
        elif spans or _within(data, whole) != [whole]:
            block = memoryview(mirror.read_chunk(chunk))
            for start, end in _joined(spans):
                part = block[start - chunk.offset : end - chunk.offset]
                yield Chunk(file, start, end - start, blake3(part).digest(), fast_sum(part))


def _within(spans: list[Span], bounds: Span) -> list[Span]:
    first = max(0, bisect.bisect(spans, (bounds[0] + 1,)) - 1)
    near = spans[first : bisect.bisect(spans, (bounds[1],))]
    clipped = ((max(start, bounds[0]), min(end, bounds[1])) for start, end in near)
    return [(start, end) for start, end in clipped if start < end]


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined
