"""Resuming from a save that is spread over nodes, with only this node's share in place.

That is enough where each rank reads back just what its node wrote, and the nodes are the ones that
wrote the save. On other nodes the ranks may lie otherwise, so the command gets a copy of the whole.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ckptd.client import rank_files, share
from ckptd.client.client import Client
from ckptd.job.leaving import step_of
from ckptd.job.rollback import Rollback, require_finished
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

    def put_in_place(self, save: Candidate, path: Path) -> bool:
        """See that this node's share is at its path. Returns False if it would not be enough."""
        whole = save.record
        if not (whole and whole.shares) or save.save.name.endswith("/."):
            return False
        if not (self._has_its_nodes(whole) and (client := self._new_client())):
            return False
        ref = f"{whole.name}@{whole.version}"

        def bring(to: Path) -> None:
            share.fetch_share(client, ref, str(to), ())
            for file in (file for file in to.rglob("*") if file.is_file()):
                os.utime(file, ns=(restored_ns(whole),) * 2)

        with client:
            try:
                if not rank_files.is_enough(*share.files_and_own(client, ref)):
                    return False
            except CkptdError:  # as for a save that only a bucket has
                return False
            if not self._is_intact(whole, path):
                require_finished([path] if os.path.lexists(path) else [])
                self._rollback.restore(path, bring, step_of(save))
        return True

    def _has_its_nodes(self, whole: Record) -> bool:
        if (client := self._new_client()) is None:
            return False
        with client:
            members = {node.id for node in client.nodes()}
        return members >= {each.partition("/")[0] for each in whole.shares}

    def _is_intact(self, whole: Record, path: Path) -> bool:
        """Whether the files at a path have the bytes of the share that went into the whole."""
        versions = {
            record.version
            for record in disk.read_all(self._store, "verdicts", Record.decode)[0]
            if record.report.status is Status.PARTIAL and {*record.shares} & {*whole.shares}
        }
        if not (versions and path.is_dir()):
            return False
        outcome = self._checker.examine(str(path), versioned=True, may_be_share=True)
        return outcome.report.version in versions
