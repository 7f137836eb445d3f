"""Judging shares where they lie: the steps that run in a worker.

1. The gatherer opens the whole, reading only headers from the other nodes (`plan`).
2. Each node makes the pass over its own files, which gives its piece and a summary (`make_piece`).
3. The gatherer decides as it would on one disk, with the summaries for the pass (`conclude`).
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.cluster import spread_files
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Member, Save
from ckptd.store import hard_links, mirrors
from ckptd.store.pieces import Reach, Tree
from ckptd.types.errors import reason
from ckptd.types.manifest import Chunk, Manifest, MirrorFile
from ckptd.types.report import Status
from ckptd.verify import examine, single_pass, summary
from ckptd.verify.examine import Outcome, Request


class Plan(NamedTuple):
    """What the pass is to read."""

    fingerprints: dict[str, str]  # by path
    outcome: Outcome  # of its structure alone


class Made(NamedTuple):
    """A node's answer, but for the load test."""

    files: dict[str, Any]  # by path
    to_load: list[tuple[str, str]]
    is_staged: bool
    mirror_error: str | None


def _opened_for(request: Request, fs: spread_files.SpreadFiles, tree: Tree) -> Request:
    return replace(request, fs=fs, checkpoint=fs.checkpoint(tree, request.checkpoint.name))


def plan(reach: Reach, tree: Tree, request: Request) -> Plan | Outcome:
    """Open the whole, and plan the pass. If its structure settles it, return the outcome."""
    fingerprints: dict[str, str] = {}

    def look(save: Save, request: Request) -> Outcome:
        if examine.is_worth_reading(save):
            fingerprints.update({m.path: summary.fingerprint(d) for m, d in save.described})
        return examine.conclude(save, {}, request)

    with spread_files.opened(reach, tree) as fs:
        outcome = examine.examine(_opened_for(request, fs, tree), look)
    is_read = outcome.report.status is not Status.UNREADABLE
    return Plan(fingerprints, outcome) if fingerprints and is_read else outcome


def make_piece(
    reach: Reach,
    tree: Tree,
    name: str,
    fingerprints: Mapping[str, str],
    directory: Path | None,
    others: list[Path],
) -> Made | None:
    """Make the pass over this node's files, and mirror them into the directory.

    Returns None if the tree is too little of the checkpoint to describe them as the whole does.
    """
    with (
        spread_files.opened(reach, tree) as fs,
        open_save(fs.checkpoint(tree, name), fs=fs) as save,
    ):
        own = [(m, d) for m, d in save.described if m.path in fingerprints]
        if {member.path: summary.fingerprint(d) for member, d in own} != fingerprints:
            return None
        mirror = examine.MirrorMaker(save, directory and directory / mirrors.FILES)
        files: dict[str, Any] = {}
        for member, description in own:
            with mirror.writer(member, description) as writer:
                reader = save.reader(member.file)
                seen = single_pass.observe(reader, description, digest=True, mirror=writer)
            files[member.path] = {"seen": summary.encode(description, seen)}
        mirror.list_tensors()
        to_load = examine.to_load(own)
    if not (directory and mirror.manifest):
        return Made(files, to_load, False, mirror.error)
    try:
        mirrors.seal(directory, mirror.manifest, lambda _: tree.mtime_ns)
        hard_links.link(directory, mirror.manifest.files, others)
    except OSError as error:
        return Made(files, to_load, False, reason(error))
    told = [files[file.path] for file in mirror.manifest.files]
    for each, file in zip(told, mirror.manifest.files, strict=True):
        each |= {"size_bytes": file.size_bytes, "chunks": [], "xxh3": [], "offsets": []}
    for chunk in mirror.manifest.chunks:
        told[chunk.file]["chunks"].append((chunk.offset, chunk.size_bytes, chunk.digest.hex()))
        told[chunk.file]["xxh3"].append(chunk.fast_sum.hex())
    for tensor in mirror.manifest.tensors:
        told[tensor.file]["offsets"].append(tensor.offset)
    return Made(files, to_load, True, None)


def conclude(
    reach: Reach,
    trees: Sequence[Tree],
    request: Request,
    summaries: Sequence[bytes],
    origins: list[mirrors.Origin],
    directory: Path | None,
) -> Outcome:
    """Judge the whole by each origin's summaries, and seal its manifest in the directory.

    The first tree is the save's, and the others are earlier saves'.
    """
    told: dict[str, Any] = {}
    for origin, data in zip(origins, summaries, strict=True):
        files = json.loads(data)
        told |= {path: files[path] for path in origin.files}

    def decide(save: Save, request: Request) -> Outcome:
        seen = {
            member: examine.with_own_findings(
                save, member, summary.decode(d, told[member.path]["seen"])
            )
            for member, d in save.described
        }
        manifest = _manifest(save.members, told) if directory else None
        return examine.conclude(save, seen, request, manifest)

    with spread_files.opened(reach, *trees) as fs:
        outcome = examine.examine(_opened_for(request, fs, trees[0]), decide)
    if not (directory and outcome.manifest):
        return outcome
    try:
        mirrors.seal_manifest_only(directory, outcome.manifest, origins)
    except OSError as error:
        return replace(outcome, manifest=None, mirror_error=reason(error))
    return replace(outcome, manifest=None)


def _manifest(members: Mapping[str, Member], told: Mapping[str, Any]) -> Manifest:
    manifest = Manifest(is_directory=True)
    for index, (path, member) in enumerate(members.items()):
        assert member.description
        file, big_endian = told[path], member.description.big_endian
        manifest.files.append(MirrorFile(path, file["size_bytes"]))
        for (at, n, digest), fast_sum in zip(file["chunks"], file["xxh3"], strict=True):
            manifest.chunks.append(Chunk(index, at, n, *map(bytes.fromhex, (digest, fast_sum))))
        for t, offset in zip(member.description.tensors, file["offsets"], strict=True):
            manifest.tensors.append(t.entry(index, offset, big_endian))
    return manifest
