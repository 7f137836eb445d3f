"""Distributed tensors of which a save holds only some ranks' shards.

Elements are counted over the files whose names differ only in numbers, so that the ranks' files
may be named in any way. A checkpoint that is itself named as one rank's has the rest beside it, or
on another node. Its name alone decides that, since its mirror has no neighbours.
"""

import posixpath
import re
from collections import defaultdict

from ckptd.formats.description import Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.dtensors import ShardReader, Share, is_distributed
from ckptd.layouts.save import Save
from ckptd.types.report import Severity
from ckptd.types.text import plural

_LOCAL = ("_local_tensor", "/0/tensor")  # how a DTensor's and a ShardedTensor's shard is named
_RANK = re.compile(r"(rank|shard|proc(ess)?|worker|node|gpu|(?<![a-z])[dtpme]p)[-_=.]?\d+", re.I)
_COUNT = re.compile(
    r"(?:step|epoch|iter|version|seed|fold|checkpoint)s?[-_=]?\d+|\d+\.\d+|(\d{1,9})"
)
_NUMBER = re.compile(r"[-_.]?\d+")
_HINT = (
    "One rank saved its own state_dict(). Gather the full state dict first, or have every rank "
    "save a file that has its rank in the name."
)


def is_a_shard(tensor: Tensor) -> bool:
    """Whether it is named as the shard of a distributed tensor that was not joined."""
    return tensor.name.endswith(_LOCAL)


def check(save: Save) -> None:
    if not (found := _shares(save)):
        return
    has_unread = len(save.described) < len(save.members)
    if has_unread or any(f.code == "missing_file" for f in save.findings):
        return  # the cause has been reported
    for by_name in found.values():
        short = [
            (name, held)
            for name, held in by_name.items()
            if sum(share.elements for _, share in held) < held[0][1].whole_elements
        ]
        if short:
            _report(save, *short[0], others=len(short) - 1)


def _shares(save: Save) -> dict[str, dict[str, list[tuple[str, Share]]]]:
    """Each file's share of each distributed tensor, by the files' family and the tensor's name."""
    found: dict[str, dict[str, list[tuple[str, Share]]]] = defaultdict(lambda: defaultdict(list))
    reader = ShardReader()
    for member, description in save.described:
        if any(map(is_a_shard, description.tensors)):
            for name, node, _, _ in tree.walk(description.root, is_value=is_distributed):
                if share := reader.share(node):
                    family = _NUMBER.sub("", member.path)
                    found[family][_RANK.sub("*", name)].append((member.path, share))
    return found


def _report(save: Save, name: str, held: list[tuple[str, Share]], others: int) -> None:
    path, share = held[0]
    message = (
        f"Only {sum(each.elements for _, each in held):,} of the {share.whole_elements:,} elements "
        f"of the distributed tensor '{name}' are here."
    )
    if others:
        message += f" So it is with {plural(others, 'other tensor')}."
    own = (posixpath.split(each) for each in (save.checkpoint.name, save.checkpoint.path))
    if any(_is_a_ranks(leaf, share) or _in_a_ranks_folder(above, share) for above, leaf in own):
        hint = "By its name it is one rank's share. Keep the other ranks' files with it."
        save.report("missing_data", message, path, severity=Severity.NOTE, hint=hint)
    elif len(held) > 1 or _is_a_ranks(path, share):
        save.report("missing_file", message, path, tensor=name)
    else:
        save.report("missing_data", message, path, tensor=name, hint=_HINT)


def _is_a_ranks(name: str, share: Share) -> bool:
    numbers = {int(number) for number in _COUNT.findall(name) if number}
    return bool(_RANK.search(name) or numbers & share.ranks or "-of-" in name)


def _in_a_ranks_folder(path: str, share: Share) -> bool:
    """A run's folder may end in any number, so it takes more than a file's name does."""
    folder = posixpath.basename(path)
    is_named = _RANK.match(folder) or re.search(r"rank[-_=]\d", folder)
    return bool(is_named) or (folder.isdecimal() and _is_a_ranks(folder, share))
