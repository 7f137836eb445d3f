"""Opening a checkpoint: describing its files, checking them against its layout, joining them."""

import contextlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from ckptd.formats import foreign, limits, registry
from ckptd.formats.description import Description, OtherFormat, Refusal, opaque
from ckptd.formats.pickles import tree
from ckptd.formats.reader import Reader
from ckptd.layouts import kinds, lone_shards, names, parts, side_files
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files, FileSystem
from ckptd.layouts.folder import Folder
from ckptd.layouts.save import Part, Save, join_name
from ckptd.types.text import listing

_PARSED_JSON = re.compile(r"(\w*config|tokenizer|vocab|special_tokens_map|modules|metadata)\.json")
_PICKLED = re.compile(r".*\.(bin|pkl)")


@contextlib.contextmanager
def open_save(
    checkpoint: Checkpoint,
    *,
    fs: FileSystem | None = None,
    swap: bool = False,
    lenient: bool = False,
) -> Iterator[Save]:
    """Describe a checkpoint's files, check them against its layout, and yield the `Save`.

    Damage shows in the save's findings. Raises OSError, `SourceChanged` and `OtherFormat`.
    """
    with Save(checkpoint, fs or Files(), lenient) as save:
        if checkpoint.is_directory:
            try:
                _open_directory(save)
            except Refusal as refusal:
                save.findings.append(refusal.finding)
        else:
            (member,) = save.members.values()
            if description := save.describe(member.path, partial(registry.describe, swap=swap)):
                save.root, save.step = description.root, description.step
                save.format = description.format
            elif member.refusal:
                save.format = member.refusal.format
        _report_left_out(save)
        lone_shards.check(save)
        yield save


def _report_left_out(save: Save) -> None:
    for link in save.checkpoint.links:
        save.report("linked_file", f"{link} is a link that is not followed.", link)
    if left_out := save.checkpoint.left_out:
        message = f"Not checked or mirrored with it: {listing(left_out, 30)}."
        how = "its step with --checkpoint" if save.checkpoint.depth else "it with --include"
        hint = f"If the save needs one, name {how}."
        save.report("ignored_file", message, None, hint=hint)


def _open_directory(save: Save) -> None:
    limits.enforce("The number of files", len(save.members), limits.FILES)
    folders = _folders(save)
    for folder in folders:
        for kind in kinds.KINDS:
            if kind.claims(folder):
                save.format = save.format or ("directory" if folder.prefix else kind.name)
                kind.check(save, folder)
    save.format = save.format or "directory"
    parts.check(save)
    arguments = (path for path in save.members if path.endswith(side_files.TRAINING_ARGS))
    save.ignore([p for p in arguments if _has_token(save, p)], "which holds a Hub token")

    joined = {member for part in save.parts.values() for member in part.members}
    for path, member in save.members.items():
        if _PARSED_JSON.fullmatch(posixpath.basename(path)):
            save.json(path)
        description = save.describe(path, _describe_extra)
        if description and description.format and member not in joined:
            stem = tuple(posixpath.splitext(path)[0].split("/"))
            save.parts[tuple(path.split("/")) if stem in save.parts else stem] = Part(
                description.root, [member]
            )
    if not (save.parts or save.all_findings()):
        save.report("missing_file", "The directory holds no weights.", None)
    _join(save)


def _has_token(save: Save, path: str) -> bool:
    description = save.describe(path, _describe_extra)
    root = description.root if description else None
    return any(tree.lookup(root, key) for key in ("hub_token", "push_to_hub_token"))


def _folders(save: Save) -> list[Folder]:
    files: dict[str, set[str]] = defaultdict(set, {"": set()})
    below: dict[str, set[str]] = defaultdict(set)
    for path in save.members:
        *steps, leaf = path.split("/")
        prefix = ""
        for step in steps:
            below[prefix].add(step)
            prefix += f"{step}/"
        files[prefix].add(leaf)
    top, leaf, folders = save.checkpoint.path, names.leaf_of(save.checkpoint.name), []
    for prefix in sorted({*files, *below}):
        held, path = (frozenset(files[prefix]), frozenset(below[prefix])), os.path.join(top, prefix)
        folders.append(Folder(save.fs, path, *held, prefix, "" if prefix else leaf))
    return folders


def _describe_extra(reader: Reader, file_name: str) -> Description:
    """Describe a file that its layout does not name.

    It is judged if it is a checkpoint, and else only copied.
    """
    named = foreign.is_checkpoint_name(file_name) or _PICKLED.fullmatch(file_name)
    if named or registry.looks_like_checkpoint(reader.read(0, registry.HEAD_BYTES)):
        with contextlib.suppress(OtherFormat):
            return registry.describe(reader, file_name)
    return opaque(reader.size_bytes)


def _join(save: Save) -> None:
    """Make the save's root of its parts.

    If only one part has tensors, it is the whole object. Else each part is a branch of it.
    """

    def has_tensors(part: Part) -> bool:
        return any(
            member.refusal or (member.description and member.description.tensors)
            for member in part.members
        )

    weighty = [part for part in save.parts.values() if has_tensors(part)]
    if len(weighty) == 1:
        save.root = weighty[0].root
        return
    branches: list[tuple[tuple[str, ...], Any]] = []
    for steps, part in save.parts.items():
        branches += (
            [(steps, part.root)]
            if steps
            else [((tree.unescape_key(k or ""),), v) for k, v in tree.entries(part.root)]
        )
        for member in part.members if steps else ():
            for tensor in member.description.tensors if member.description else ():
                tensor.name = join_name(steps, tensor.name)
    save.root, save.is_joined = tree.nest(branches), True
