"""Passing over the crowds of files that lie beside saves: images, texts, shards of data.

A search opens each file whose name says nothing, to see whether it is a checkpoint. In a crowd
that would take far longer than listing it, so a few of its files speak for all.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from ckptd.formats import foreign
from ckptd.layouts import names
from ckptd.layouts.filesystem import DirEntry

_MEDIA = re.compile(
    r"png|jpe?g|gif|webp|bmp|tiff?|svg|pdf|wav|mp3|flac|ogg|mp4|webm|avi|mov"
    r"|txt|jsonl?|[ct]sv|xml|html|ya?ml|md|log|out|err|parquet|arrow|tfrecord",
    re.IGNORECASE,
)
_FEWEST_MEDIA, _FEWEST_OTHERS = 16, 64
_NO_DIGITS, _NO_HEX = str.maketrans("", "", "0123456789"), str.maketrans("", "", "abcdef")


def thinned(
    entries: Sequence[DirEntry],
    is_wanted: Callable[[DirEntry], bool] | None,
    is_a_save: Callable[[DirEntry], bool],
) -> Sequence[DirEntry]:
    """Leave one file of each crowd, and those that are wanted whatever they hold."""
    if len(entries) < _FEWEST_MEDIA:
        return entries
    kept, numbered = list[DirEntry](), defaultdict[str, list[DirEntry]](list)
    leaves = [entry.name for entry in entries]
    bare = "/".join(leaves).translate(_NO_DIGITS).split("/")  # far faster than one by one
    for entry, leaf, rest in zip(entries, leaves, bare, strict=True):
        is_numbered = rest != leaf and entry.is_file(follow_symlinks=False)
        (numbered[rest] if is_numbered else kept).append(entry)
    for group, is_many in _groups(numbered):
        if is_many and not any(map(is_a_save, _spokesmen(group))):
            group = [group[0], *(filter(is_wanted, group[1:]) if is_wanted else ())]
        kept += group
    return kept


def _groups(numbered: Mapping[str, list[DirEntry]]) -> Iterator[tuple[list[DirEntry], bool]]:
    """Gather the files whose names differ only in numbers or hashes, and say if they are many."""
    series, strays = defaultdict[tuple[str, str], list[DirEntry]](list), []
    for rest, files in numbered.items():
        series[rest.translate(_NO_HEX), rest.rpartition(".")[2] if "." in rest else ""] += files
    for group in series.values():
        leaf = group[0].name
        is_plain = not (names.is_like_a_save(leaf) or foreign.is_checkpoint_name(leaf))
        if not _MEDIA.fullmatch(leaf.rpartition(".")[2]):
            yield group, is_plain and len(group) >= _FEWEST_OTHERS
        elif is_plain and len(group) < _FEWEST_MEDIA:  # pictures are also named by their prompts
            strays += group
        else:
            yield group, len(group) >= _FEWEST_MEDIA
    yield strays, len(strays) >= _FEWEST_OTHERS


def _spokesmen(group: list[DirEntry]) -> list[DirEntry]:
    """Pick the file with the highest number, which a job would resume from, and two others."""
    leaves = [file.name for file in group]
    _, highest = max(zip(map(len, leaves), leaves, strict=True))
    return [group[leaves.index(highest)], group[0], group[len(group) // 2]]
