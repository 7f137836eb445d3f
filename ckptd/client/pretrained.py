"""Fetching a version as a directory that engines open, without its optimizer."""

import shutil
from itertools import takewhile
from pathlib import Path

from ckptd.client import delta_bases, export, fetch, writing
from ckptd.client.versions import Version, outline_of
from ckptd.formats.pickles import tree
from ckptd.models import directory
from ckptd.models.directory import Plan
from ckptd.objects import values
from ckptd.objects.flatten import tensors_of
from ckptd.objects.options import Options
from ckptd.objects.outline import Outline
from ckptd.system.durable import swap_into_place
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk


def put(
    version: Version, dest: str, options: Options, *, progress: bool, earlier: Path | None
) -> list[str]:
    """Put a checked model at `dest`, synced, or leave that as it was. Returns notes for the user.

    The version must have been resolved with its chunks. `earlier` is a directory that this function
    wrote, to take deltas against; by default, what is at `dest` now.
    """
    manifest = version.manifest
    paths = [file.path for file in manifest.files] if manifest.is_directory else []
    outline = outline_of(version, options.select)
    with fetch.as_plain_error(dest):
        target = fetch.directory_target(dest)
        if options.base and target.exists() and target.samefile(options.base):
            raise CkptdError(f"{dest} is the base itself. Give another directory to write to.")
        earlier = earlier or target
        planned = directory.plan(
            outline.root, paths, lambda wanted: export.read_files(version, wanted, earlier), options
        )
        names = {*planned.shards, *planned.files, *delta_bases.FILES}
        fetch.require_replaceable(target, names)
        labels = delta_bases.labelled(planned, _chunks(version, outline, planned, options.select))
        bar = writing.progress_bar(version, list(labels), progress)
        with fetch.part_directory(target) as part, bar as advance:
            source, new = part / "source", part / "new"
            shutil.rmtree(new, ignore_errors=True)
            writing.fill(
                source, version, list(labels), advance, bases=delta_bases.bases(earlier, labels)
            )
            with export.arrays_in(source, version, outline) as arrays:
                directory.write(new, planned, arrays)
            if not version.local_path:  # else the next version will not cross a network either
                delta_bases.record(new, planned, labels, source, manifest)
            fetch.require_replaceable(target, names)
            fetch.sign(new)
            swap_into_place(new, target)
    return planned.notes


def _chunks(version: Version, outline: Outline, planned: Plan, select: str | None) -> list[Chunk]:
    """Return the chunks that hold the planned weights.

    Small tensors share chunks with their neighbours, so the daemon is asked for an outline of the
    weights' branch alone.
    """
    wanted = {tensor.storage for weight in planned.weights for tensor in weight.tensors}
    branches = [
        name.split("/")[:-1]
        for name, node, *_ in tree.walk(outline.root)
        if (array := values.plain_array(node)) is not None
        and any(tensor.storage in wanted for tensor in tensors_of(array))
    ]
    shared = takewhile(lambda steps: len(set(steps)) == 1, zip(*branches, strict=False))
    if not (branch := [steps[0] for steps in shared]):
        return outline.chunks
    above = (select or "").strip("/")
    return outline_of(version, "/".join([above, *branch] if above else branch)).chunks
