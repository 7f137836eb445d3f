"""Getting a directory ready for one start of the command: choose the save, and roll back to it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckptd.client.client import Client
from ckptd.job.agreement import Agreement
from ckptd.job.copies import Copies
from ckptd.job.facts import DELETED, WITHDRAWN, Facts, is_meant
from ckptd.job.leaving import Leaving, step_of
from ckptd.job.plan import Plan
from ckptd.job.rollback import Rollback, require_finished
from ckptd.job.shares import Shares
from ckptd.resume.candidate import Candidate
from ckptd.resume.choose import Choice, UnreadSaves
from ckptd.resume.known import Known
from ckptd.resume.latest import decide
from ckptd.resume.sources import as_glob
from ckptd.store import set_aside
from ckptd.store.attempts import Attempt
from ckptd.store.record import Record
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError, reason
from ckptd.verify.offline import Checker


@dataclass(eq=False)
class Resume:
    """Main thread only, and only while no command runs in the directory."""

    _plan: Plan
    _new_client: Callable[[], Client | None]
    _checker: Checker
    _note: Callable[[str], None]

    def __post_init__(self) -> None:
        self._directory, self._store = self._plan.directory, self._plan.store
        self.copies = Copies(self._store, self._note)
        self.agreement = Agreement.of(self._plan, self._checker, self._note)
        self.rollback = Rollback(Path(self._directory), self._store, self._note)
        self._shares = Shares(self._store, self._new_client, self._checker, self.rollback)

    def prepare(
        self, attempt: Attempt, facts: Facts, known: Sequence[Known], record: Callable[[], None]
    ) -> list[Record]:
        """Fill in what the attempt resumes from. `record` stores it, before any save is moved.

        If it begins a new run, returns the last good verdict of each folder of the old one.
        """
        try:
            choose = partial(self._choose, facts, known)
            choice = self.agreement.choose(choose, facts, known) if self.agreement else choose()
            has_shares = any(each.record and each.record.shares for each in choice.candidates)
            is_spread = has_shares or self._plan.is_node_local
            directories = [self._directory, *facts.links.values()]
            leaving = Leaving(choice, directories, self._checker, is_spread)
            facts.remember(attempt, choice, leaving.saves)
            record()
            path = self._restore(choice, leaving, known)
            self._clear_the_way(choice, leaving)
        except OSError as error:
            raise CkptdError(
                f"Cannot make {self._directory} ready, so the trainer might load a wrong save. "
                f"{error.filename or self._store}: {reason(error)}."
            ) from None
        if best := choice.best:
            attempt.resumed_from, attempt.step = path, step_of(best)
            attempt.save = leaving.step_path(best).name
        old = [c for c in choice.candidates if c.overruled not in ("", WITHDRAWN)]
        is_new_run = best is None or (facts.is_emptied and any(c.overruled == DELETED for c in old))
        ended = [each.record for each in old if is_new_run and each.record and each.record.is_good]
        ended.sort(key=lambda record: (bool(record.has_optimizer), record.rank))
        return list({record.run: record for record in ended}.values())

    def _adjust(self, facts: Facts, candidates: list[Candidate]) -> list[Candidate]:
        return self._shares.adjust(facts.adjust(candidates))

    def _choose(self, facts: Facts, known: Sequence[Known]) -> Choice:
        where, linked = as_glob(self._directory), list(facts.links.values())
        adjust = partial(self._adjust, facts)
        ask = partial(decide, where, known, self._checker, self._note, linked=linked, adjust=adjust)
        try:
            start = facts.start
            choice = self._from(start, partial(_with_fellows, facts, ask)) if start else ask()
        except BadCheckpoint:
            is_one_save = len({each.save.rank.progress for each in facts.sources}) == 1
            if not (facts.has_nothing_to_lose and is_one_save):
                raise
            self._note("The job's first save is bad, so it starts afresh.")
            facts.is_fresh = True
            choice = ask()
        except UnreadSaves:
            raise
        except AmbiguousRef as error:  # a glob for DIR would be a new directory, with no save yet
            raise AmbiguousRef(
                f"{error} `ckptd run` takes no glob: give it one run's directory, name the save "
                "with --from, or pass over the other series with --exclude."
            ) from None
        best = choice.best
        if facts.bad_since and not (best or facts.has_nothing_to_lose):
            raise BadCheckpoint(f"No save from before the bad one is left in {self._directory}.")
        if best and facts.is_in_doubt(best):
            raise CkptdError(
                f"{self._directory} has no save, but there is a copy of {best.save.name}. "
                f"To resume from that, add {_flag_for(best)}. To start anew, add --fresh, and "
                "a new --name if another run has this one's."
            )
        newer = (c for c in choice.candidates if not best or c.save.rank > best.save.rank)
        if gone := next((each for each in newer if each.overruled == DELETED), None):
            flag = _flag_for(gone)
            self._note(f"{gone.save.name} is {DELETED} To resume from its mirror, add {flag}.")
        return choice

    def _from(self, start: str, ask: Callable[[], Choice]) -> Choice:
        """Choose for --from. What was set aside is put back, but only stays if it is chosen."""
        choice = Choice()
        with contextlib.suppress(BadCheckpoint):
            choice = ask()
        if choice.best and choice.best.holder is None:
            return choice
        found = {
            Path(aside.origin): aside
            for aside in reversed(set_aside.read_set_aside(self._store))
            if Path(aside.origin).is_relative_to(self._directory)
            and is_meant(start, os.path.realpath(aside.origin), aside.step)
        }
        require_finished(in_the_way := [path for path in found if os.path.lexists(path)])
        with contextlib.ExitStack() as undo:
            for path in in_the_way:
                other = set_aside.set_aside(self._store, path, f"in the way of --from {start}.")
                undo.callback(set_aside.put_back, other)
            for path, aside in found.items():
                set_aside.put_back(aside)
                undo.callback(set_aside.set_aside, self._store, path, aside.why, aside.step)
            with contextlib.suppress(BadCheckpoint):
                if found and (again := ask()).best and again.best.holder is None:
                    undo.pop_all()
                    self.rollback.tell(
                        f"Put {again.best.where} back from {self._store / 'set-aside'}."
                    )
                    return again
        if not choice.best:
            raise CkptdError(
                f"No good save in {self._directory} fits --from {start}. One whose step is not in "
                "its name can be given by that name."
            )
        return ask() if found else choice

    def _restore(self, choice: Choice, leaving: Leaving, known: Sequence[Known]) -> str | None:
        """Put in place the chosen files that are only copies. Returns the path for the command."""
        paths = []
        for save in [choice.best, *choice.fellows] if choice.best else []:
            paths.append(str(path := leaving.path(save)))
            if not save.record or save.holder is None:
                continue
            bring = partial(known[save.holder].bring, save.record)
            if not leaving.is_own(save):
                raise CkptdError(f"{save.save.name} is gone, and was not in {self._directory}.")
            if save.record.shares:
                if not self._shares.put_in_place(save, path, bring):
                    paths[-1] = self.copies.make(save.record.name, bring)
            elif save.save.name.endswith("/."):
                self.rollback.restore_files(path, bring, leaving.paths_of(save), None)
                self.rollback.tell(f"Restored the save in {path} from its mirror.")
            elif not save.record.is_directory:
                self.rollback.restore_files(path.parent, bring, [path], step_of(save))
                self.rollback.tell(f"Restored {path} from its mirror.")
            else:
                self.rollback.restore(path, bring, step_of(save))
        return paths[0] if paths else None

    def _clear_the_way(self, choice: Choice, leaving: Leaving) -> None:
        if self._plan.may_lose_store and any(each.overruled for each in leaving.saves):
            raise CkptdError(
                f"{self._directory} is a volume of its own, so saves that are set aside in "
                f"{self._store} may not last. Give a --store that does."
            )
        paths = {p: (c.objection, step_of(c)) for c in leaving.saves for p in leaving.paths_of(c)}
        paths |= dict.fromkeys(leaving.empty_steps(), ("a step that holds no save.", None))
        require_finished(paths)
        best = choice.best
        chosen = leaving.step_path(best) if best and leaving.is_own(best) else None
        self.rollback.repoint(chosen, paths)
        self.rollback.set_aside(paths, told=[each.objection for each in choice.passed_over])


def _with_fellows(facts: Facts, ask: Callable[[], Choice]) -> Choice:
    """Choose the save of --from with the other files of its step, unless those are rivals."""
    facts.takes_fellows = True
    with contextlib.suppress(AmbiguousRef):
        choice = ask()
        if not choice.best or any(map(facts.is_start, [choice.best, *choice.fellows])):
            return choice
    facts.takes_fellows = False
    return ask()


def _flag_for(save: Candidate) -> str:
    return f"--from {save.leaf if step_of(save) is None else step_of(save)}"
