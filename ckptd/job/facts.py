"""What the earlier attempts on a directory, and the user's orders, say of its saves. Pure.

A save that is missing from the directory, but has a copy, is restored by the first rule that fits:

| The save | Is |
|---|---|
| was passed over by order, or found deleted, at an earlier start | left out |
| has a file in its place, which is damaged | restored |
| went missing in this same job, or is of a run that has a --name and no save here | restored |
| was there when the last job ended, or all that was there has gone | left out: the user's will |
| is the newest of its series, and no attempt saw it go | left out, since rotation spares that |
| is in a directory that has other saves | restored: it was rotated away, or made elsewhere |
| any other | in doubt, and the job does not start |
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ckptd.job.leaving import step_of
from ckptd.layouts import labels, names
from ckptd.resume.candidate import Candidate, experiment_of, is_named_a_save
from ckptd.resume.choose import Choice
from ckptd.store import refs
from ckptd.store.attempts import Attempt

DELETED = "gone from the directory since the last job."
WITHDRAWN = "left behind at an earlier start."


@dataclass(kw_only=True)
class Facts:
    """Adjusts the chooser's candidates for one start, and remembers how. Main thread only."""

    top: str  # the directory's real path
    links: Mapping[str, str]  # the real path of each linked folder of saves, with its link's
    earlier: Sequence[Attempt]  # oldest first
    is_same_job: bool  # as the last attempt that began
    is_named: bool  # it has a --name, and a bucket, cluster or server that knows the run by that
    is_fresh: bool = False
    start: str | None = None  # --from

    def __post_init__(self) -> None:
        self._begun = [attempt for attempt in self.earlier if attempt.began]
        self.last = self._begun[-1] if self._begun else None
        newest = next((each for each in reversed(self.earlier) if each.job), Attempt(number=0))
        self._withdrawn, self._ignored = {*newest.withdrawn}, {*newest.ignored}
        self.is_emptied = False  # none of the saves that the last job left is there
        self.sources: list[Candidate] = []
        self._here: set[str] = set()  # all that the directory holds, saves or not
        self.takes_fellows = True  # --from gives the other files of its save's step too

    @property
    def bad_since(self) -> float | None:
        return self.last.bad_since if self.last and self.is_same_job else None

    @property
    def has_nothing_to_lose(self) -> bool:
        """Whether this job's last attempt began with no save, and made no good one."""
        last = self.last
        return bool(self.is_same_job and last and not (last.folders or last.good_saves))

    def continue_job(self) -> None:
        """The job has started before, on other nodes, so its first orders no longer hold."""
        self.is_same_job, self.is_fresh, self.start = True, False, None

    def start_from(self, ref: str) -> None:
        self.is_fresh, self.start = False, ref

    def relative(self, path: str) -> str:
        """A real path as it is reached from the directory."""
        for real, link in self.links.items():
            if f"{path}/".startswith(f"{real}/"):
                return os.path.basename(link) + path.removeprefix(real)
        return os.path.relpath(path, self.top)

    def below(self, candidate: Candidate) -> str:
        return self.relative(candidate.save.name)

    def key(self, candidate: Candidate) -> str:
        return f"{candidate.save.stamp.mtime_ns}:{self.below(candidate)}"

    def adjust(self, candidates: list[Candidate]) -> list[Candidate]:
        self.sources = [each for each in candidates if each.holder is None and _is_save(each)]
        left = {*self.last.left} if self.last and self.last.left else set()
        self._here = {self.below(each) for each in candidates if each.holder is None}
        was_a_save = {self.below(each) for each in candidates if _is_save(each)} & left
        self.is_emptied = bool(left) and (was_a_save or left).isdisjoint(self._here)
        meant = self._fitting(self.start, candidates) if self.start else []
        meant = [c for c in meant if c.step or names.step_of(c.leaf)] or meant  # not guessed
        self._meant = set(map(self.key, meant))
        self._steps = {_step_in_folder(each) for each in meant if self.takes_fellows} - {None}
        bad_since, one_run = self.bad_since, self._continued_folders()
        if any(_mtime(c) == bad_since and c.record and c.record.is_good for c in candidates):
            bad_since = None  # a user has accepted it since
        adjusted = []
        for each in candidates:
            why = self._by_order(each, bad_since)
            if not (why or self.start or each.holder is None):
                why = self._against_copy(each)
            folder, series = one_run.get(self._folder(each), self._folder(each)), each.series
            if not (folder.startswith("..") or series.endswith("/.")):
                run = names.series_of(os.path.normpath(f"{self.top}/{folder}") + "/")
                series = run + series.rpartition("/")[2]
            adjusted.append(each._replace(overruled=why, series=series))
        return adjusted

    def _by_order(self, candidate: Candidate, bad_since: float | None) -> str:
        if self.is_fresh:
            return "from before a fresh start."
        if self.start:
            is_wanted = self.is_start(candidate) or _step_in_folder(candidate) in self._steps
            return "" if is_wanted else f"not the save of --from {self.start}."
        if bad_since and _mtime(candidate) >= bad_since:
            return "not from before the bad save."
        return WITHDRAWN if self.key(candidate) in self._ignored else ""

    def is_start(self, candidate: Candidate) -> bool:
        return self.key(candidate) in self._meant

    def _fitting(self, start: str, candidates: list[Candidate]) -> list[Candidate]:
        base, pin = refs.split(start)
        if not refs.is_by_score(pin):
            return [each for each in candidates if _fits(start, each)]
        top = f"{os.path.realpath(base)}/"
        below = [
            (each, each.record)
            for each in candidates
            if each.record
            and (refs.select(base, [each.record.name]) or each.save.name.startswith(top))
        ]
        best = refs.best((record for _, record in below), pin)
        return [each for each, record in below if any(record.save == b.save for b in best)]

    def _against_copy(self, copy: Candidate) -> str:
        if self.key(copy) in self._withdrawn:
            return WITHDRAWN
        is_in_place = self.below(copy) in self._here
        if is_in_place or self.is_same_job or (self.is_named and not self.sources):
            return ""
        last = self.last
        if last and last.left is not None and last.ended:
            is_of_old_run = self.is_emptied and _mtime(copy) <= last.ended
            return DELETED if is_of_old_run or self.below(copy) in last.left else ""
        is_own = copy.record is not None and not copy.record.is_foreign
        later = (
            s for s in self.sources if s.series == copy.series and s.save.rank > copy.save.rank
        )
        return DELETED if is_own and self.sources and not any(later) else ""

    def is_in_doubt(self, chosen: Candidate) -> bool:
        """Whether a copy may as well be of a run that the user has deleted, or of another's."""
        is_vouched_for = self.sources or self.is_same_job or self.is_named or self.start
        return not (is_vouched_for or self.below(chosen) in self._here)

    def remember(
        self, attempt: Attempt, choice: Choice | None = None, leaving: Sequence[Candidate] = ()
    ) -> None:
        """Note what later starts must not go back to, once these saves have been set aside."""
        candidates, best = (choice.candidates, choice.best) if choice else ((), None)

        def is_left_out(each: Candidate) -> bool:
            is_earlier = best and each.save.rank < best.save.rank
            is_of_run = best and experiment_of(each) == experiment_of(best)
            return bool(each.overruled) and not (self.start and is_earlier and is_of_run)

        out, gone = set(map(self.key, filter(is_left_out, candidates))), set(map(self.key, leaving))
        here = {self.key(each) for each in candidates if each.holder is None}
        wanted = {self.key(each) for each in candidates if not each.objection}
        attempt.withdrawn = sorted((self._withdrawn | out) - here - wanted | gone)
        attempt.ignored = sorted((self._ignored | out & here) - wanted - gone)
        staying = [each for each in self.sources if self.key(each) not in gone | out]
        attempt.folders = self.folders([*staying, best] if best else staying)

    def _folder(self, candidate: Candidate) -> str:
        """The run's folder that a save lies in, below the directory."""
        step = candidate.save.name.rsplit("/", candidate.save.depth)[0]
        return self.relative(os.path.dirname(step))

    def folders(self, saves: Iterable[Candidate]) -> list[str]:
        return sorted(set(map(self._folder, saves)))

    def _continued_folders(self) -> dict[str, str]:
        """Each folder that an attempt made for itself, with the first folder of the same run.

        Hydra and NeMo make one at each start, and go on in it. An attempt that made several, went
        on saving where it had resumed, or began to count anew, has made another run.
        """
        first: dict[str, str] = {}
        now = Attempt(number=0, folders=self.folders(self.sources))
        for attempt, following in pairwise([*self._begun, now]):
            made = {*following.folders} - {*attempt.folders}
            resumed = self.relative(os.path.realpath(attempt.resumed_from or "/"))
            homes = [f for f in attempt.folders if f == "." or resumed.startswith(f"{f}/")]
            if len(made) == 1 and attempt.resumed_from and homes:
                home = max(homes, key=len)
                if self._goes_on(attempt, resumed, home, new := made.pop()):
                    first[new] = first.get(home, home)
        return first

    def _goes_on(self, attempt: Attempt, resumed: str, home: str, new: str) -> bool:
        old = [each for each in self.sources if self._folder(each) == home]
        since = max(
            (_mtime(s) for s in old if self.below(s) == resumed), default=attempt.began or 0
        )
        if any(_mtime(each) > max(since, attempt.began or 0) for each in old):
            return False
        reached = labels.label_of(attempt.save or "").progress
        counts = (labels.label_of(s.leaf).progress for s in self.sources if self._folder(s) == new)
        return all(count > reached for count in counts if count)


def _is_save(candidate: Candidate) -> bool:
    """Whether it may be a save of the run, and is no vocabulary or the like."""
    is_the_directory = candidate.save.name.endswith("/.")
    return not is_the_directory and bool(candidate.has_optimizer or is_named_a_save(candidate))


def _step_in_folder(candidate: Candidate) -> tuple[str, tuple[int, ...]] | None:
    progress = labels.label_of(candidate.leaf).progress
    folder = candidate.save.name.rsplit("/", candidate.save.depth + 1)[0]
    return (folder, progress) if progress else None


def _fits(start: str, candidate: Candidate) -> bool:
    name, step = candidate.save.name, step_of(candidate)
    paths = name, name.rsplit("/", candidate.save.depth)[0]
    return any(is_meant(start, path, step, candidate) for path in paths)


def is_meant(start: str, path: str, step: int | None, candidate: Candidate | None = None) -> bool:
    """Whether --from gives this save: by its step, the end of its path, or a ref with a pin."""
    if start.isascii() and start.isdigit():
        return str(step) == (start.lstrip("0") or "0")
    name, record = start.rstrip("/"), candidate.record if candidate else None
    if (record and record.name == name) or path.endswith(f"/{name}"):
        return True
    base, pin = refs.split(name)
    if record and pin and (pin in record.tags or record.version.startswith(pin.lower())):
        return f"{record.name}/".startswith(f"{base}/") or is_meant(base, path, step)
    return path == os.path.realpath(name)


def _mtime(candidate: Candidate) -> float:
    """The stamp of a spread save's whole tells only when that was put together."""
    if (record := candidate.record) and record.shares and record.report.saved_at:
        return record.report.saved_at
    return candidate.save.stamp.mtime_ns / 1e9
