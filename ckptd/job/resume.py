"""Getting a directory ready for one start of the command: choose the save, and roll back to it."""

import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckptd.job.agreement import Agreement
from ckptd.job.copies import Copies
from ckptd.job.facts import DELETED, Facts, is_meant, is_save
from ckptd.job.rollback import Rollback, require_finished
from ckptd.layouts import names
from ckptd.resume.choose import Candidate, Choice, experiment_of
from ckptd.resume.known import Known
from ckptd.resume.latest import decide
from ckptd.store import set_aside
from ckptd.store.attempts import Attempt
from ckptd.system import places
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError, reason
from ckptd.types.report import Status
from ckptd.verify.offline import Checker

_Leaving = dict[Path, tuple[str, int | None]]  # each with the reason and its step


@dataclass(eq=False, kw_only=True)
class Resume:
    """Main thread only, and only while no command runs in the directory."""

    directory: str
    store: Path
    checker: Checker
    note: Callable[[str], None]
    linked: Sequence[str] = ()  # as `Plan`'s
    is_node_local: bool = False
    agreement: Agreement | None = None

    def __post_init__(self) -> None:
        self.copies = Copies(self.directory, self.store, self.note)
        self._rollback = Rollback(Path(self.directory), self.store, self.note)

    def prepare(
        self, attempt: Attempt, facts: Facts, known: Sequence[Known], record: Callable[[], None]
    ) -> None:
        """Fill in what the attempt resumes from. `record` stores it, before any save is moved."""
        try:
            choose = partial(self._choose, facts, known)
            choice = self.agreement.choose(choose, facts, known) if self.agreement else choose()
            best, leaving = choice.best, self._leaving(choice, facts)
            attempt.withdrawn = facts.withdrawn(choice.candidates, leaving)
            gone = {each.where for each in leaving}
            staying = [each for each in facts.sources if each.where not in gone]
            attempt.folders = facts.folders([*staying, best] if best else staying)
            record()
            paths = {self._step_path(each): (each.objection, _step(each)) for each in leaving}
            path = self._roll_back(best, paths, known)
        except OSError as error:
            raise CkptdError(
                f"Cannot make {self.directory} ready, so the trainer might load a wrong save. "
                f"{error.filename or self.store}: {reason(error)}."
            ) from None
        if best:
            attempt.resumed_from, attempt.step = path, _step(best)
            attempt.save = self._step_path(best).name

    def _choose(self, facts: Facts, known: Sequence[Known]) -> Choice:
        ask = partial(decide, as_glob(self.directory), known, self.checker, self.note)
        try:
            choice = ask(adjust=facts.adjust)
            is_in_place = choice.best and choice.best.holder is None
            if facts.start and not is_in_place and self._put_back(facts.start):
                choice = ask(adjust=facts.adjust)
        except BadCheckpoint:
            began_empty = facts.is_same_job and facts.last and not facts.last.folders
            if not began_empty or len({each.save.rank.progress for each in facts.sources}) != 1:
                raise
            self.note("The job's first save is bad, so it starts afresh.")
            facts.is_fresh = True
            choice = ask(adjust=facts.adjust)
        except AmbiguousRef as error:  # a glob for DIR would be a new directory, with no save yet
            raise AmbiguousRef(
                f"{error} `ckptd run` takes no glob: give it one run's directory, name the save "
                "with --from, or pass over the other series with --exclude."
            ) from None
        if facts.start and not choice.best:
            raise CkptdError(f"No good save in {self.directory} fits --from {facts.start}.")
        if choice.best and facts.is_in_doubt(choice.best):
            raise CkptdError(
                f"{self.directory} has no save, but there is a copy of {choice.best.save.name}. "
                f"To resume from that, add {_from(choice.best)}. To start anew, add --fresh, and "
                "a new --name if another run has this one's."
            )
        newer = choice.candidates[: choice.candidates.index(choice.best) if choice.best else None]
        for each in [each for each in newer if each.overruled == DELETED][:1]:
            self.note(
                f"{each.save.name} is {DELETED} To resume from its mirror, add {_from(each)}."
            )
        return choice

    def _put_back(self, start: str) -> bool:
        """Bring back what was last set aside of the save that --from gives."""
        top, found = Path(self.directory), {}
        for aside in reversed(set_aside.read_set_aside(self.store)):
            path = Path(aside.origin)
            if path.is_relative_to(top) and is_meant(start, os.path.realpath(path), aside.step):
                found[path] = aside
        require_finished([path for path in found if os.path.lexists(path)])
        for path, aside in found.items():
            self._rollback.set_aside({path: (f"in the way of --from {start}.", None)})
            set_aside.put_back(aside)
            self.note(f"Put {path} back.")
        return bool(found)

    def _leaving(self, choice: Choice, facts: Facts) -> list[Candidate]:
        """The saves that a trainer might take for the newest, and that must not be loaded.

        A node's share looks incomplete by itself, so where there are shares, all stays.
        """
        best, has_shares = choice.best, (c.record and c.record.shares for c in choice.candidates)
        if self.is_node_local or any(has_shares):
            return []

        def is_ahead(save: Candidate) -> bool:
            if best is None:
                return True
            is_further = save.series == best.series and save.save.rank[1] > best.save.rank[1]
            is_newer = save.save.rank > best.save.rank and _step(save) != _step(best)
            is_apart = self._step_path(save) != self._step_path(best)
            is_own = experiment_of(save) == experiment_of(best)
            return is_own and is_apart and (is_newer or is_further)

        def is_ruled_out(save: Candidate) -> bool:
            if save.save.status in (Status.UNREADABLE, Status.UNSUPPORTED):
                return False
            is_bad = save.save.status in (Status.INVALID, Status.SUSPECT)
            return is_bad or save.save.is_rejected or bool(save.overruled)

        sources = (each for each in choice.candidates if each.holder is None and is_save(each))
        return [each for each in sources if is_ahead(each) and is_ruled_out(each)]

    def _roll_back(
        self, best: Candidate | None, leaving: _Leaving, known: Sequence[Known]
    ) -> str | None:
        """Returns the path that the command gets."""
        path = self._path(best) if best else None
        if best and path and best.record and best.holder is not None:
            bring = partial(known[best.holder].bring, best.record)
            if best.record.shares or self.is_node_local or best.save.name.endswith("/."):
                return self.copies.make(best.record.name, bring)
            require_finished([path] if os.path.lexists(path) else [])
            self._rollback.restore(path, bring, _step(best))
        require_finished(leaving)
        chosen = self._step_path(best) if best else None
        self._rollback.repoint(chosen, _step(best) if best else None, leaving)
        self._rollback.set_aside(leaving)
        return str(path) if path else None

    def _path(self, save: Candidate) -> Path:
        if save.save.source:
            return Path(save.save.source.path)
        for top in (self.directory, *self.linked):
            if (below := places.below(top, save.save.name)) is not None:
                return Path(top, below)
        return Path(save.save.name)

    def _step_path(self, save: Candidate) -> Path:
        """What a trainer sees in its list of saves: a step directory, where there is one."""
        path = self._path(save)
        step = path.parents[save.save.depth - 1] if save.save.depth else path
        return step if Path(self.directory) in step.parents else path


def _step(save: Candidate) -> int | None:
    """The step that a save's name states, or else its contents."""
    named = names.step_of(save.save.name.rsplit("/", save.save.depth)[0])
    return save.save.report.step if named is None and save.save.report else named


def _from(save: Candidate) -> str:
    step = _step(save)
    return f"--from {names.leaf_of(save.save.name) if step is None else step}"


def as_glob(directory: str) -> str:
    """A directory that is not there yet would be taken for a pattern."""
    return directory if os.path.lexists(directory) else glob.escape(directory)
