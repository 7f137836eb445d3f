"""The load test, from the side that does not import torch."""

import os
from dataclasses import replace
from pathlib import Path

from ckptd.types.findings import finding
from ckptd.types.report import Report, status_of
from ckptd.types.text import shorten
from ckptd.verify.worker import Worker, WorkerDied, WorkerFailed

SECONDS = 600
MEMORY_BYTES = 8 << 30


def new_worker() -> Worker:
    return Worker("ckptd.verify.stock_loaders")


def run(worker: Worker, report: Report, mirror_path: Path) -> Report:
    """Have the real loader open a mirror, and add what it says to the report."""

    def attempt() -> tuple[str, str] | None:
        arguments = (report.format, str(mirror_path))
        result: tuple[str, str] | None = worker.call(
            "load", *arguments, seconds=SECONDS, memory_bytes=MEMORY_BYTES
        )
        return result

    try:
        try:
            problem = attempt()
        except WorkerDied:  # it may have been killed for reasons that are not this file's
            problem = attempt()
    except WorkerFailed as failure:
        problem = "load_skipped", f"its worker {failure}"

    if problem and problem[0] == "load_skipped":
        return skipped(report, problem[1])
    report = replace(report, checks=[*report.checks, "load"])
    if problem:
        return _with(
            report, "load_failed", f"The real loader refused it: {shorten(problem[1], 400)}"
        )
    return report


def skipped(report: Report, why: str) -> Report:
    return _with(report, "load_skipped", f"The load test was not finished: {shorten(why, 400)}.")


def _with(report: Report, code: str, message: str) -> Report:
    added = replace(finding(code, message), file=os.path.basename(report.path or ""))
    findings = [added, *report.findings] if code == "load_failed" else [*report.findings, added]
    return replace(report, status=status_of(findings), findings=findings)
