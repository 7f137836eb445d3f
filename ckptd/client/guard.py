"""`ckptd.Guard`: a trainer waits for each save's verdict, and acts on it.

Whatever goes wrong with ckptd, training goes on.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ckptd.client.client import Client
from ckptd.system.secrets import FilePath
from ckptd.types.errors import BadCheckpoint, CkptdError
from ckptd.types.findings import saving_again_may_help
from ckptd.types.report import Report, Status
from ckptd.types.text import printable

Step = Literal["go on", "again", "stop"]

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

    def save(self, write: Callable[[], object], path: FilePath) -> Report | None:
        """Call `write`, which saves to `path`. Returns the last verdict, if any came."""
        attempt = 0
        while True:
            write()
            step, report, complaint = self._judge(path, attempt)
            if step == "stop":
                raise BadCheckpoint(complaint)
            if step == "go on":
                return report
            attempt += 1

    def _judge(self, path: FilePath, attempt: int) -> tuple[Step, Report | None, str]:
        """Wait for a save's verdict. Returns what to do next, the report, and the complaint."""
        try:
            if not os.path.exists(path):
                raise CkptdError(f"There is nothing at {os.fsdecode(path)}.")
            # No channel stays open between saves, since data loaders fork.
            with Client(self._server, **self._options) as client:
                report = client.wait(path, self._timeout)
        except CkptdError as error:
            self._warn_once(str(error))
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
        may_retry = self._on_bad == "retry" and attempt < self._retries
        if may_retry and saving_again_may_help(report.findings):
            step = "again"
        log.warning("%s %s", complaint, "Saving again." if step == "again" else first.hint)
        return step, report, complaint

    def _warn_once(self, why: str) -> None:
        if not self._has_warned:
            log.warning("Training goes on with its saves unchecked. %s", printable(why))
        self._has_warned = True
