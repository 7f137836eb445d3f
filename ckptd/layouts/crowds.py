"""Passing over the crowds of files that lie beside saves: images, texts, shards of data.

A search opens each file whose name says nothing, to see whether it is a checkpoint. In a crowd
that would take far longer than listing it, so a few of its files speak for all.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ckptd.formats import foreign
from ckptd.layouts import names
from ckptd.layouts.filesystem import DirEntry

_MEDIA = re.compile(
    r"png|jpe?g|gif|webp|bmp|tiff?|svg|pdf|wav|mp3|flac|ogg|mp4|webm|avi|mov"
    r"|txt|jsonl?|[ct]sv|xml|html|ya?ml|md|log|out|err|parquet|arrow|tfrecord",
    re.IGNORECASE,
)
_FEWEST_MEDIA, _FEWEST_OTHERS = 16, 64
_PEEKS = 3
_HAS_DIGIT = re.compile(r"[0-9]").search
_NO_DIGITS = str.maketrans("", "", "0123456789abcdef")


def thinned(
    entries: Sequence[DirEntry],
    is_wanted: Callable[[DirEntry], bool] | None,
    is_a_save: Callable[[DirEntry], bool],
) -> Sequence[DirEntry]:
    """Leave one file of each crowd, and those that are wanted whatever they hold."""
    if len(entries) < _FEWEST_MEDIA:
        return entries
    kept, by_suffix = [], defaultdict(list)
    for entry in entries:
        if _HAS_DIGIT(name := entry.name) and entry.is_file(follow_symlinks=False):
            by_suffix[name.rpartition(".")[2] if "." in name else ""].append(entry)
        else:
            kept.append(entry)
    for suffix, files in by_suffix.items():
        for group, is_a_crowd in _groups(suffix, files, is_a_save):
            if is_a_crowd:
                group = [group[0], *(filter(is_wanted, group[1:]) if is_wanted else ())]
            kept += group
    return kept


def _groups(
    suffix: str, files: list[DirEntry], is_a_save: Callable[[DirEntry], bool]
) -> Iterator[tuple[list[DirEntry], bool]]:
    if _MEDIA.fullmatch(suffix):
        yield files, len(files) >= _FEWEST_MEDIA
    elif len(files) < _FEWEST_OTHERS or foreign.is_checkpoint_name(files[0].name):
        yield files, False
    else:
        series = defaultdict(list)  # the names differ only in numbers or hashes
        for file in files:
            series[file.name.translate(_NO_DIGITS)].append(file)
        for group in series.values():
            is_many = len(group) >= _FEWEST_OTHERS and not names.is_like_a_save(group[0].name)
            yield group, is_many and not any(map(is_a_save, group[:: len(group) // _PEEKS]))
