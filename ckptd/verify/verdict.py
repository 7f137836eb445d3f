"""From what was observed of a save's members to its report."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from blake3 import blake3

from ckptd.layouts.save import Member, Save
from ckptd.types.findings import Allowance, condense
from ckptd.types.report import ACCEPTED, SERVABLE, Finding, Report, Severity, Status, status_of
from ckptd.types.stamp import Span
from ckptd.types.text import printable
from ckptd.verify import (
    dead_blocks,
    mixing,
    model_config,
    outliers,
    replicas,
    rules,
    sanity,
    stillness,
    untrained,
)
from ckptd.verify.comparison import Comparison
from ckptd.verify.drift import Drift
from ckptd.verify.earlier import EarlierSaves
from ckptd.verify.single_pass import Observations


def decide(
    save: Save,
    seen: Mapping[Member, Observations],
    earlier: EarlierSaves,
    drift: Drift,
    attempts: Sequence[Span],
    allowances: Sequence[Allowance],
) -> Report:
    """Make a save's report. `seen` has every member, or none if the save was not worth reading."""
    findings = save.all_findings() + [item for each in seen.values() for item in each.findings]
    has_crc = any(member.description and member.description.checksummed for member in seen)
    checks = ["structure", "crc"] if has_crc else ["structure"]
    # The values of a damaged file mean nothing, and nor do those of one that is read backwards.
    if seen and status_of(findings) in SERVABLE and all(f.code != "byte_order" for f in findings):
        checks.append("values")
        comparison = Comparison(save, earlier)
        findings += rules.value_findings(save, seen, comparison.finite_before)
        findings += [*outliers.findings(save, seen), *model_config.mismatches(save)]
        findings += mixing.findings(save, earlier, attempts)
        findings += comparison.findings()
        lasting = list(sanity.findings(save, seen))
        if earlier.nearest:  # a lone save needs no sketch, which takes time
            lasting += stillness.findings(save, earlier, drift.sketch)
        lasting += [*replicas.findings(save, seen), *dead_blocks.findings(save, seen)]
        findings += [*untrained.findings(save, seen), *_less_the_accepted(lasting, earlier)]
        grave = [item for item in findings if item.severity is not Severity.NOTE]
        findings += drift.findings({f.tensor for f in grave if f.code in ("non_finite", "outlier")})
    digests = digests_of(seen)
    version = version_of(digests) if any(digests.values()) else None
    return replace(_report(save, findings, allowances), checks=checks, version=version)


def _less_the_accepted(findings: Iterable[Finding], earlier: EarlierSaves) -> Iterator[Finding]:
    """A state that a user has accepted in the last valid save may last."""
    valid = [e.report for e in earlier.entries if e.report and e.status is Status.VALID]
    had = {(f.code, f.tensor) for last in valid[-1:] for f in last.findings if f.hint == ACCEPTED}
    for item in findings:
        is_accepted = item.tensor and (item.code, item.tensor) in had
        yield replace(item, severity=Severity.NOTE, hint=ACCEPTED) if is_accepted else item


def _report(save: Save, findings: list[Finding], allowances: Sequence[Allowance]) -> Report:
    checkpoint, tensors = save.checkpoint, save.tensors
    for allowance in allowances:
        findings = [allowance.apply(item) for item in findings]
    if checkpoint.is_directory:  # a note that every shard has is said once
        notes = {
            f.code: f
            for f in reversed(findings)
            if f.code in ("no_checksum", "needs_classes", "no_weights")
            and f.severity is Severity.NOTE
        }
        findings = [
            _naming_its_file(f)
            for f in findings
            if f.severity is not Severity.NOTE or notes.get(f.code, f) is f
        ]
    only_file = None if checkpoint.is_directory else checkpoint.members[0].path
    return Report(
        status=status_of(findings),
        path=checkpoint.path,
        format=save.format,
        bytes=checkpoint.stamp.size_bytes,
        tensors=sum(not tensor.part for tensor in tensors),
        devices=sorted({t.device for t in tensors if t.device and t.storage}),
        step=checkpoint.step if save.step is None else save.step,
        findings=[replace(item, file=item.file or only_file) for item in condense(findings)],
    )


def _naming_its_file(item: Finding) -> Finding:
    """Put the file's name in a finding, since a format knows only of "the file"."""
    file = printable(item.file or "")
    if item.severity is Severity.NOTE or file in item.message:
        return item
    return replace(item, message=f"{file}: {item.message}")


def digests_of(seen: Mapping[Member, Observations]) -> dict[str, bytes]:
    return {member.path: each.digest or b"" for member, each in seen.items()}


def version_of(digests: Mapping[str, bytes]) -> str:
    """The version of a save whose files have these paths and digests."""
    named = sorted(os.fsencode(path) + b"\0" + digest for path, digest in digests.items())
    return blake3(b"".join(named)).hexdigest(20)
