"""The load test, from the side that does not import torch."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptd.system.priority import yield_seconds
from ckptd.system.process import Worker, WorkerDied, WorkerFailed, WorkerHung
from ckptd.types.findings import finding
from ckptd.types.report import Report, status_of
from ckptd.types.text import shorten
from ckptd.verify.examine import Outcome

SECONDS = 600
MEMORY_BYTES = 8 << 30
_PATIENCE_SECONDS = 15  # it reads only a mirror that has just been written


def new_worker() -> Worker:
    return Worker("ckptd.verify.stock_loaders", _PATIENCE_SECONDS)


def run(worker: Worker, outcome: Outcome, mirror: Path) -> Report:
    """Have the real loaders open the files in a mirror's directory, and add what they say."""
    report, finished = outcome.report, bool(outcome.to_load)
    for loader, path in outcome.to_load:
        code, text = _attempt(worker, loader, mirror / path) or ("", "")
        if code == "load_skipped":
            report, finished = skipped(report, text, path), False
        elif code:
            report = _with(report, code, f"The real loader refused it: {shorten(text, 400)}", path)
    return replace(report, checks=[*report.checks, "load"]) if finished else report


def _attempt(worker: Worker, loader: str, path: Path) -> tuple[str, str] | None:
    call = partial(
        worker.call,
        "load",
        loader,
        str(path),
        seconds=SECONDS,
        memory_bytes=MEMORY_BYTES,
        yield_seconds=yield_seconds(0),
    )
    problem: tuple[str, str] | None
    try:
        try:
            problem = call()
        except (WorkerDied, WorkerHung):  # perhaps for reasons that are not this file's
            problem = call()
    except WorkerFailed as failure:
        problem = "load_skipped", f"its worker {failure}"
    return problem


def skipped(report: Report, why: str, file: str | None = None) -> Report:
    return _with(
        report, "load_skipped", f"The load test was not finished: {shorten(why, 400)}.", file
    )


def _with(report: Report, code: str, message: str, file: str | None) -> Report:
    findings = [*report.findings, finding(code, message, file=file)]
    findings.sort(key=lambda item: item.code != "load_failed")
    return replace(report, status=status_of(findings), findings=findings)
