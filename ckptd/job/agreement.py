"""One save for all the nodes of a job under --node-local, which share no file system.

A node that is alone knows too little: the other shares of its saves are out of reach, and if it has
lost its disk, it knows of no save at all. So each node first waits for as many daemons as the run's
last start had. The first to choose then leaves a *decision* in etcd. The others follow that, since
a verdict that comes in between would have them choose otherwise.

A node follows a decision if that is of its own job, it has not followed it before, and no good save
has been written since. Otherwise it makes the next one.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ckptd.client.client import Client
from ckptd.job.facts import Facts
from ckptd.job.plan import Plan
from ckptd.resume.candidate import Candidate
from ckptd.resume.choose import Choice
from ckptd.resume.known import Known, KnownToDaemon
from ckptd.store.record import Record
from ckptd.types.errors import CkptdError, reason
from ckptd.types.report import Status
from ckptd.verify.offline import Checker

NODES_SECONDS = 300.0  # for the job's other nodes to start
SHARES_SECONDS = 20.0  # for the daemons to find each other's shares, once all have
_POLL_SECONDS, _CONNECT_SECONDS = 0.5, 2
_JUDGED_FIRST = 3  # of the newest directories that this node has


class Decision(NamedTuple):
    """What one start of a job resumes from."""

    id: str
    job: str
    requeues: int
    at: float
    nodes: int  # whose daemons were running
    name: str | None  # of the save, below the directory. None to start afresh
    version: str | None  # None if the node that chose it had no stored verdict on it


class Board(NamedTuple):
    """What etcd holds for a run."""

    decision: Decision | None
    revision: int  # of the decision's key
    followed: dict[str, str]  # by node: its last decision's id, and how many nodes it saw

    @property
    def followers(self) -> set[str]:
        last = self.decision.id if self.decision else None
        return {node for node, told in self.followed.items() if told.partition(" ")[0] == last}

    @property
    def nodes(self) -> int:
        """How many ran at once. A node that was replaced has followed twice."""
        seen = (self.followed[node].partition(" ")[2] for node in self.followers)
        counts = [int(count) for count in seen if count.isdecimal()]
        return max([self.decision.nodes, *counts]) if self.decision else 0


class Agreement:
    """Owns this node's key. Main thread only. Call `await_nodes` before each `choose`."""

    def __init__(self, plan: Plan, checker: Checker, note: Callable[[str], None]) -> None:
        from ckptd.cluster import etcd_keys, keys  # other jobs need no HTTP library

        assert plan.etcd
        self._plan, self._checker, self._note = plan, checker, note
        self._etcd, self._span = etcd_keys.EtcdKeys(plan.etcd), keys.resumes(plan.run_name)
        self._key, self._followers = f"{self._span.start}decision", f"{self._span.start}nodes/"
        self._node, self._running, self._absence = "", set[str](), ""

    @classmethod
    def of(cls, plan: Plan, checker: Checker, note: Callable[[str], None]) -> Agreement | None:
        return cls(plan, checker, note) if plan.is_node_local and plan.etcd else None

    # Waiting.

    def await_nodes(self, client: Client) -> None:
        """Wait for the other nodes' daemons, and then until the newest save can be had."""
        try:
            self._node = (self._plan.store / "node").read_text().strip()
        except OSError as error:
            raise CkptdError(
                f"Cannot read the store {self._plan.store}: {reason(error)}."
            ) from None
        give_up_at, has_told, self._absence = time.monotonic() + NODES_SECONDS, False, ""
        while True:
            known, board = self._ask(client), self._read()
            self._running = self._running_nodes(client) | {self._node}
            if self._plan.is_fresh and not self._has_begun(board):
                return
            wholes = (record for record in _newest_first([known]) if record.is_good)
            expected = board.nodes or next((len(r.shares) for r in wholes if r.shares), 1)
            if len(self._running) >= expected:
                break
            if len(board.followers) < expected and self._can_follow(board, known):
                return  # the nodes that are missing are not needed, and may have finished
            count = f"{len(self._running)} of the {expected} nodes that this run last had"
            if time.monotonic() > give_up_at:
                self._absence = f"Only {count} have started."
                break
            if not has_told:
                self._note(f"Waiting for the job's other nodes: {count} have started.")
            has_told = True
            time.sleep(_POLL_SECONDS)
        self._await_shares(client)

    def _ask(self, client: Client) -> Known:
        return KnownToDaemon(client, self._plan.directory, is_directory=True, to_resume=True)

    def _running_nodes(self, client: Client) -> set[str]:
        """A daemon that was killed stays a member until its lease ends, so each is called."""
        nodes = [node for node in client.nodes() if self._plan.run_name in node.roots]
        with ThreadPoolExecutor(16) as pool:
            answers = pool.map(_is_listening, (node.address for node in nodes))
            return {node.id for node, is_up in zip(nodes, answers, strict=True) if is_up}

    def _await_shares(self, client: Client) -> None:
        """A share can look whole by itself, so those that the store has not seen are judged."""
        known, give_up_at = self._ask(client), time.monotonic() + SHARES_SECONDS
        if os.path.isdir(self._plan.directory):
            saves = self._checker.find(self._plan.directory, lambda _: None).checkpoints
            saves.sort(key=lambda save: save.stamp.mtime_ns, reverse=True)
            for save in [save for save in saves if save.is_directory][:_JUDGED_FIRST]:
                if save.name not in known.paths.values():
                    with contextlib.suppress(CkptdError):
                        client.wait(save.path, NODES_SECONDS)
        while time.monotonic() < give_up_at:
            known = self._ask(client)
            records = (r for r in _newest_first([known]) if r.is_good or r.is_open_share)
            newest = next(records, None)
            if newest is None or (newest.is_good and known.copy_of(newest)):
                return
            if self._can_follow(self._read(), known):
                return
            time.sleep(_POLL_SECONDS)

    def _can_follow(self, board: Board, known: Known) -> bool:
        decision = self._standing(board, [known])
        return decision is not None and any(
            record.version == decision.version and known.copy_of(record) for record in known.paths
        )

    # Choosing.

    def choose(self, own: Callable[[], Choice], facts: Facts, known: Sequence[Known]) -> Choice:
        """Return the job's choice. `own` makes the one that this node would make by itself."""
        board, choice = self._read(), None
        if self._has_begun(board) and not self._standing(board, known):
            facts.continue_job()  # a node with a new disk has no other record of that
        try:
            choice = own()
        except CkptdError:
            if not self._standing(board := self._read(), known):
                raise
        while not (decision := self._standing(board, known)):
            decision = self._decision(choice := choice or own(), facts, known)
            value = json.dumps(decision._asdict()).encode()
            if self._etcd.put(self._key, value, unchanged_since=board.revision):
                for node in board.followed.keys() - self._running:
                    self._etcd.put(self._followers + node, None)
                break
            board = self._read()
        choice = self._following(decision, choice, own, facts)
        self._etcd.put(self._followers + self._node, f"{decision.id} {len(self._running)}".encode())
        return choice

    def _decision(self, choice: Choice, facts: Facts, known: Sequence[Known]) -> Decision:
        """Refuse to go back, or to start afresh, only because another node's share is missing."""
        best, plan = choice.best, self._plan
        spread = [r for r in _newest_first(known) if r.is_good and r.shares]
        is_lost = spread and not any(
            each.copy_of(spread[0]) for each in known if spread[0] in each.paths
        )
        is_in_doubt = (is_lost or not best) if self._absence else (is_lost and not best)
        if is_in_doubt and not (facts.is_fresh or facts.start):
            lack = f"No node has one of the shares of {spread[0].name}." if is_lost else ""
            raise CkptdError(
                f"{self._absence} {lack}".strip() + " Start the job on all of its nodes, or add "
                "--from STEP for an earlier save, or --fresh to start anew, with a new --job."
            )
        name, version = (facts.below(best), _version(best)) if best else (None, None)
        job = uuid.uuid4().hex, plan.job, plan.requeues or 0
        return Decision(*job, time.time(), len(self._running), name, version)

    def _following(
        self, decision: Decision, choice: Choice | None, own: Callable[[], Choice], facts: Facts
    ) -> Choice:
        """Another node's choice is an order to this one, as --from is."""

        def is_chosen(each: Candidate) -> bool:
            is_version = not decision.version or _version(each) in (None, decision.version)
            return facts.below(each) == decision.name and is_version

        if choice and (is_chosen(choice.best) if choice.best else decision.name is None):
            return choice
        if decision.name is None:
            if choice and choice.best:
                raise CkptdError(
                    f"Another node of job {decision.job} has started afresh, but this one would "
                    f"resume from {choice.best.save.name}. Start the job again on all its nodes."
                )
            return Choice()
        path, why = os.path.realpath(f"{self._plan.directory}/{decision.name}"), ""
        pin = f"@{decision.version}" if decision.version else ""
        facts.start_from(("." if decision.name == "." else path) + pin)
        try:
            if (choice := own()).best and any(map(is_chosen, [choice.best, *choice.fellows])):
                self._note(f"Another node of this job has chosen {decision.name}.")
                return choice
        except CkptdError as error:
            why = f" {error}"
        raise CkptdError(
            f"Another node of job {decision.job} resumes from {decision.name}, which this one "
            f"cannot get.{why} Start the job again on all its nodes."
        )

    # What etcd holds.

    def _read(self) -> Board:
        decision, revision, followed = None, 0, {}
        for key, value, modified in self._etcd.within(self._span):
            if key == self._key:
                revision = modified
                with contextlib.suppress(ValueError, TypeError):
                    decision = Decision(**json.loads(value or b""))
            else:
                followed[key.removeprefix(self._followers)] = os.fsdecode(value or b"")
        return Board(decision, revision, followed)

    def _has_begun(self, board: Board) -> bool:
        """Whether this job has started before. In an interactive allocation, one id covers many."""
        last, requeues = board.decision, self._plan.requeues
        is_same = last is not None and last.job == self._plan.job
        return bool(last and is_same and (requeues is None or requeues > last.requeues))

    def _standing(self, board: Board, known: Sequence[Known]) -> Decision | None:
        """Return the last decision, if this node is to follow it."""
        decision, job = board.decision, (self._plan.job, self._plan.requeues or 0)
        if (
            not decision
            or (decision.job, decision.requeues) != job
            or self._node in board.followers
        ):
            return None
        if self._absence and len(board.followers) >= decision.nodes:
            return None  # it is of an earlier start, and the missing nodes may know of later saves
        records = _newest_first(known)
        is_old = any(r.is_good and (r.report.saved_at or 0) > decision.at for r in records)
        is_rejected = any(r.is_rejected and r.version == decision.version for r in records)
        return None if is_old or is_rejected else decision


def _newest_first(known: Sequence[Known]) -> list[Record]:
    """List the saves that the daemon knows. It speaks for the store too."""
    records = (r for each in known if isinstance(each, KnownToDaemon) for r in each.paths)
    return sorted(records, key=lambda record: record.rank, reverse=True)


def _version(candidate: Candidate) -> str | None:
    record = candidate.record
    return record.version if record and record.report.status is not Status.PARTIAL else None


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, ValueError):
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        return True
    return False
