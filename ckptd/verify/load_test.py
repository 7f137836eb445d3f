"""The load test, from the side that does not import torch."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ckptd.formats import dcp_metadata
from ckptd.layouts.kinds import pretrained
from ckptd.system.priority import yield_seconds
from ckptd.system.process import Worker, WorkerDied, WorkerFailed, WorkerHung
from ckptd.types.findings import Allowance, condense, finding
from ckptd.types.report import SERVABLE, Report, Severity, status_of
from ckptd.types.text import shorten
from ckptd.verify.examine import Outcome

SECONDS = 600
MEMORY_BYTES = 8 << 30
_SLICES_BYTES = 1 << 30  # the memory for some 350,000 of DCP's slices: more get as much more time
_PATIENCE_SECONDS = 15  # it reads only a mirror that has just been written


def new_worker() -> Worker:
    return Worker("ckptd.verify.stock_loaders", _PATIENCE_SECONDS)


def run(worker: Worker, outcome: Outcome, mirror: Path) -> Report:
    """Have the real loaders open the files in a mirror's directory, and add what they say."""
    report, finished = outcome.report, bool(outcome.to_load)
    for loader, path in outcome.to_load:
        slices_bytes = 0
        with contextlib.suppress(OSError):  # the worker will say so
            slices_bytes = dcp_metadata.memory_for([(path, (mirror / path).stat().st_size)])
        try:
            found = _call(worker, "load", loader, str(mirror / path), slices_bytes=slices_bytes)
            code, text = found or ("", "")
        except WorkerFailed as failure:
            code, text = "load_skipped", f"its worker {failure}"
        if code == "load_skipped":
            report, finished = skipped(report, text, path), False
        elif code:
            report = _with(report, code, f"The real loader refused it: {shorten(text, 400)}", path)
    has_model = any(_has_config(mirror / path) for _, path in outcome.to_load)
    if has_model and "values" in report.checks and report.status in SERVABLE:
        report = _with_library(worker, report, outcome.allowances, mirror)
    return replace(report, checks=[*report.checks, "load"]) if finished else report


def _has_config(file: Path) -> bool:
    return bool(pretrained.WEIGHTS.fullmatch(file.name)) and file.with_name("config.json").exists()


def _with_library(
    worker: Worker, report: Report, allowances: Sequence[Allowance], mirror: Path
) -> Report:
    """Replace the `config_mismatch` findings with those that transformers has had a say in."""
    try:
        found = _call(worker, "judge_models", str(mirror), Path(report.path or "").name)
    except WorkerFailed as failure:
        return skipped(report, f"transformers did not judge the model, as its worker {failure}")
    for allowance in allowances:
        found = [allowance.apply(item) for item in found]
    findings = [item for item in report.findings if item.code != "config_mismatch"]
    findings += condense(found)
    findings.sort(key=lambda item: item.severity is Severity.NOTE)
    return replace(report, status=status_of(findings), findings=findings)


def _call(worker: Worker, *job: str, slices_bytes: int = 0) -> Any:
    call = partial(
        worker.call,
        *job,
        seconds=SECONDS * max(1, slices_bytes / _SLICES_BYTES),
        memory_bytes=max(MEMORY_BYTES, slices_bytes),
        yield_seconds=yield_seconds(0),
    )
    try:
        return call()
    except (WorkerDied, WorkerHung):  # perhaps for reasons that are not this file's
        return call()


def skipped(report: Report, why: str, file: str | None = None) -> Report:
    return _with(
        report, "load_skipped", f"The load test was not finished: {shorten(why, 400)}.", file
    )


def _with(report: Report, code: str, message: str, file: str | None) -> Report:
    findings = [*report.findings, finding(code, message, file=file)]
    findings.sort(key=lambda item: item.code != "load_failed")
    return replace(report, status=status_of(findings), findings=findings)
