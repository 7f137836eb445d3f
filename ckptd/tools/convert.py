"""`convert`: a CPU mirror, a part of a checkpoint in another format or dtype, or a model."""

from dataclasses import replace
from pathlib import Path

from ckptd.layouts.filesystem import Files, is_directory
from ckptd.layouts.save import Save
from ckptd.models import directory
from ckptd.objects.export import require_cast, write
from ckptd.objects.options import Options
from ckptd.system.durable import move_into_place, sync_tree
from ckptd.tools import asked, source, target
from ckptd.types.errors import CkptdError
from ckptd.types.report import Report
from ckptd.verify.offline import Checker


def mirror(src: str, dst: str, *, swap: bool = False) -> Report:
    """Write the same files, in the same format, with every storage on the CPU."""
    with target.scratch_beside(dst, src, is_directory=is_directory(Files(), src)) as scratch:
        outcome = Checker().examine(src, mirror_in=scratch, swap=swap)
        source.refuse_unless_sound(outcome.report)
        if outcome.manifest is None:
            raise CkptdError(f"Cannot write {dst}: {outcome.mirror_error}.")
        (files,) = scratch.iterdir()
        sync_tree(files)
        move_into_place(
            files if outcome.manifest.is_directory else files / outcome.manifest.files[0].path,
            Path(dst),
        )
    return outcome.report


def pretrained(src: str, dst: str, options: Options, *, swap: bool) -> tuple[Report, list[str]]:
    """Write a directory that engines open. Returns the source's report, and notes for the user."""
    with target.scratch_beside(dst, src, is_directory=True) as scratch:
        with source.opened(src, swap=swap) as save:
            members = save.members if save.checkpoint.is_directory else {}

            def read(paths: list[str]) -> list[bytes]:
                readers = (save.reader(members[path].file) for path in paths)
                return [reader.read(0, reader.size_bytes) for reader in readers]

            with asked.blaming_the_save(save):
                root = asked.selected(save, options.select, lossy=options.lossy)
                planned = directory.plan(root, list(members), read, options)
            report = asked.require_whole_model(save, options.select, planned.weights)
            directory.write(scratch / "model", planned, save.arrays)
        move_into_place(scratch / "model", Path(dst))
    return report, planned.notes


def export(
    src: str, dst: str, options: Options, *, swap: bool = False
) -> tuple[Report, dict[str, str]]:
    """Write one file. Returns the source's report, and what was left out, by name."""
    with target.new_file(dst, src) as file, source.opened(src, swap=swap) as save:
        root, report = asked.whole_part(save, options.select, lossy=options.lossy)
        options = replace(options, to=options.to or natural_format(save, dst))
        require_cast(save.tensors, options.dtype)
        return report, write(file, root, save.arrays, options, metadata_of(save))


def natural_format(save: Save, dst: str) -> str:
    if dst.endswith((".pt", ".pth", ".bin", ".ckpt")):
        return "torch"
    is_safetensors = dst.endswith(".safetensors") or save.format == "safetensors"
    return "safetensors" if is_safetensors else "torch"


def metadata_of(save: Save) -> dict[str, str]:
    return {} if save.checkpoint.is_directory else save.described[0][1].metadata
