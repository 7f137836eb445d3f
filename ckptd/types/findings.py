"""The finding codes, each with its usual severity and next step."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ckptd.types.report import Finding, Severity
from ckptd.types.text import listing, printable, shorten

_INVALID, _SUSPECT, _NOTE = Severity.INVALID, Severity.SUSPECT, Severity.NOTE

CODES: dict[str, tuple[Severity, str]] = {
    "empty": (
        _INVALID,
        "The writer died, the disk was full or the data never reached it. "
        "Check the free space and save again.",
    ),
    "truncated": (
        _INVALID,
        "The writer was killed, the disk filled up or a copy stopped early. "
        "Check the free space and save again, or resume from the previous save.",
    ),
    "missing_data": (
        _INVALID,
        "The save was interrupted (Ctrl-C, or an exception while saving). "
        "Save again, or resume from the previous save.",
    ),
    "checksum_mismatch": (
        _INVALID,
        "Bytes changed on the disk or in transit, or two processes wrote this path at once. "
        "torch.load will not notice. Save again, from one process.",
    ),
    "malformed": (
        _INVALID,
        "The file was damaged or partly overwritten. Save it, or copy it, again.",
    ),
    "not_a_checkpoint": (_INVALID, "A download or a copy went wrong. Get the real file again."),
    "unsafe_pickle": (
        _INVALID,
        "Do not open this file with torch.load or pickle. Find out who wrote it.",
    ),
    "load_failed": (
        _INVALID,
        "The file holds something that its own loader cannot rebuild. "
        "Change what is saved and save again.",
    ),
    "missing_file": (
        _INVALID,
        "The save did not finish, or a rank or a copy left this out. "
        "Save or copy it again, or resume from the previous save.",
    ),
    "mixed_save": (
        _SUSPECT,
        "Something was saved over an earlier save, and not all of that was replaced. "
        "Save into an empty directory.",
    ),
    "byte_order": (
        _SUSPECT,
        "It was written on a big-endian machine, such as IBM Z. "
        "Repair it with `ckptd convert --byteorder big SRC DST`.",
    ),
    "unchanged": (
        _SUSPECT,
        "The saver may be writing a stale copy of the state, as broken async saves do. "
        "Resume from an earlier save only after checking it.",
    ),
    "structure_changed": (
        _SUSPECT,
        "Sharded weights may have been saved without being gathered. If the change is meant, "
        "delete the earlier save or use --allow.",
    ),
    "non_finite": (
        _SUSPECT,
        "Training has probably diverged. Resume from the last valid save, "
        "or use --allow if these values are meant to be there.",
    ),
    "zeroed": (
        _SUSPECT,
        "A write was probably lost by the file system. "
        "Save again, or use --allow if the zeros are meant to be there.",
    ),
    "io_error": (
        Severity.UNREADABLE,
        "This says nothing about the contents. "
        "Check the path, the mount, and that ckptd runs as the trainer's user.",
    ),
    "limit_exceeded": (
        Severity.UNREADABLE,
        "This says nothing about the contents. "
        "Keep bulk data in tensors rather than Python objects, or split the checkpoint.",
    ),
    "no_weights": (_SUSPECT, "If this should hold a model, gather its real weights before saving."),
    "ignored_file": (_NOTE, "It is neither checked nor mirrored, and can be deleted."),
    "needs_classes": (
        _NOTE,
        "Loading needs that code installed, and weights_only=False. A state_dict needs neither.",
    ),
    "no_checksum": (
        _NOTE,
        "Changed bytes that look like ordinary numbers cannot be seen. "
        "torch.save's default zip format has checksums.",
    ),
    "extension_mismatch": (_NOTE, "Loaders choose by extension. Rename the file."),
    "cuda_in_code": (
        _NOTE,
        "That part may still need a GPU to load. Move it to the CPU before saving.",
    ),
    "load_skipped": (_NOTE, "The other checks stand. Load the file once yourself to be sure."),
    "other_format": (_NOTE, "ckptd neither checks nor serves this kind of file."),
}

FAILURE_CODES = [code for code, (severity, _) in CODES.items() if severity is not _NOTE]
SUSPECT_CODES = [code for code, (severity, _) in CODES.items() if severity is _SUSPECT]
MOST_PER_CODE = 20


def finding(
    code: str,
    message: str,
    *,
    hint: str | None = None,
    severity: Severity | None = None,
    offset: int | None = None,
    tensor: str | None = None,
) -> Finding:
    usual_severity, usual_hint = CODES[code]
    return Finding(
        code=code,
        severity=severity or usual_severity,
        message=shorten(printable(message), 4000),
        hint=printable(hint or usual_hint),
        offset=offset,
        tensor=tensor,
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
    """A user's word that a suspect finding is expected in some runs and tensors."""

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
