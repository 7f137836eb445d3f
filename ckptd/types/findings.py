"""The table of finding codes: each one's usual severity, its hint, and whether to save again."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptd.types.report import LOW_SCORE, Finding, Severity
from ckptd.types.text import listing, printable, shorten

_INVALID, _SUSPECT, _NOTE = Severity.INVALID, Severity.SUSPECT, Severity.NOTE


class Code(NamedTuple):
    """What holds for every finding of one code."""

    severity: Severity  # the usual one
    hint: str
    saving_again_may_help: bool  # the fault may lie in the writing, not in what was written


_DAMAGED = {
    "empty": "The writer died, the disk was full or the data never reached it. Check the free "
    "space and save again.",
    "truncated": "The writer was killed, the disk filled up or a copy stopped early. Check the "
    "free space and save again, or resume from the previous save.",
    "missing_data": "The save was interrupted (Ctrl-C, or an exception while saving). Save again, "
    "or resume from the previous save.",
    "checksum_mismatch": "Bytes changed on the disk or in transit, or two processes wrote this "
    "path at once. torch.load will not notice. Save again, from one process.",
    "malformed": "The file was damaged or partly overwritten. Save it, or copy it, again.",
    "not_a_checkpoint": "A download or a copy went wrong. Get the real file again.",
    "missing_file": "The save did not finish, or a rank or a copy left this out. Save or copy it "
    "again, or resume from the previous save.",
}
_UNLOADABLE = {
    "unsafe_pickle": "Do not open this file with torch.load or pickle. Find out who wrote it.",
    "load_failed": "The file holds something that its own loader cannot rebuild. Change what is "
    "saved and save again.",
}
_BADLY_WRITTEN = {
    "mixed_save": "Something was saved over an earlier save, and not all of that was replaced. "
    "Save into an empty directory.",
    "unchanged": "The saver may be writing a stale copy of the state, as broken async saves do. "
    "Resume from an earlier save only after checking it.",
    "structure_changed": "Sharded weights may have been saved without being gathered. If the "
    "change is meant, delete the earlier save or use --allow.",
    "zeroed": "A write was probably lost by the file system. Save again, or use --allow if the "
    "zeros are meant to be there.",
}
_BAD_STATE = {
    "byte_order": "It was written on a big-endian machine, such as IBM Z. Repair it with `ckptd "
    "convert --byteorder big SRC DST`.",
    "non_finite": "Training has probably diverged. Resume from the last valid save, or use --allow"
    " if these values are meant to be there.",
    "no_weights": "If this should hold a model, gather its real weights before saving.",
    "linked_file": "A mirror would lack what it leads to. Save a copy in its place, or use "
    "--require to have the file mirrored, or --exclude if the save does not need it.",
    "config_mismatch": "An export or a merge probably dropped or renamed weights, or the config is "
    "another model's. Save the unwrapped model again with save_pretrained.",
    "outlier": "Training does not give such values. A bit probably flipped in GPU or host memory, "
    "or a conversion failed. Resume from the last good save, and test that machine.",
    "diverged": "The learning rate may be too high, or the optimizer's state was damaged in a "
    "resume. Resume from the last good save, or `ckptd accept` this one.",
    "reset": "A resume probably did not load everything, as with strict=False or a wrong path. "
    "Resume again from the last good save, or `ckptd accept` this one if the restart is meant.",
    "untrained": "The optimizer probably holds other parameters than the adapter's, or no gradient "
    "reaches them. Check requires_grad, and build the optimizer after the adapter.",
    LOW_SCORE: "The model has got worse, or is not yet as good as --expect asks. Resume from the "
    "last save that passed, or `ckptd accept` this one.",
}
_UNREAD = {
    "io_error": "This says nothing about the contents. Check the path, the mount, and that ckptd "
    "runs as the trainer's user.",
    "limit_exceeded": "This says nothing about the contents. Keep bulk data in tensors rather than"
    " Python objects, or split the checkpoint.",
    "overwritten": "None of these saves was checked or mirrored. Save less often, or under a new "
    "name each time, or have the trainer call `wait` after each save.",
}
_REMARKS = {
    "ignored_file": "It is neither checked nor mirrored, and can be deleted.",
    "needs_classes": "Loading needs that code installed, and weights_only=False. A state_dict "
    "needs neither.",
    "no_checksum": "Changed bytes that look like ordinary numbers cannot be seen. torch.save's "
    "default zip format has checksums.",
    "extension_mismatch": "Loaders choose by extension. Rename the file.",
    "cuda_in_code": "That part may still need a GPU to load. Move it to the CPU before saving.",
    "load_skipped": "The other checks stand. Load the file once yourself to be sure.",
    "other_format": "ckptd neither checks nor serves this kind of file.",
}
CODES = {
    code: Code(severity, hint, saving_again_may_help=may_help)
    for hints, severity, may_help in (
        (_DAMAGED, _INVALID, True),
        (_UNLOADABLE, _INVALID, False),
        (_BADLY_WRITTEN, _SUSPECT, True),
        (_BAD_STATE, _SUSPECT, False),
        (_UNREAD, Severity.UNREADABLE, False),
        (_REMARKS, _NOTE, False),
    )
    for code, hint in hints.items()
}
FAILURE_CODES = [code for code, usual in CODES.items() if usual.severity is not _NOTE]
SUSPECT_CODES = [code for code, usual in CODES.items() if usual.severity is _SUSPECT]
MOST_PER_CODE = 20


def finding(
    code: str,
    message: str,
    *,
    hint: str | None = None,
    severity: Severity | None = None,
    file: str | None = None,
    offset: int | None = None,
    tensor: str | None = None,
) -> Finding:
    """Make a finding, with its code's usual severity and hint unless others are given."""
    usual = CODES[code]
    return Finding(
        code=code,
        severity=severity or usual.severity,
        message=shorten(printable(message), 4000),
        hint=printable(hint or usual.hint),
        file=file,
        offset=offset,
        tensor=tensor,
    )


def saving_again_may_help(findings: Iterable[Finding]) -> bool:
    """Whether a second save of the same state could be rid of any of these faults.

    Notes do not count. A code that only a newer daemon knows counts if it proves damage.
    """
    return any(
        CODES[item.code].saving_again_may_help if item.code in CODES else item.severity is _INVALID
        for item in findings
        if item.severity is not _NOTE
    )


def condense(findings: Iterable[Finding]) -> list[Finding]:
    """Put the gravest first, and sum up the tail where thousands of tensors share one fault."""
    groups: dict[tuple[Severity, str], list[Finding]] = {}
    for item in findings:
        groups.setdefault((item.severity, item.code), []).append(item)
    order = [_INVALID, Severity.UNREADABLE, _SUSPECT, _NOTE]
    kept: list[Finding] = []
    for severity, code in sorted(groups, key=lambda key: order.index(key[0])):
        group = groups[severity, code]
        kept += group[:MOST_PER_CODE]
        if rest := group[MOST_PER_CODE:]:
            names = [item.tensor for item in rest if item.tensor]
            message = f"The same holds in {len(rest):,} more places"
            message += f": {listing(names, 15)}." if names else "."
            kept.append(finding(code, message, hint=rest[0].hint, severity=severity))
    return kept


@dataclass(frozen=True)
class Allowance:
    """One `--allow` rule, which makes a suspect finding a note in some runs and tensors."""

    code: str
    run: str = "*"
    tensor: str = "*"

    def apply(self, item: Finding) -> Finding:
        applies = item.severity is _SUSPECT and item.code == self.code
        if applies and fnmatchcase(item.tensor or "", self.tensor):
            return replace(item, severity=_NOTE, hint="An allow rule accepts this.")
        return item


def allowances_for(run: str, allowances: Iterable[Allowance]) -> list[Allowance]:
    return [allowance for allowance in allowances if fnmatchcase(run, allowance.run)]
