"""A job from start to end: resume, run, restart, and sum up."""

import contextlib
import os
import shlex
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from ckptd.client.client import Client
from ckptd.job import placeholders
from ckptd.job.attempts import Attempts
from ckptd.job.command import Command
from ckptd.job.daemon import OwnDaemon
from ckptd.job.family import Family
from ckptd.job.hang import Hang
from ckptd.job.listed import Listing, size_of
from ckptd.job.names import RunName
from ckptd.job.plan import Plan
from ckptd.job.signals import Signals
from ckptd.job.verdicts import JobVerdicts
from ckptd.resume.known import UNANSWERED, Known, KnownToDaemon, KnownToStore
from ckptd.resume.sources import as_glob
from ckptd.store.attempts import Attempt
from ckptd.store.location import stores_of
from ckptd.types.errors import BadCheckpoint, CkptdError, Denied, NoMatch, Unavailable, reason
from ckptd.types.report import Status
from ckptd.types.text import human_size, listing, plural, shorten
from ckptd.v1.status import Busy
from ckptd.verify.offline import Checker

_BAD_SAVE, _COULD_NOT = 1, 2
_HUNG, _CANNOT_EXECUTE, _NOT_FOUND = 124, 126, 127  # as `timeout` and a shell give them
_RESTART_PATIENCE_SECONDS = 120  # for a daemon that is being started again
_TELL_SECONDS = 5
_MOST_CHARACTERS = 2000  # of a post's account of a rollback
_NO_ANSWER = "/ckptd-has-no-single-save-to-resume-from/see-its-message-on-stderr"


@dataclass(eq=False)
class Job:
    """Takes over the process's signals and children. Main thread only.

    Once the command runs, nothing that goes wrong with ckptd ends it or changes its status.
    """

    _plan: Plan
    _daemon: OwnDaemon | None
    _checker: Checker
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        plan = self._plan
        self._signals = Signals()
        self._family = Family(self._daemon.pid if self._daemon else lambda: None)
        as_admin = partial(self._client, plan.admin_token_file)  # to tag a former run
        self._attempts = Attempts(plan, as_admin, self._checker, self._note)
        self._names = [RunName(plan, self._checker, self._note, root) for root in plan.roots]
        self._remote = self._client() if plan.server else None
        self._verdicts = JobVerdicts(plan, self._client, self._checker, self._note)
        self._hang = Hang(plan, self._client)
        self._listing = Listing(plan, self._note)
        if self._daemon:
            self._daemon.on_listening = self._listing.listening
        self._posts = None
        if plan.webhook:
            from ckptd.job.posts import Posts  # its imports would slow every job's start

            self._posts = Posts(plan.webhook, plan, self._note)
        self._starts = 0
        self._attempt: Attempt | None = None  # the last that was begun
        self._is_hung = self._is_refused = False
        self._summary = ""

    def run(self) -> int:
        """The exit status."""
        status, why = _COULD_NOT, ""
        try:
            status = self._run_with_restarts()
            return status
        except Exception as error:
            status = _BAD_SAVE if isinstance(error, NoMatch | BadCheckpoint) else _COULD_NOT
            why = f"{reason(error).rstrip('.')}."
            if self._is_refused:
                self._post("refusal", f"The command is not started. {why}", status=status)
            raise
        finally:
            self._finish()
            self._tell_end(status, why)

    def _post(self, event: str, text: str, *, status: int | None = None) -> None:
        if self._posts:
            self._posts.tell(event, text, self._attempt, status, self._listing.entry.page)

    def _tell_end(self, status: int, why: str) -> None:
        state = "stopped" if self._signals.stop else "failed" if status else "finished"
        self._listing.end("refused" if self._is_refused else state, status)
        if self._attempt or not self._is_refused:
            words = f"It has {state}, with status {status}.", why, self._summary
            self._post("end", " ".join(filter(None, words)), status=status)
        with self._signals.interruptible():
            self._listing.wait()
            if self._posts:
                self._posts.close()

    def _server(self) -> str | None:
        return self._daemon.server() if self._daemon else self._plan.server

    def _client(self, token_file: str | None = None) -> Client | None:
        server = self._server()
        files = {**self._plan.credentials} | ({"token_file": token_file} if token_file else {})
        return Client(server, **files) if server else None  # type: ignore[arg-type]

    def _start(self) -> None:
        if self._daemon:
            for name in self._names:
                name.claim()
            self._daemon.start()
            if page := self._listing.entry.page:
                self._note(
                    f"Watching {self._plan.directory}. The status page is at {page}, "
                    f"and clients take --server {self._server()}."
                )
        elif self._remote:
            try:  # no such save exists, and the refusal says whether one would be judged
                self._remote.wait(os.path.join(self._plan.directory, "ckptd-probe.pt"), 0)
            except CkptdError as error:
                if isinstance(error, NoMatch) and "not in a watched directory" in str(error):
                    self._note(
                        f"{self._plan.server} does not watch {self._plan.directory}, "
                        "so saves go unchecked."
                    )

    def _run_with_restarts(self) -> int:
        plan, signals, status = self._plan, self._signals, None
        while not signals.stop:
            attempt, self._is_refused = None, True  # if this raises
            with signals.interruptible():
                attempt = self._prepare()
            self._is_refused = False
            signals.waiting.clear()  # a command that is starting has no handlers for them yet
            if signals.stop or attempt is None:
                break
            try:
                command = self._spawn(attempt)
            except OSError as error:
                self._note(why := f"Cannot run {plan.command[0]}: {reason(error)}.")
                status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
                self._post("crash", why, status=status)
                self._attempts.end(attempt, status, None, 0)
                return status
            status = self._see_through(command)
            bad = self._verdicts.bad if plan.stop_on_bad else None
            with signals.interruptible():
                good_saves = sum(save.status is Status.VALID for save in self._verdicts.saves())
                bad_since = bad.saved_at if bad else None
                self._attempts.end(attempt, status, bad_since, good_saves, self._verdicts.searched)
                self._tell_server(attempt)
            if status == 0 or signals.stop or self._starts > plan.restarts:
                return status
            why = "The command hung." if self._is_hung else _failure(status)
            why = "A save was bad." if bad else why
            self._note(words := f"{why} This is restart {self._starts} of {plan.restarts}.")
            self._post("restart", words, status=status)
        return 128 + (signals.stop or 0) if status is None else status

    def _prepare(self) -> Attempt:
        self._attempts.resume.copies.clean_up()
        attempt = self._attempts.next()
        if not self._starts:
            self._verdicts.ignore_present()
            self._start()
        with contextlib.ExitStack() as stack:
            attempt = self._attempts.begin(attempt, lambda: self._known(stack))
        self._attempt = attempt
        if changes := self._attempts.resume.rollback.changes:
            start = (
                f"resumes from {attempt.resumed_from}" if attempt.resumed_from else "starts anew"
            )
            self._post("rollback", f"It {start}. {shorten(' '.join(changes), _MOST_CHARACTERS)}")
            changes.clear()
        self._tell_server(attempt)
        self._verdicts.begin()
        if attempt.doubt:
            self._note(f"The command is left to choose its own save. {attempt.doubt}")
        elif not attempt.resumed_from:
            self._note("There is no save to resume from yet.")
        elif placeholders.has_placeholder(self._plan.command):
            self._note(f"Resuming from {attempt.resumed_from}.")
        else:
            self._note(
                f"The newest good save is {attempt.resumed_from}. The command has no {{latest}}, "
                "so it must find that itself, or read CKPTD_LATEST."
            )
        return attempt

    def _tell_server(self, attempt: Attempt) -> None:
        """Say that an attempt has begun or ended. A daemon of the job's own reads the store."""
        fields = {"attempt": attempt.number, "began": attempt.began, "ended": attempt.ended}
        for directory in self._plan.directories:
            try:
                if self._remote:
                    self._remote._tell_attempt(directory, self._plan.job, _TELL_SECONDS, **fields)
            except CkptdError as error:
                if not (attempt.ended or isinstance(error, NoMatch)):
                    self._note(f"{self._plan.server} will not know this attempt's saves. {error}")

    def _known(self, stack: contextlib.ExitStack) -> list[Known]:
        """Ask each store and daemon that may know of a save, and refuse if one is out of reach."""
        plan = self._plan
        stores = dict.fromkeys([plan.store, *stores_of(plan.directory)])
        pairs = product(stores, map(as_glob, plan.directories))
        known: list[Known] = [KnownToStore(store, where) for store, where in pairs]
        give_up_at = time.monotonic() + (_RESTART_PATIENCE_SECONDS if self._starts else 0)
        while plan.server or plan.has_peers:
            try:
                if (client := self._client()) is None:
                    raise Unavailable("This job's daemon is not running.")
                stack.enter_context(client)
                if agreement := self._attempts.resume.agreement:
                    agreement.await_nodes(client)
                ask = partial(KnownToDaemon, client, is_directory=True, to_resume=True)
                return [*known, *map(ask, plan.directories)]
            except (*UNANSWERED, Busy) as error:
                if isinstance(error, Denied) or time.monotonic() > give_up_at:
                    flags = "--server" if plan.server else "--remote and --etcd"
                    raise CkptdError(
                        f"A newer save or a rejection may be out of reach. {error} Start the job "
                        f"again later, or without {flags} to go by what is here."
                    ) from None
                time.sleep(1)
        return known

    def _spawn(self, attempt: Attempt) -> Command:
        path = attempt.resumed_from
        values = {"{latest}": path, "{step}": attempt.step, "{name}": attempt.save}
        arguments = placeholders.filled(self._plan.command, values if path else None)
        dropped = Counter(self._plan.command) - Counter(arguments)
        if not path and any("{step}" in word or "{name}" in word for word in dropped):
            self._note(
                f"Leaving out {shlex.join(dropped)}. Write {{{{step}}}} for the word itself."
            )
        ours = {
            "CKPTD_SERVER": self._server(),
            "CKPTD_LATEST": _NO_ANSWER if attempt.doubt else path,
        }
        ours |= {f"CKPTD_{key.upper()}": file for key, file in self._plan.credentials.items()}
        variables = {k: v for k, v in {**self._plan.variables, **ours}.items() if v is not None}
        command = Command(arguments, variables, self._signals)
        self._attempts.turns.started(command.group)
        self._listing.started(command.group)
        self._starts += 1
        return command

    def _must_end(self) -> bool:
        if bad := self._plan.stop_on_bad and self._verdicts.bad:
            self._note(f"Ending the command, since {bad.name} is {bad.status}.")
        elif self._hang.is_hung:
            self._is_hung, quiet = True, f"has not saved for {self._plan.hang_seconds:g} s"
            self._note(f"Ending the command, since it {quiet}.")
            self._post("crash", f"The command {quiet}, and is ended as hung.", status=_HUNG)
        return bool(bad) or self._is_hung

    def _see_through(self, command: Command) -> int:
        """Wait for the command, for what it leaves behind, and for its last verdicts."""
        signals, self._is_hung = self._signals, False
        with self._hang.watching():
            status = command.wait(self._must_end, self._family)
        was_stopped = bool(signals.stop)
        if status and not (command.was_ended or was_stopped):
            self._post("crash", _failure(status), status=status)
        with signals.interruptible():
            if status or command.was_ended or was_stopped:
                self._end_leftovers(command)
            if self._plan.stop_on_bad:
                self._family.wait(self._plan.grace_seconds)
            self._family.await_saves()
            if self._plan.stop_on_bad or not self._family.left():  # or one may still be saving
                self._await_verdicts(has_ended_well=not (status or was_stopped))
        if command.was_ended:
            return _HUNG if self._is_hung else _BAD_SAVE
        if status or was_stopped or not self._plan.stop_on_bad:
            return status
        if self._verdicts.bad and self._starts <= self._plan.restarts:
            with signals.interruptible():
                self._end_leftovers(command)
                self._family.await_saves()
        if self._verdicts.unjudged and not self._verdicts.bad:
            raise CkptdError("The command has succeeded, but not all of its saves could be judged.")
        return _BAD_SAVE if self._verdicts.bad else 0

    def _end_leftovers(self, command: Command) -> None:
        """They would hold the GPUs, and go on saving beside the next run."""
        if not (left := self._family.left()):
            return
        self._note(f"Ending {plural(len(left), 'leftover')} of the command's processes.")
        is_signalled = command.was_ended or self._signals.stop
        self._family.ask_to_end(signalled_group=command.group if is_signalled else None)
        if not self._signals.stop:  # after a stop, one may be making a long last save
            self._family.kill()
        if left := self._family.left():
            self._note(f"Processes {listing([str(p.pid) for p in left])} are still running.")

    def _await_verdicts(self, *, has_ended_well: bool) -> None:
        """A crash or a preemption waits for no score."""
        try:
            self._verdicts.await_last()
            is_at_stake = has_ended_well or (self._verdicts.bad and not self._signals.stop)
            if self._plan.stop_on_bad and is_at_stake:
                self._verdicts.await_scores()
        except Exception as error:  # whatever it is, the status stays the command's
            self._note(f"The last verdict is not waited for. {reason(error)}")

    def _finish(self) -> None:
        if self._daemon:
            with self._signals.interruptible():
                self._daemon.stop(self._plan.grace_seconds)
            self._daemon.kill()
        self._verdicts.close()
        with self._signals.interruptible():
            self._attempts.resume.copies.clean_up()
            for name in self._names:
                name.release()
            if self._starts:
                self._verdicts.poll()
                self._sum_up()
        self._attempts.turns.close()
        if self._remote:
            self._remote.close()

    def _sum_up(self) -> None:
        saves = self._verdicts.saves()
        counts = Counter(report.status for report in saves)
        kinds = ", ".join(f"{count} {status}" for status, count in counts.items())
        text = (
            f"{plural(len(saves), 'save')} judged: {kinds}" if saves else "No new save was judged"
        )
        if self._verdicts.may_lack_some():
            text = f"At least {text}"
        if self._starts > 1:
            text += f", with {plural(self._starts - 1, 'restart')}"
        valid = self._verdicts.last_valid()
        self._summary = f"{text}. The last valid one is {valid.name}." if valid else f"{text}."
        self._note(self._summary)
        if self._daemon and self._daemon.grpc:
            for warning in list(self._daemon.warnings):
                self._note(f"The daemon warned: {warning}")
            size = human_size(size_of(self._plan.store))
            self._note(f"The mirrors and the daemon's log are in {self._plan.store} ({size}).")


def _failure(status: int) -> str:
    return f"The command failed with status {status}."
