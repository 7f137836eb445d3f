"""`ckptd.Guard`: a trainer waits for each save's verdict, and acts on it.

Whatever goes wrong with ckptd, training goes on.
"""

import itertools
import logging
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from ckptd.client.client import Client
from ckptd.saving.outcomes import Outcome, watch
from ckptd.system.process import Worker, WorkerFailed
from ckptd.system.secrets import FilePath
from ckptd.types.errors import BadCheckpoint, CkptdError
from ckptd.types.findings import saving_again_may_help
from ckptd.types.report import Report, Status
from ckptd.types.text import printable

Step = Literal["go on", "again", "stop"]

_LOOK_SECONDS = 2  # after which a save that has no verdict is looked for again

log = logging.getLogger("ckptd")


class Guard:
    """Waits for each save's verdict, and acts on a bad one.

    `on_bad` is "retry" (save again if that may help, up to `retries` times, then go on), "stop"
    (raise `BadCheckpoint`) or "warn". Other keywords are those of `Client`.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        on_bad: Literal["retry", "stop", "warn"] = "retry",
        retries: int = 2,
        timeout: float = 300,
        **options: Any,
    ) -> None:
        if on_bad not in ("retry", "stop", "warn"):
            raise ValueError(f"on_bad is 'retry', 'stop' or 'warn', not {on_bad!r}.")
        Client(server, **options)  # wrong arguments are refused before training starts
        # Not that client, since callbacks are pickled. The trainer may change its directory.
        files = {k: v for k, v in options.items() if k != "local" and v and v != "system"}
        options |= {key: Path(path).expanduser().absolute() for key, path in files.items()}
        self._server, self._options = server, options
        self._on_bad, self._retries, self._timeout = on_bad, retries, timeout
        self._has_warned = False

    def save(self, write: Any, path: FilePath) -> Any:
        """Call `write`, which saves to `path`, and return the last verdict, if any came.

        Given the state itself, or a `write` that returns the future of a `ckptd.save`, it does not
        wait. It then returns a future of the verdict, and "stop" raises at the next save.
        """
        if not callable(write) or hasattr(write, "state_dict"):
            from ckptd.saving.saver import save

            write = partial(save, write, path)
        for attempt in itertools.count():
            if isinstance(landing := write(), Outcome):
                return self._judge_later(landing)
            step, report, complaint = self._judge(path, attempt)
            if step == "stop":
                raise BadCheckpoint(complaint)
            if step == "go on":
                break
        return report

    def _judge_later(self, landing: Outcome[Path | None]) -> Outcome[Report | None]:
        """The state has moved on by the time of the verdict, so it is not saved again."""

        def judge() -> None:
            waited_seconds = time.monotonic() - asked_at  # for the verdicts before it
            try:
                path = os.fsdecode(landing.result() or "")
                answer = _ask_apart(
                    waited_seconds, self._server, self._options, path, self._timeout
                )
                step, report, complaint = self._decide(answer, may_retry=False)
                if step == "stop":
                    raise BadCheckpoint(complaint)
                verdict.set_result(report)
            except Exception as error:
                verdict.set_exception(error)

        verdict, asked_at = Outcome[Report | None](), time.monotonic()
        landing.hand_over()
        try:
            _apart(os.getpid())[0].submit(judge)
        except RuntimeError:  # the interpreter is exiting
            judge()
        watch(verdict)
        return verdict

    def _judge(self, path: FilePath, attempt: int) -> tuple[Step, Report | None, str]:
        """Wait for a save's verdict, and decide by it."""
        answer = ask(self._server, self._options, os.fsdecode(path), self._timeout)
        return self._decide(answer, may_retry=self._on_bad == "retry" and attempt < self._retries)

    def _decide(self, report: Report | str, *, may_retry: bool) -> tuple[Step, Report | None, str]:
        """Given a verdict or why there is none, return what to do, the report and the complaint."""
        if isinstance(report, str):
            self._warn_once(report)
            return "go on", None, ""
        if report.status is Status.UNREADABLE:  # that says nothing about the save
            self._warn_once(f"ckptd cannot read {report.name}. {report.findings[0].message}")
            return "go on", report, ""
        self._has_warned = False
        if report.status not in (Status.INVALID, Status.SUSPECT):
            return "go on", report, ""
        first = report.findings[0]
        complaint = printable(f"{report.name} is {report.status}: {first.code}: {first.message}")
        step: Step = "stop" if self._on_bad == "stop" else "go on"
        if may_retry and saving_again_may_help(report.findings):
            step = "again"
        log.warning("%s %s", complaint, "Saving again." if step == "again" else first.hint)
        return step, report, complaint

    def _warn_once(self, why: str) -> None:
        if why and not self._has_warned:
            log.warning("Training goes on with its saves unchecked. %s", printable(why))
            self._has_warned = True


def ask(server: str | None, options: dict[str, Any], path: str, timeout: float) -> Report | str:
    """Return a save's verdict, or why there is none."""
    if not os.path.exists(path):
        return f"There is nothing at {path}."
    try:
        # No channel stays open between saves, since data loaders fork.
        with Client(server, **options) as client:
            return client.wait(path, timeout)
    except CkptdError as error:
        return str(error)


def ask_while_there(
    waited_seconds: float, server: str | None, options: dict[str, Any], path: str, timeout: float
) -> Report | str:
    """As `ask`, for a save that rotation may remove meanwhile. The reason is then empty."""
    give_up_at = time.monotonic() + max(timeout - waited_seconds, min(timeout, _LOOK_SECONDS))
    while os.path.exists(path):
        seconds = min(_LOOK_SECONDS, give_up_at - (began := time.monotonic()))
        if seconds <= 0:
            return f"{path} had no verdict within {timeout:g} s."
        answer = ask(server, options, path, seconds)
        if isinstance(answer, Report) or (
            time.monotonic() - began < seconds and os.path.exists(path)
        ):
            return answer
    return ""


def _ask_apart(*arguments: Any) -> Report | str:
    """Ask in another process, since a loader may fork meanwhile, which gRPC does not bear."""
    try:
        worker = _apart(os.getpid())[1]
        answer: Report | str = worker.call(
            "ask_while_there", *arguments, seconds=math.inf, memory_bytes=0
        )
    except WorkerFailed as failure:
        return f"The process that asks the daemon {failure}."
    return answer


@cache
def _apart(pid: int) -> tuple[ThreadPoolExecutor, Worker]:
    """A process's thread that waits for verdicts, and the worker that it asks through."""
    return ThreadPoolExecutor(1, "ckptd-guard"), Worker(__name__, math.inf)
