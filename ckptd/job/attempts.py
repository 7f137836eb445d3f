"""A job's attempts: each is led or joined, recorded, and given its save."""

import contextlib
import getpass
import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.client.client import Client
from ckptd.job.facts import Facts
from ckptd.job.links import is_for_saves, named_for_saves
from ckptd.job.placeholders import has_placeholder
from ckptd.job.plan import Plan
from ckptd.job.resume import Resume
from ckptd.job.turns import Turns
from ckptd.layouts.candidates import STORE_SUFFIX
from ckptd.resume.known import Known
from ckptd.resume.sources import as_glob, search
from ckptd.store import attempts
from ckptd.store.attempts import Attempt
from ckptd.store.marks import FORMER_RUN
from ckptd.store.record import Record
from ckptd.types.errors import AmbiguousRef, CkptdError, reason
from ckptd.verify.offline import Checker, Found

_GIT_SECONDS = 5


@dataclass(eq=False)
class Attempts:
    """Owns the attempts that this process leads. Main thread only."""

    _plan: Plan
    _new_client: Callable[[], Client | None]  # of the daemon, if it is there
    _checker: Checker
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        plan = self._plan
        self._folder = attempts.folder_of(plan.store, plan.directory)
        running = attempts.folder_of(plan.usual_store, plan.directory) / "running"
        targets = (os.path.realpath(link) for link in plan.linked if is_for_saves(link))
        shared = [attempts.folder_of(Path(t + STORE_SUFFIX), t) / "running" for t in targets]
        self.turns = Turns(self._folder, [running, *shared], plan.directory, plan.job, self._note)
        self.resume = Resume(plan, self._new_client, self._checker, self._note)
        self._led: dict[int, Attempt] = {}  # as they are, whether or not the store took them
        self._has_begun = self._is_unrecorded = False

    def next(self) -> Attempt:
        """Wait for this job's turn. The attempt has begun already if another node leads it."""
        try:
            return self.turns.take()
        except OSError as error:
            self._tell_unrecorded(error)
            return Attempt(number=max((a.number for a in self._earlier()), default=0) + 1)

    def begin(self, attempt: Attempt, known: Callable[[], Sequence[Known]]) -> Attempt:
        """Choose the save and make the directory ready, unless another node has."""
        if not attempt.began:
            facts = self._facts_now = self._facts(attempt)
            attempt = self._led[attempt.number] = self._new(attempt.number, facts)
            try:
                ended = self.resume.prepare(attempt, facts, known(), lambda: self._write(attempt))
                self._keep(ended, f"{FORMER_RUN}{attempt.number}")
            except AmbiguousRef as error:
                is_ordered = facts.start or facts.is_fresh or facts.bad_since
                if is_ordered or has_placeholder(self._plan.command):
                    raise
                attempt.doubt, attempt.folders = str(error), facts.folders(facts.sources)
            attempt.began = time.time()
            self._write(attempt)
        self._has_begun = True
        return attempt

    def _keep(self, ended: Sequence[Record], tag: str) -> None:
        """Tag a former run's last good saves. That keeps them, and ends comparisons with them."""
        for record in ended:
            try:
                if client := self._new_client():
                    with client:
                        client.tag(f"{record.name}@{record.version}", tag)
                    self._note(f"This is a new run. The old one's {record.name} is tagged {tag}.")
            except CkptdError as error:
                self._note(f"This is a new run, and the old one's mirror may not be kept. {error}")

    def end(
        self,
        attempt: Attempt,
        status: int,
        bad_since: float | None,
        good_saves: int,
        searched: Mapping[str, Found] | None = None,
    ) -> None:
        if self._led.get(attempt.number) is attempt:
            attempt.ended, attempt.status, attempt.bad_since = time.time(), status, bad_since
            attempt.good_saves = good_saves
            self._write(attempt)
            with contextlib.suppress(OSError, CkptdError):
                places = map(as_glob, [self._plan.directory, *self._facts_now.links.values()])
                saves = (
                    s
                    for where in places
                    for s in search(where, self._checker, lambda _: None, searched)
                )
                attempt.left = sorted({self._facts_now.relative(save.name) for save in saves})
                self._write(attempt)
        self.turns.ended()

    def _earlier(self) -> list[Attempt]:
        stored = {attempt.number: attempt for attempt in attempts.read_attempts(self._folder)}
        return [attempt for _, attempt in sorted((stored | self._led).items())]

    def _facts(self, attempt: Attempt) -> Facts:
        plan, earlier = self._plan, [a for a in self._earlier() if a.number < attempt.number]
        last = next((each for each in reversed(earlier) if each.began), None)
        own = [each for each in earlier if each.began and each.job == plan.job]
        # In an interactive allocation, one job id covers all that a user starts by hand.
        is_requeued = bool(own) and (plan.requeues is None or plan.requeues != own[-1].requeues)
        is_first = not (self._has_begun or is_requeued)
        is_same_job = self._has_begun or (is_requeued and own[-1] is last)
        if is_requeued and not self._has_begun and (plan.start or plan.is_fresh):
            self._note(f"Job {plan.job} has begun before, so --from and --fresh no longer hold.")
        # The cluster vouches for a node that has had no save. A name does for a disk that may have
        # been lost, but one that still holds the store was not.
        is_new_node = plan.is_node_local and (last is None or last.left == [])
        is_same_disk = last and self._folder.name == attempts.BESIDE and not plan.may_lose_store
        is_named = plan.name and (plan.has_peers or plan.server) and not is_same_disk
        linked = [*plan.linked, *named_for_saves(plan.directory)]
        return Facts(
            top=os.path.realpath(plan.directory),
            links={os.path.realpath(link): link for link in linked},
            earlier=earlier,
            is_same_job=is_same_job,
            is_named=bool(is_named) or is_new_node,
            is_fresh=plan.is_fresh and is_first,
            start=plan.start if is_first else None,
        )

    def _new(self, number: int, facts: Facts) -> Attempt:
        plan = self._plan
        attempt = Attempt(number=number, directory=plan.directory, host=socket.gethostname())
        attempt.linked = [os.path.realpath(link) for link in plan.linked]
        with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
            attempt.user = getpass.getuser()
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            git = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
            done = subprocess.run(git, capture_output=True, text=True, timeout=_GIT_SECONDS)
            attempt.commit = done.stdout.strip()
        facts.remember(attempt)
        return replace(attempt, job=plan.job, requeues=plan.requeues or 0)

    def _write(self, attempt: Attempt) -> None:
        try:
            attempts.write(self._folder, attempt)
        except OSError as error:
            self._tell_unrecorded(error)

    def _tell_unrecorded(self, error: OSError) -> None:
        if not self._is_unrecorded:
            self._note(
                f"This job cannot be recorded in {self._plan.store}: {reason(error)}. Training "
                "goes on, but a second job in the directory may not be refused."
            )
        self._is_unrecorded = True
