"""What the series of one folder are to each other. It is pure, and needs only their heads read.

| Their tensors' names | Their steps | They are |
|---|---|---|
| differ | are shared, and were written together | *fellows*: the parts of one save |
| differ | are shared by a model alone that has no label, or skips some | a save and its export |
| are the same | go on from each other | one run, whose prefix was renamed |
| are the same | overlap, under different labels | *rivals*: two experiments |

Each function takes the candidates newest first.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ckptd.layouts import labels, names
from ckptd.layouts.labels import Label
from ckptd.resume.candidate import Candidate, heads_of, is_called, is_no_save, stands_in
from ckptd.types.report import Status

_TOGETHER_NS, _SLOW_NS_PER_BYTE = 30 * 10**9, 100  # and the time to write them at 10 MB/s
_APART_NS = 300 * 10**9  # more than this, and two files of one step are of two attempts
_MOST_STEPS_BEHIND = 2  # a series that lacks more of the newest steps has been given up
_JUDGES = re.compile(r"d|do|disc\w*|critic")  # models that only serve the training of another

_Count = tuple[int, ...]


class Joined(NamedTuple):
    """The candidates, once fellows have been taken for one save."""

    ordered: list[Candidate]  # the files of incomplete steps have their `bad_fellow`
    heads: list[Candidate]  # one file stands for each set of fellows
    fellows: dict[str, list[Candidate]]  # the other files of a head's step, by its series


class _Steps:
    """The saves of one series, by the step in their names."""

    def __init__(self, saves: Sequence[Candidate]) -> None:
        self.saves = saves
        self.head = next((each for each in saves if not each.objection), None)
        self.sample = self.head or saves[0]

    @cached_property
    def labelled(self) -> list[tuple[Candidate, Label]]:
        said = labels.of_series({each.leaf for each in self.saves})
        return [(each, said[each.leaf]) for each in self.saves]

    @cached_property
    def at(self) -> dict[_Count, list[Candidate]]:
        """The newest step comes first."""
        found: dict[_Count, list[Candidate]] = {}
        for each, label in self.labelled:
            if label.progress:
                found.setdefault(label.progress, []).append(each)
        return found

    def good_at(self, count: _Count) -> Candidate | None:
        return next((each for each in self.at.get(count, ()) if not each.objection), None)

    def mtime_ns(self, count: _Count) -> int:
        return self.at[count][0].save.stamp.mtime_ns


def join(ordered: Sequence[Candidate]) -> Joined:
    """Find the fellows, and the newest step at which all of them are good."""
    heads, fellows = heads_of(ordered), {}
    faults: dict[tuple[str, _Count], str] = {}
    for group, exports in _groups(ordered):
        for series in exports:
            heads.pop(series.sample.series, None)
        if len(group) == 1:
            continue
        files = _newest_whole(group, faults)
        for series in group:
            heads.pop(series.sample.series, None)
        if files:
            heads[files[0].series], fellows[files[0].series] = files[0], files[1:]
    marked = list(ordered)
    for at, each in enumerate(ordered) if faults else ():
        count = labels.of_series([each.leaf])[each.leaf].progress
        if (fault := faults.get((each.series, count))) and not each.objection:
            marked[at] = each._replace(bad_fellow=fault)
    return Joined(marked, list(heads.values()), fellows)


def _by_folder(ordered: Sequence[Candidate]) -> Iterator[list[_Steps]]:
    """The series of each folder, but for those that --checkpoint has made of unrelated names."""
    folders: dict[str, dict[str, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
    for each in ordered:
        if not each.overruled and names.series_of(each.leaf) == each.series.rpartition("/")[2]:
            folders[each.folder][each.series].append(each)
    for folder in folders.values():
        yield [_Steps(saves) for saves in folder.values()]


def _groups(ordered: Sequence[Candidate]) -> Iterator[tuple[list[_Steps], list[_Steps]]]:
    """Each set of fellows, and its exports. A trainer is given the path of a set's first."""
    for folder in _by_folder(ordered):
        if len(folder) == 1:
            continue
        left = sorted((series for series in folder if _may_be_a_part(series)), key=_precedence)
        has_several_models = _has_several_models(left)
        while left:
            lead, *others = left
            exports = [other for other in others if _is_export(lead, other)]
            others = [other for other in others if other not in exports]
            group = [other for other in others if _are_fellows(lead, other, has_several_models)]
            left = [other for other in others if other not in group]
            yield [lead, *group], exports


def _may_be_a_part(series: _Steps) -> bool:
    sample = series.sample
    is_result = labels.says_result(sample.leaf) and not sample.has_weights
    is_foreign = sample.save.status is Status.UNSUPPORTED
    return bool(series.at) and not (stands_in(sample) or is_result or is_foreign)


def _precedence(series: _Steps) -> tuple[object, ...]:
    sample = series.sample
    is_judge = any(map(_JUDGES.fullmatch, labels.words_of(sample.leaf)))
    is_no_model = sample.has_weights is False or is_no_save(sample)
    return is_no_model, not sample.has_optimizer, not sample.has_weights, is_judge, sample.series


def _has_several_models(folder: Sequence[_Steps]) -> bool:
    models = (s.head for s in folder if s.head and s.head.has_weights and not stands_in(s.head))
    return len({head.tensor_names_digest for head in models}) > 1


def _is_export(whole: _Steps, other: _Steps) -> bool:
    """Whether a series has only weights, of a model that the other has with its optimizer.

    It has no label of its own, as `weights_N` beside `ckpt_N`, or is made only at some steps.
    """
    a, b = whole.sample, other.sample
    if not (a.has_optimizer and a.has_weights and b.has_weights and b.has_optimizer is False):
        return False
    shared = sorted(whole.at.keys() & other.at.keys())
    if not shared or labels.says_share(b.leaf) or not _were_written_together(whole, other, shared):
        return False
    skipped = [n for n in whole.at.keys() - other.at.keys() if shared[0] < n < shared[-1]]
    is_unlabelled = set(other.labelled[0][1].words) <= set(whole.labelled[0][1].words)
    return is_unlabelled or len(skipped) >= max(1, len(shared) - 1)


def _are_fellows(lead: _Steps, other: _Steps, has_several_models: bool) -> bool:
    a, b = lead.sample, other.sample
    if lead.head and other.head and a.tensor_names_digest == b.tensor_names_digest:
        words = lead.labelled[0][1].words, other.labelled[0][1].words
        are_shares = labels.says_share(a.leaf) and labels.says_share(b.leaf)
        if not (are_shares or (has_several_models and _are_twins(*words))):
            return False
    shared = sorted(lead.at.keys() & other.at.keys())
    if not (shared and _were_written_together(lead, other, shared)):
        return False
    if labels.says_optimizer(b.leaf) and not b.has_weights:  # however seldom it is saved
        return True
    # A single export has a step in common with the saves too.
    may_be_export = a.has_optimizer and not b.has_optimizer
    steps = [n for n in lead.at.keys() | other.at.keys() if may_be_export or n >= shared[0]]
    behind = sum(count > shared[-1] for count in steps)
    return 2 * len(shared) >= len(steps) and behind <= _MOST_STEPS_BEHIND


def _are_twins(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether two labels differ in a last letter alone, as those of `G_A` and `G_B` do."""
    return len(a) > 1 and a[:-1] == b[:-1] and len(a[-1]) == len(b[-1]) == 1


def _were_written_together(a: _Steps, b: _Steps, shared: Sequence[_Count]) -> bool:
    """At about one time, or each step of both before the next step of either."""
    if any(are_close(a.at[count][0], b.at[count][0]) for count in shared):
        return True
    times = [(a.mtime_ns(count), b.mtime_ns(count)) for count in shared]
    return len(times) > 1 and all(max(one) < min(then) for one, then in pairwise(times))


def are_close(a: Candidate, b: Candidate, allowed_ns: int = _TOGETHER_NS) -> bool:
    """Whether they were written at about one time. A recorded moment outlasts a `touch`."""
    mine, theirs = a.save.stamp, b.save.stamp
    gaps = mine.mtime_ns - theirs.mtime_ns, a.save.rank.moment_ns - b.save.rank.moment_ns
    writing_ns = (mine.size_bytes + theirs.size_bytes) * _SLOW_NS_PER_BYTE
    return min(map(abs, gaps)) <= allowed_ns + writing_ns


def _newest_whole(
    group: Sequence[_Steps], faults: dict[tuple[str, _Count], str]
) -> list[Candidate]:
    """The files of the newest step at which all are good. Newer steps are noted in `faults`."""
    lead = group[0]
    newer, whole = set[_Count](), None
    for count in lead.at:
        if not _fault(group, count):
            whole = count
            break
        newer.add(count)
    newer |= {count for series in group for count in series.at if count > (whole or ())}
    for count in newer:
        faults.update({(series.sample.series, count): _fault(group, count) for series in group})
    return [file for series in group if whole and (file := series.good_at(whole))]


def _fault(group: Sequence[_Steps], count: _Count) -> str:
    """Why a step is not whole. Empty if it may be."""
    lead = group[0]
    for series in group:
        if count not in series.at:
            return f"it has no {names.leaf_of(series.sample.series)}."
        if not (file := series.good_at(count)):
            return f"{series.at[count][0].leaf} is passed over."
        shared = lead.at.keys() & series.at.keys()
        usual_ns = min(abs(lead.mtime_ns(n) - series.mtime_ns(n)) for n in shared)
        first = lead.good_at(count)
        if first and not are_close(first, file, _APART_NS + 2 * usual_ns):
            return f"{first.leaf} and {file.leaf} were not written together."
    return ""


def rivals(ordered: Sequence[Candidate], best: Candidate) -> list[str]:
    """The globs of the experiments in the best save's folder, if there are several.

    A copy that is older than the directory's own saves was deleted, and is no reason to refuse.
    """
    newest = max((c.save.rank for c in ordered if c.holder is None), default=())
    current = [
        each
        for each in ordered
        if each.folder == best.folder and (each.holder is None or each.save.rank > newest)
    ]
    folder = next(_by_folder(current), [])
    runs: dict[tuple[str, ...], list[tuple[Candidate, Label]]] = defaultdict(list)
    for series in folder:
        for each, label in _saves_like(best, series):
            if not is_called(each, "best", "ema", "export", "merged"):
                runs[label.words].append((each, label))
    own = max(runs, key=lambda words: max(each.save.rank for each, _ in runs[words]), default=())
    may_have_twins = _has_several_models(folder)
    others = [
        words
        for words in runs
        if words != own
        and not (may_have_twins and _are_twins(own, words))
        and _overlap(runs[own], runs[words])
    ]
    above = best.folder and f"{best.folder}/"
    return sorted(above + _glob(runs[words]) for words in (own, *others)) if others else []


def _saves_like(best: Candidate, series: _Steps) -> list[tuple[Candidate, Label]]:
    """A series' good saves, if they are of the best's model.

    A newer series that has only bad ones counts too: it may be an experiment that has just begun.
    """
    sample = series.sample
    is_alike = sample.tensor_names_digest == best.tensor_names_digest
    if series.head:
        return [pair for pair in series.labelled if is_alike and not pair[0].objection]
    is_cut = sample.save.status is Status.INVALID and not labels.says_data(sample.leaf)
    is_newer = sample.save.rank > best.save.rank and not sample.save.is_rejected
    return series.labelled if is_newer and (is_alike or is_cut) else []


def _glob(run: Sequence[tuple[Candidate, Label]]) -> str:
    """It is that of the numbered saves, where there is a `base_last.pt` beside them."""
    return max(run, key=lambda pair: bool(pair[1].progress))[1].glob


def _overlap(*runs: Sequence[tuple[Candidate, Label]]) -> bool:
    """Whether the saves of two labels cannot be those of one run, whose steps only grow."""
    a, b = (set(run[0][1].words) for run in runs)
    is_variant = a <= b or b <= a  # `gpt` and `gpt_fp32` are told apart only by a step of both
    counted = [(each, label) for run in runs for each, label in run if label.progress]
    if not all(any(label.progress for _, label in run) for run in runs):
        return not (is_variant or counted)
    reached: dict[tuple[object, ...], set[_Count]] = defaultdict(set)
    furthest: dict[tuple[object, ...], _Count] = {}
    for _, label in sorted(counted, key=lambda pair: pair[0].save.rank):
        unit, is_first = (label.is_epoch, len(label.progress)), label.words == runs[0][0][1].words
        mine, theirs = (unit, is_first), (unit, not is_first)
        is_behind = label.progress <= furthest.get(theirs, ())
        if label.progress in reached[theirs] or (is_behind and not is_variant):
            return True
        reached[mine].add(label.progress)
        furthest[mine] = max(furthest.get(mine, ()), label.progress)
    return False
