"""The verdict on one file, and its mirror, from a single reading of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from blake3 import blake3

from ckptd.formats import registry
from ckptd.formats.description import Description, OtherFormat, Refusal
from ckptd.formats.reader import FileReader, SourceChanged
from ckptd.layouts import names
from ckptd.types.errors import reason
from ckptd.types.findings import Allowance, condense, finding
from ckptd.types.manifest import Manifest
from ckptd.types.report import SERVABLE, Finding, Report, Severity, Status, status_of
from ckptd.types.stamp import Stamp
from ckptd.verify import holes, rules, single_pass
from ckptd.verify.mirror import MirrorWriter


@dataclass(frozen=True, kw_only=True)
class Request:
    path: Path
    stamp: Stamp | None = None  # refuse the file if it no longer has this one
    versioned: bool = False
    mirror_path: Path | None = None  # the caller removes it unless a manifest comes back
    earlier: Sequence[Path] = ()  # saves of the same series, newest first
    allowances: Sequence[Allowance] = ()


@dataclass(frozen=True)
class Outcome:
    report: Report
    manifest: Manifest | None = None
    mirror_error: str | None = None
    tensor_names_digest: str = ""
    blank_tail: bool = False  # no checksums and a last page of zeros: perhaps still being filled


def examine(request: Request) -> Outcome:
    """Raise `SourceChanged` if the file did not hold still. Any other trouble is a report."""
    size_bytes = request.stamp.size_bytes if request.stamp else 0
    try:
        with FileReader(request.path) as reader:
            if request.stamp and not request.stamp.same_save(reader.stamp):
                raise SourceChanged
            size_bytes = reader.size_bytes
            outcome = _examine_open(reader, request)
            reader.ensure_unchanged()
            return outcome
    except OSError as error:
        if request.stamp and isinstance(error, FileNotFoundError | NotADirectoryError):
            raise SourceChanged from None
        return unreadable(request.path, size_bytes, "io_error", f"Reading failed: {reason(error)}.")
    except MemoryError:
        return unreadable(request.path, size_bytes, "limit_exceeded", "Memory ran out.")


def unreadable(path: Path, size_bytes: int, code: str, message: str) -> Outcome:
    return Outcome(_bare_report(path, size_bytes, finding(code, message), checks=[]))


def _bare_report(
    path: Path, size_bytes: int, cause: Finding, *, checks: list[str], format: str | None = None
) -> Report:
    return Report(
        status=Status.UNSUPPORTED if cause.severity is Severity.NOTE else Status(cause.severity),
        path=str(path),
        format=format,
        bytes=size_bytes,
        step=names.step_of(path.name),
        checks=checks,
        findings=[replace(cause, file=path.name)],
    )


def _examine_open(reader: FileReader, request: Request) -> Outcome:
    path, size_bytes = request.path, reader.size_bytes
    try:
        description = registry.describe(reader, path.name)
    except (Refusal, OtherFormat) as stop:
        checks = ["structure"]
        return Outcome(
            _bare_report(path, size_bytes, stop.finding, checks=checks, format=stop.format)
        )

    with contextlib.ExitStack() as stack:
        mirror, manifest, mirror_error = None, None, None
        if request.mirror_path and status_of(description.findings) in SERVABLE:
            try:
                mirror = stack.enter_context(MirrorWriter(request.mirror_path, description))
            except OSError as error:
                mirror_error = reason(error)
        seen = single_pass.observe(reader, description, digest=request.versioned, mirror=mirror)
        report = _report(request, size_bytes, description, seen)
        if mirror and report.status in SERVABLE:
            try:
                mirror.finish()
                manifest = mirror.manifest()
            except OSError as error:
                mirror_error = reason(error)

    tail = (
        b""
        if description.checksummed
        else reader.read(max(0, size_bytes - holes.PAGE_BYTES), size_bytes)
    )
    tensor_names = "\0".join(sorted({tensor.name for tensor in description.tensors}))
    digest = blake3(tensor_names.encode("utf-8", "surrogatepass")).hexdigest(16)
    return Outcome(report, manifest, mirror_error, digest, tail == bytes(holes.PAGE_BYTES))


def _report(
    request: Request, size_bytes: int, description: Description, seen: single_pass.Observations
) -> Report:
    file_name = request.path.name
    findings = [*description.findings, *rules.checksum_findings(description, seen)]
    checks = ["structure", "crc"] if description.checksummed else ["structure"]
    if status_of(findings) is not Status.INVALID:  # the values of a damaged file mean nothing
        checks.append("values")
        findings += rules.value_findings(
            description, seen, partial(_finite_before, request.earlier)
        )
    for allowance in request.allowances:
        findings = [allowance.apply(item) for item in findings]
    return Report(
        status=status_of(findings),
        path=str(request.path),
        format=description.format,
        bytes=size_bytes,
        tensors=sum(not tensor.part for tensor in description.tensors),
        devices=description.devices,
        step=names.step_of(file_name) if description.step is None else description.step,
        checks=checks,
        findings=[replace(item, file=file_name) for item in condense(findings)],
        version=_version(file_name, seen.digest) if seen.digest else None,
    )


def _version(file_name: str, content_digest: bytes) -> str:
    return blake3(os.fsencode(file_name) + b"\0" + content_digest).hexdigest(20)


def _finite_before(earlier: Sequence[Path], tensor_names: set[str]) -> set[str]:
    """Which of these tensors were finite in one of the earlier saves. Reads only their bytes."""
    finite: set[str] = set()
    for path in earlier:
        if not (wanted := tensor_names - finite):
            break
        with (
            contextlib.suppress(OSError, SourceChanged, Refusal, OtherFormat),
            FileReader(path) as reader,
        ):
            description = registry.describe(reader, path.name)
            tensors = [
                t for t in description.tensors if t.name in wanted and t.storage and t.elements
            ]
            storages = list({tensor.storage: None for tensor in tensors if tensor.storage})
            part = replace(description, tensors=tensors, storages=storages)
            seen = single_pass.observe(reader, part)
            if status_of([*part.findings, *rules.checksum_findings(part, seen)]) is Status.VALID:
                finite |= {t.name for t in tensors} - {t.name for t in seen.non_finite}
    return finite
