"""Running the user's command on a verified copy of one save, and reading its scores."""

import contextlib
import fcntl
import json
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ckptd.client.client import Client
from ckptd.objects.options import Options
from ckptd.types.errors import CkptdError, reason
from ckptd.types.report import Report
from ckptd.types.scores import LONGEST_FAILURE, Expectation, require_scores
from ckptd.types.text import listing

_PATH = re.compile(r"(?<!\$)\{path\}")  # a shell has ${path}
_ODD = re.compile(r"[^\w.=+-]", re.ASCII)
_FOLDER = "ckptd-evaluate-"
_TAIL_BYTES = 1 << 20  # of each stream. The line with the scores must fit in it
_STOP_SECONDS = 5
# It leads the command's process group, and ends that group when this process dies, however it does.
_KEEPER = f"trap '' TERM; read _; kill -s TERM 0; sleep {_STOP_SECONDS}; kill -s KILL 0"

log = logging.getLogger(__name__)


class CannotStart(CkptdError):
    """The command cannot be run at all, whatever the save."""


class Scored(NamedTuple):
    """What a command has made of a save."""

    scores: dict[str, float]
    shortfall: str


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The work that is done for each save."""

    command: Sequence[str]
    options: Options
    expectations: Sequence[Expectation] = ()
    seconds: float | None = None
    _told: set[str] = field(default_factory=set)  # notes, which each save would repeat

    def of(self, report: Report, client: Client) -> Scored:
        """Raises `CkptdError` with the end of the output, if the command fails."""
        with _scratch() as scratch:
            path = self._copy(report, client, scratch)
            variables = {
                "CKPTD_PATH": str(path),
                "CKPTD_NAME": report.name or "",
                "CKPTD_VERSION": report.version or "",
                "CKPTD_STEP": "" if report.step is None else str(report.step),
            }
            arguments = [_PATH.sub(lambda _: str(path), word) for word in self.command]
            problem, output, both = _run(arguments, os.environ | variables, self.seconds)
        try:
            if problem:
                raise CkptdError(problem)
            return self._scored(_numbers_in(output))
        except CkptdError as error:
            tail = both.decode(errors="replace").strip()[-LONGEST_FAILURE:]
            raise CkptdError(f"{error} Its output ends: {tail}" if tail else str(error)) from None

    def _copy(self, report: Report, client: Client, scratch: Path) -> Path:
        """Its name is the save's, but with nothing that a shell would act on."""
        options = self.options
        leaf = _ODD.sub("_", (report.name or "").removesuffix("/.").rpartition("/")[2])
        stem = re.sub(r"\.[a-z]+\Z", "", leaf) or "save"
        if options.is_pretrained:
            dest = f"{scratch / stem}"
        elif options.converts:
            is_flat = options.to == "safetensors" or (not options.to and "safetensors" in leaf)
            dest = f"{scratch / stem}.{'safetensors' if is_flat else 'pt'}"
        else:
            dest = f"{scratch / leaf}/"  # so a file comes with what was saved beside it
        ref = f"{report.name}@{report.version}"
        written, left_out, notes = client._put(ref, dest, options, progress=False)
        if left_out:
            notes.append(f"The copy cannot hold {listing(list(left_out))}.")
        for note in set(notes) - self._told:
            self._told.add(note)
            log.warning("%s", note)
        path = Path(os.fsdecode(written))
        return path.rename(path.with_name(_ODD.sub("_", path.name)))

    def _scored(self, numbers: dict[str, float]) -> Scored:
        if missing := [each.name for each in self.expectations if each.name not in numbers]:
            raise CkptdError(
                f"--expect needs {listing(missing)}, and the command's last line is no JSON object "
                "with such a number."
            )
        if odd := [name for name, value in numbers.items() if not math.isfinite(value)]:
            log.warning("Only finite numbers are scores, so %s is left out.", listing(odd))
        scores = {name: value for name, value in numbers.items() if name not in odd}
        require_scores(scores)
        shortfalls = (each.shortfall(numbers[each.name]) for each in self.expectations)
        return Scored(scores, ", and ".join(filter(None, shortfalls)))


def _numbers_in(output: bytes) -> dict[str, float]:
    """Return the numbers of the last line that is not blank, if that is a JSON object."""
    line = b"".join(output.strip().splitlines()[-1:]).strip()
    with contextlib.suppress(ValueError, RecursionError):
        if type(content := json.loads(line, parse_int=float)) is dict:
            return {name: value for name, value in content.items() if type(value) is float}
    if line.endswith(b"}"):
        log.warning("The last line is not JSON, so it gives no scores. Print json.dumps(scores).")
    return {}


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Yield a new folder, and remove those that killed evaluators have left. Each holds a lock."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_FOLDER}*/.lock"):
        with contextlib.suppress(OSError), lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_FOLDER, ignore_cleanup_errors=True) as folder,
        (new := Path(folder, ".new")).open("wb") as own,
    ):
        fcntl.flock(own, fcntl.LOCK_EX)
        new.rename(new.with_name(".lock"))  # only now may another evaluator try it
        yield Path(folder)


def _run(
    arguments: list[str], variables: dict[str, str], seconds: float | None
) -> tuple[str, bytes, bytes]:
    """Return what went wrong, if anything, and the ends of its output and of both its streams."""
    output, both = bytearray(), bytearray()
    with subprocess.Popen(_KEEPER, shell=True, stdin=subprocess.PIPE, process_group=0) as keeper:
        try:
            process = subprocess.Popen(
                arguments,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=keeper.pid,
            )
        except OSError as error:
            keeper.kill()
            raise CannotStart(f"Cannot run {arguments[0]}: {reason(error)}.") from None
        relays = [
            threading.Thread(target=_relay, args=each, daemon=True)
            for each in (
                (process.stdout, sys.stdout.fileno(), [output, both]),
                (process.stderr, sys.stderr.fileno(), [both]),
            )
        ]
        try:
            for relay in relays:
                relay.start()
            status = process.wait(seconds)
            how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
            problem = f"The command {how}." if status else ""
        except subprocess.TimeoutExpired:
            problem = f"The command took over {seconds:g} s."
        finally:  # nothing that it started may go on with a copy that is about to be removed
            os.killpg(keeper.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            os.killpg(keeper.pid, signal.SIGKILL)
            process.wait()
    for relay in relays:
        relay.join(_STOP_SECONDS)  # a process that has left the group may hold the pipe
    return problem, bytes(output), bytes(both)


def _relay(pipe: IO[bytes], descriptor: int, tails: list[bytearray]) -> None:
    with pipe:
        for data in iter(partial(os.read, pipe.fileno(), 1 << 16), b""):
            for tail in tails:
                tail += data
                del tail[:-_TAIL_BYTES]
            with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as ours:
                ours.write(data)
