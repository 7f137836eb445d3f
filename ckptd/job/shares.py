"""Putting in place a save that is spread over nodes: this node's share of it, or else the whole.

A share is enough where each rank reads back just what its node wrote, and the nodes are the ones
that wrote the save. On other nodes the ranks may lie otherwise.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ckptd.client import rank_files, share
from ckptd.client.client import Client
from ckptd.job.leaving import step_of
from ckptd.job.rollback import Rollback
from ckptd.layouts import names
from ckptd.resume.candidate import Candidate
from ckptd.store import disk
from ckptd.store.record import Record
from ckptd.store.share import restored_ns
from ckptd.types.errors import CkptdError
from ckptd.types.report import Status
from ckptd.verify.offline import Checker

_NODE_MISSING = "It is spread over nodes, and one of its shares is on none that is running."


@dataclass(eq=False)
class Shares:
    """Main thread only, and only while no command runs in the directory."""

    _store: Path
    _new_client: Callable[[], Client | None]
    _checker: Checker
    _rollback: Rollback

    def adjust(self, candidates: list[Candidate]) -> list[Candidate]:
        """Leave a spread save to its copy, since one node's files say nothing of the whole.

        One with no copy, as after a full store, may be used where it lies if its nodes are there.
        """
        offered = {c.save.name for c in candidates if c.holder is not None and not c.objection}
        adjusted = []
        for each in candidates:
            record = each.record
            if not (record and record.shares and each.holder is None) or each.objection:
                adjusted.append(each)
            elif each.save.name not in offered:
                is_there = self._has_its_nodes(record)
                adjusted.append(each if is_there else each._replace(lack=_NODE_MISSING))
        return adjusted

    def put_in_place(self, save: Candidate, path: Path, whole: Callable[[Path], object]) -> bool:
        """See that the save's path holds what this node's ranks read. False if it must not.

        That is so where they need the whole, under a name that is saved over: the other nodes'
        files would stay there, among those of each later save.
        """
        record = save.record
        assert record
        own = self._own_share(record)
        if save.save.name.endswith("/.") or not (own or names.parse(save.leaf).is_numbered):
            return False

        def bring(to: Path) -> None:
            (own or whole)(to)
            for file in (file for file in to.rglob("*") if file.is_file()):
                os.utime(file, ns=(restored_ns(record),) * 2)

        if not self._is_intact(record, path, may_be_share=own is not None):
            self._rollback.restore(path, bring, step_of(save))
        return True

    def _own_share(self, whole: Record) -> Callable[[Path], None] | None:
        """How to fetch this node's share, if that is enough."""
        if not (self._has_its_nodes(whole) and (client := self._new_client())):
            return None
        ref = f"{whole.name}@{whole.version}"

        def bring(to: Path) -> None:
            with self._new_client() or client as fetching:
                share.fetch_share(fetching, ref, str(to), ())

        with client, contextlib.suppress(CkptdError):  # as for a save that only a bucket has
            if rank_files.is_enough(*share.files_and_own(client, ref)):
                return bring
        return None

    def _has_its_nodes(self, whole: Record) -> bool:
        if (client := self._new_client()) is None:
            return False
        with client:
            members = {node.id for node in client.nodes()}
        return members >= {each.partition("/")[0] for each in whole.shares}

    def _is_intact(self, whole: Record, path: Path, *, may_be_share: bool) -> bool:
        """Whether the files at a path have the bytes of the whole, or of its share from here."""
        records = disk.read_all(self._store, "verdicts", Record.decode)[0] if may_be_share else ()
        shares = (r for r in records if r.report.status is Status.PARTIAL)
        versions = {whole.version, *(r.version for r in shares if {*r.shares} & {*whole.shares})}
        if not path.is_dir():
            return False
        outcome = self._checker.examine(str(path), versioned=True, may_be_share=may_be_share)
        times = {file.stat().st_mtime_ns for file in path.rglob("*") if file.is_file()}
        is_restored = times == {restored_ns(whole)} and outcome.report.status is Status.PARTIAL
        return is_restored or outcome.report.version in versions
