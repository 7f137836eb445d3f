"""The verdict on one checkpoint, and its mirror, from a single reading of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from blake3 import blake3

from ckptd.formats.description import Description, OtherFormat, opaque
from ckptd.layouts import names
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.filesystem import Files, FileSystem
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Member, Save
from ckptd.series.series import Entry
from ckptd.system import memory
from ckptd.types.errors import reason
from ckptd.types.findings import Allowance, finding
from ckptd.types.history import Figures
from ckptd.types.manifest import Manifest
from ckptd.types.report import SERVABLE, Finding, Report, Severity, Status, status_of
from ckptd.types.stamp import Span
from ckptd.verify import (
    byte_order,
    figures,
    holes,
    roles,
    rules,
    scores,
    single_pass,
    structure,
)
from ckptd.verify.drift import Drift
from ckptd.verify.earlier import EarlierSaves
from ckptd.verify.mirror import MirrorWriter
from ckptd.verify.single_pass import Observations
from ckptd.verify.verdict import decide, digests_of, version_of


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to judge, and against what. It is pickled for a worker."""

    checkpoint: Checkpoint
    fs: FileSystem = field(default_factory=Files)
    versioned: bool = False
    mirror_into: Path | None = None  # an empty directory, of use only if a manifest comes back
    earlier: Sequence[Entry] = ()  # from `Series.before`
    attempts: Sequence[Span] = ()  # that may have written some of its files, oldest first
    measured: bool = False  # the outcome is to have figures and a sketch
    allowances: Sequence[Allowance] = ()
    score_key: str | None = None
    may_be_share: bool = False  # other nodes may hold the rest of it
    swap: bool = False  # take the file to be big-endian


@dataclass(frozen=True)
class Outcome:
    """A report, and what the daemon needs besides to publish it."""

    report: Report
    manifest: Manifest | None = None
    mirror_error: str | None = None
    tensor_names_digest: str = ""
    blank_tail: bool = False  # no checksums and a last page of zeros: perhaps still being filled
    to_load: list[tuple[str, str]] = field(default_factory=list)  # a loader and a member for each
    is_open_ended: bool = False  # nothing in it states its number of ranks
    scores: dict[str, float] = field(default_factory=dict)
    has_optimizer: bool = False  # beside a model
    has_weights: bool | None = None  # None if its tensors' names do not tell
    figures: Figures | None = None
    sketch: bytes | None = None  # for later saves to be compared with
    digest: bytes = b""  # of a single file's bytes, if it has a version
    allowances: Sequence[Allowance] = ()  # for what the load test finds


def examine(request: Request, how: Callable[[Save, Request], Outcome] | None = None) -> Outcome:
    """Open a checkpoint and judge it, with `how` in place of `examine_open` if that is given.

    Raises `SourceChanged` if the files did not hold still. Any other trouble is a report.
    """
    checkpoint = request.checkpoint
    path, size_bytes = checkpoint.path, checkpoint.stamp.size_bytes
    try:
        with (
            memory.without_collection(),
            open_save(checkpoint, fs=request.fs, swap=request.swap) as save,
        ):
            try:
                if request.may_be_share and _is_share(save):
                    return _examine_share(save, request)
                return (how or examine_open)(save, request)
            finally:
                save.dismantle()
    except OtherFormat as other:
        report = _bare_report(path, size_bytes, other.finding, Status.UNSUPPORTED)
        return Outcome(replace(report, checks=["structure"], format=other.format))
    except OSError as error:
        is_named = error.filename and checkpoint.is_directory
        where = f" {os.path.basename(error.filename)}" if is_named else ""
        return unreadable(path, size_bytes, f"Reading{where} failed: {reason(error)}.")
    except MemoryError:
        return unreadable(path, size_bytes, "Memory ran out.", "limit_exceeded")


def unreadable(path: str, size_bytes: int, message: str, code: str = "io_error") -> Outcome:
    return Outcome(_bare_report(path, size_bytes, finding(code, message), Status.UNREADABLE))


def _bare_report(path: str, size_bytes: int, cause: Finding, status: Status) -> Report:
    findings, step = [replace(cause, file=os.path.basename(path))], names.step_of(path)
    return Report(status=status, path=path, bytes=size_bytes, step=step, findings=findings)


def is_worth_reading(save: Save) -> bool:
    """Whether a save is complete enough to be read. One that is not may still be growing."""
    return len(save.described) == len(save.members) and not any(
        f.code in ("missing_file", "limit_exceeded") for f in save.all_findings()
    )


def examine_open(save: Save, request: Request) -> Outcome:
    is_sound = status_of(save.all_findings()) in SERVABLE
    mirror = MirrorMaker(save, request.mirror_into if is_sound else None)
    seen: dict[Member, Observations] = {}
    for member, description in save.described if is_worth_reading(save) else ():
        with mirror.writer(member, description) as writer:
            seen[member] = observe_member(save, member, digest=request.versioned, mirror=writer)
            if status_of(seen[member].findings) is Status.INVALID:
                mirror.abandon()
            seen[member].crcs.clear()  # they have been compared
    digests = digests_of(seen)
    if seen and (request.versioned or mirror.manifest):
        digests |= _copy(save, map(Member, save.checkpoint.beside), mirror)
    outcome = replace(conclude(save, seen, request, mirror.manifest), mirror_error=mirror.error)
    if outcome.report.version and save.checkpoint.beside:
        outcome = replace(outcome, report=replace(outcome.report, version=version_of(digests)))
    seen.clear()
    mirror.list_tensors()
    return outcome


def _copy(save: Save, members: Iterable[Member], mirror: MirrorMaker) -> dict[str, bytes]:
    """Put files into the mirror as they are. Returns their digests."""
    seen = {}
    for member in members:
        member.description = opaque(member.file.stamp.size_bytes)
        with mirror.writer(member, member.description) as writer:
            seen[member] = observe_member(save, member, digest=True, mirror=writer)
    return digests_of(seen)


def conclude(
    save: Save,
    seen: Mapping[Member, Observations],
    request: Request,
    manifest: Manifest | None = None,
) -> Outcome:
    """Judge a save after the pass. This reads only samples, and the few tensors in doubt."""
    measured = sketch = None
    with EarlierSaves(save, request.earlier) as earlier:
        drift = Drift(save, earlier, request.attempts)
        report = decide(save, seen, earlier, drift, request.attempts, request.allowances)
        if request.measured and "values" in report.checks:
            measured = figures.measure(save, seen, drift.sketch, drift.previous)
            sketch = drift.sketch.encode()
    stated = scores.stated(save, request.score_key) if "values" in report.checks else {}
    blank_tail = any(
        _has_blank_tail(save, member, description) for member, description in save.described
    )
    save.ensure_unchanged()

    # A dict keeps the names' own order, which is far quicker to sort than a set's.
    steady = dict.fromkeys([structure.steady_name(tensor.name) for tensor in save.tensors])
    tensor_names, has_weights = "\0".join(sorted(steady)), roles.has_weights(save.tensors)
    return Outcome(
        report,
        manifest if report.status in SERVABLE else None,
        tensor_names_digest=blake3(tensor_names.encode("utf-8", "surrogatepass")).hexdigest(16),
        blank_tail=blank_tail,
        to_load=to_load(save.described),
        is_open_ended=save.is_open_ended,
        scores=stated,
        has_optimizer=roles.has_model_and_optimizer(save.tensors),
        # Damage may hide a save's tensors, so only a sound one can be said to have no weights.
        has_weights=has_weights if "values" in report.checks else has_weights or None,
        figures=measured,
        sketch=sketch,
        allowances=request.allowances,
        digest=b"" if save.checkpoint.is_directory else b"".join(digests_of(seen).values()),
    )


def to_load(described: Iterable[tuple[Member, Description]]) -> list[tuple[str, str]]:
    return [
        (d.loader or d.format, m.path)
        for m, d in described
        if d.loader or d.format not in ("", "torch7")
    ]


def observe_member(
    save: Save, member: Member, *, digest: bool, mirror: MirrorWriter | None
) -> Observations:
    """Read a described member, and find what is wrong with it whatever the other members hold."""
    reader, description = save.reader(member.file), member.description
    assert description
    seen = single_pass.observe(reader, description, digest=digest, mirror=mirror)
    return with_own_findings(save, member, seen)


def with_own_findings(save: Save, member: Member, seen: Observations) -> Observations:
    reader, description = save.reader(member.file), member.description
    assert description
    own = list(rules.checksum_findings(description, seen))
    if not (own or description.order_is_known):
        own = byte_order.findings(reader, description)
    return replace(seen, findings=[replace(item, file=member.path) for item in own])


def _is_share(save: Save) -> bool:
    lacks_files = any(item.code == "missing_file" for item in save.findings)
    return save.checkpoint.is_directory and (lacks_files or save.is_open_ended)


def _examine_share(save: Save, request: Request) -> Outcome:
    """Judge one node's share, and copy it unchanged so that the whole gets its usual version."""
    save.findings = [item for item in save.findings if item.code != "missing_file"]
    alone = replace(request, earlier=(), measured=False, mirror_into=None, versioned=False)
    outcome = examine_open(save, alone)
    if outcome.report.status not in SERVABLE:
        return outcome
    save.members = {file.path: Member(file) for file in save.checkpoint.members}
    mirror = MirrorMaker(save, request.mirror_into)
    digests = _copy(save, save.members.values(), mirror)
    save.ensure_unchanged()
    notes = [item for item in outcome.report.findings if item.severity is Severity.NOTE]
    version = blake3(b"share" + version_of(digests).encode()).hexdigest(20)
    report = replace(outcome.report, status=Status.PARTIAL, version=version, findings=notes)
    return Outcome(report, mirror.manifest, mirror.error)


class MirrorMaker:
    """Writes the members in turn. After a failure, the rest are only checked."""

    def __init__(self, save: Save, directory: Path | None) -> None:
        self._directory = directory
        self.manifest = Manifest(is_directory=save.checkpoint.is_directory) if directory else None
        self.error: str | None = None
        self._written: list[MirrorWriter] = []

    def abandon(self) -> None:
        self.manifest = None

    @contextlib.contextmanager
    def writer(self, member: Member, description: Description) -> Iterator[MirrorWriter | None]:
        with contextlib.ExitStack() as stack:
            writer = None
            if self._directory and self.manifest:
                with self._noting_failure():
                    (path := self._directory / member.path).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    writer = stack.enter_context(MirrorWriter(path, description))
            yield writer
            if writer and self.manifest:
                with self._noting_failure():
                    writer.finish()
                    writer.add_to(self.manifest, member.path)
                    self._written.append(writer)

    def list_tensors(self) -> None:
        """Complete the manifest. Millions of rows are best made once the checks have ended."""
        if self.manifest:
            for index, writer in enumerate(self._written):
                self.manifest.tensors += writer.tensors(index)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error, self.manifest = reason(error), None


def _has_blank_tail(save: Save, member: Member, description: Description) -> bool:
    if description.checksummed or not description.storages:
        return False
    reader = save.reader(member.file)
    return reader.read(max(0, reader.size_bytes - holes.PAGE_BYTES), holes.PAGE_BYTES) == bytes(
        holes.PAGE_BYTES
    )
