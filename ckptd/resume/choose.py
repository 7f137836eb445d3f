"""The choice itself. It is pure, and the same for a directory, a store, a daemon and a bucket.

1. Each series offers its *head*: its newest save that is neither bad nor rejected, nor a model
   alone among saves that have an optimizer. A save's own files come before a copy of them.
2. Series that share their steps offer one head between them. `neighbours.py` finds those.
3. Of the heads, the newest that can be resumed from is chosen. Heads of several experiments or
   models are refused.
4. Nothing is chosen unseen: `choose` names what it needs checked, and is then asked again.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ckptd.layouts import labels, names
from ckptd.resume import neighbours
from ckptd.resume.candidate import (
    Candidate,
    experiment_of,
    heads_of,
    is_called,
    is_named_a_save,
    is_no_save,
    lies_in_run_of,
    stands_in,
)
from ckptd.system import places
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError
from ckptd.types.report import Status
from ckptd.types.text import listing

_MODELS_AT_THE_END = 2  # model-only saves that may follow the last whole one, beyond the usual
_SLACK_BYTES = 512  # saves with the same tensors differ by less, in their counters and names


class UnreadSaves(AmbiguousRef):
    """There are files that may be saves, but that ckptd does not read."""


class Choice(NamedTuple):
    """The answer, or else the candidates that must be checked before there can be one."""

    to_check: Sequence[Candidate] = ()
    best: Candidate | None = None
    passed_over: Sequence[Candidate] = ()  # those that are newer than the best, newest first
    look_alikes: Sequence[str] = ()  # series that were taken for one run
    candidates: Sequence[Candidate] = ()  # all of them, newest first
    fellows: Sequence[Candidate] = ()  # the other files of the best's step, or copies of them


def choose(candidates: Sequence[Candidate], where: str) -> Choice:
    """Raises `AmbiguousRef` if the heads cannot stand in for each other."""
    ordered = sorted(candidates, key=lambda each: -1 if each.holder is None else each.holder)
    ordered.sort(key=lambda each: each.save.rank, reverse=True)
    ordered = _with_models_marked(ordered)
    heads = _below_the_top(heads_of(ordered).values())
    fuller = (each for head in heads for each in _fuller(head, ordered))
    if unknown := list(filter(_is_unread, heads)) or list(fuller):
        return Choice(to_check=unknown)
    ordered, heads, fellows = neighbours.join(ordered)
    saves = _below_the_top(_worth_resuming(heads, ordered))
    # An old verdict does not say whether a file that is named like data holds weights.
    doubtful = [head for head in heads if head.has_weights is None and not head.is_checked]
    heads = saves
    if unknown := list(filter(_is_unread, heads)) if heads else doubtful:
        return Choice(to_check=unknown)
    best = _best(heads, fellows, ordered, where)
    step = [best, *fellows.get(best.series, ())] if best else []
    if unchecked := [each for each in step if not each.is_checked]:
        return Choice(to_check=unchecked)
    look_alikes = _look_alikes(heads, best) if best else ()
    return Choice((), best, _passed_over(ordered, step), look_alikes, ordered, step[1:])


def require_safe(choice: Choice, where: str) -> None:
    """Refuse a choice that may lose work: a job that is told of no save writes over them all."""
    for each in choice.passed_over:
        report = each.save.report
        if report and report.status is Status.UNREADABLE and not each.save.is_rejected:
            raise CkptdError(
                f"{each.where} may be the newest, but cannot be judged. "
                f"{report.findings[0].message}"
            )
    if choice.best or not choice.passed_over:
        return
    if lacks := [each.lack for each in choice.passed_over if each.lack]:
        raise CkptdError(lacks[0])
    if all(each.save.status is Status.UNSUPPORTED for each in choice.passed_over):
        raise unknown_kind(choice.passed_over[0].where)
    if sound := [each for each in choice.candidates if _is_a_lesser_save(each)]:
        raise BadCheckpoint(
            f"No checkpoint in {where} that training can go on from is valid. To start from "
            f"{sound[0].where} all the same, give the trainer that path."
        )
    raise BadCheckpoint(f"No checkpoint in {where} is valid.")


def unknown_kind(path: str) -> UnreadSaves:
    glob = shlex.quote(names.series_of(names.leaf_of(path)))
    return UnreadSaves(
        f"{path} may be a checkpoint, of a kind that ckptd does not read. If it is, give the "
        f"trainer its path yourself. If it is not, pass it over with --exclude {glob}."
    )


def _is_unread(candidate: Candidate) -> bool:
    return candidate.has_optimizer is None and not candidate.is_checked


def _is_a_lesser_save(candidate: Candidate) -> bool:
    is_sound = not candidate._replace(is_model_only=False).objection
    return is_sound and bool(candidate.has_weights)


def _with_models_marked(ordered: Sequence[Candidate]) -> list[Candidate]:
    """Mark the saves that have no optimizer, in a series whose other saves have one.

    Once one is known, those that are no larger are taken to lack it too. So the steps that
    rotation has stripped are not all read.
    """
    wholes, accepted = defaultdict(list), set()
    for each in ordered:
        if each.record and each.record.as_judged and not each.has_optimizer:
            accepted.add(each.series)  # the user has said that the run goes on without one
        if each.has_optimizer and not (each.overruled or each.series in accepted):
            wholes[each.series].append(each)
    marked, model_bytes = [], dict[str, int]()
    for each in ordered:
        size_bytes = each.save.stamp.size_bytes
        is_small = size_bytes <= model_bytes.get(each.series, -_SLACK_BYTES) + _SLACK_BYTES
        is_model = is_small if _is_unread(each) else each.has_optimizer is False
        # A trainer that strips `last.pt` at its end has finished, and wants no earlier state of it.
        others = (whole for whole in wholes[each.series] if whole.save.name != each.save.name)
        has_better = (_is_of_one_course(each, whole) for whole in others)
        if is_model and _needs_one(each) and any(has_better):
            model_bytes.setdefault(each.series, size_bytes)
            marked.append(each._replace(is_model_only=True))
        else:
            marked.append(each)
    return marked


def _needs_one(save: Candidate) -> bool:
    """An optimizer has no state before the first step, and a user's acceptance stands."""
    is_accepted = save.record is not None and save.record.as_judged is not None
    step = save.step if save.save.report else names.step_of(save.leaf)
    return not (save.objection or is_accepted or step == 0)


def _is_of_one_course(save: Candidate, other: Candidate) -> bool:
    """An older save of a later step is of a run that was abandoned, and says nothing of this."""
    mine, theirs = save.save.rank, other.save.rank
    return theirs > mine or theirs.progress <= mine.progress


def _fuller(head: Candidate, ordered: Sequence[Candidate]) -> list[Candidate]:
    """The save to read, to learn whether a head is a model-only last step.

    It is the newest of those that are larger, so a run that saves only weights costs no more reads.
    """
    if head.has_optimizer is not False or not _needs_one(head):
        return []
    for each in ordered:
        is_larger = each.save.stamp.size_bytes > head.save.stamp.size_bytes + _SLACK_BYTES
        is_own = each.series == head.series and _is_of_one_course(head, each)
        if is_larger and is_own and not each.objection:
            return [each] if _is_unread(each) else []
    return []


def _below_the_top(heads: Iterable[Candidate]) -> list[Candidate]:
    """A model that was saved at the top of a run holds nothing to resume from, so it comes last."""
    heads = list(heads)
    return [head for head in heads if not head.series.endswith("/.")] or heads


def _worth_resuming(heads: Sequence[Candidate], ordered: Sequence[Candidate]) -> list[Candidate]:
    """Leave out what is no save, and what is less than the run's saves that have all gone bad."""
    heads = [head for head in heads if not is_no_save(head)]
    if any(head.has_optimizer for head in heads):
        return heads
    alive = {head.series for head in heads}
    lost = [c for c in ordered if c.objection and not c.overruled and c.series not in alive]
    lost = [each for each in lost if each.save.status is not Status.UNSUPPORTED]

    def is_less(head: Candidate, save: Candidate) -> bool:
        is_better = save.has_optimizer and head.has_optimizer is False and _needs_one(head)
        is_named_better = is_named_a_save(save) and not is_named_a_save(head) and not head.step
        is_better = is_better or (is_named_better and not is_no_save(save) and not stands_in(save))
        return bool(is_better) and lies_in_run_of(head, save)

    return [head for head in heads if not any(is_less(head, save) for save in lost)]


def _best(
    heads: Sequence[Candidate],
    fellows: dict[str, list[Candidate]],
    ordered: Sequence[Candidate],
    where: str,
) -> Candidate | None:
    if not heads:
        return None
    # A series that is left only as older copies was deleted, and is no reason to refuse.
    newest = max((head.save.rank for head in heads if head.holder is None), default=())
    current = [head for head in heads if head.holder is None or head.save.rank > newest]
    alike = _resumable(heads, fellows) or _resumable(current, fellows)
    if not alike:
        raise AmbiguousRef(
            f"{where} covers several series. {_choices((h.series for h in heads), where)} "
            "If they are the saves of one run, say so with --checkpoint."
        )
    best = _newest(alike, ordered)
    _require_usual_lag(best, ordered)
    if globs := neighbours.rivals(ordered, best):
        raise AmbiguousRef(
            f"{where} holds the saves of several experiments. {_choices(globs, where)}"
        )
    return best


def _require_usual_lag(best: Candidate, ordered: Sequence[Candidate]) -> None:
    """Refuse to go back over more model-only saves than the run has made in a row before.

    A last step is often one. Several may mean that the run has stopped saving its optimizer.
    """
    own = {c.save.name: c for c in reversed(ordered) if c.series == best.series}.values()
    newer = [c for c in own if c.is_model_only and c.save.rank > best.save.rank]
    older = (each.is_model_only for each in own if each.save.rank < best.save.rank)
    usual = max((len(list(row)) for is_model, row in groupby(older) if is_model), default=0)
    if len(newer) > usual + _MODELS_AT_THE_END:
        raise AmbiguousRef(
            f"The {len(newer)} saves after {best.where} have no optimizer. To go back, give the "
            f"trainer that save. To go on from {newer[-1].where}, pass over those that have one "
            "with --exclude."
        )


def _choices(globs: Iterable[str], where: str) -> str:
    is_relative = not places.is_absolute(where)
    paths = sorted(os.path.relpath(g) if is_relative and os.path.isabs(g) else g for g in globs)
    return f"Choose one: {listing([f'`ckptd latest {shlex.quote(p)}`' for p in paths], 20)}."


def _resumable(heads: Sequence[Candidate], fellows: dict[str, list[Candidate]]) -> list[Candidate]:
    """The heads that can stand in for each other. None if they are of several runs or models."""
    heads = [head for head in heads if not any(_lies_beside(head, other) for other in heads)]
    if len({experiment_of(head) for head in heads}) != 1:
        return []
    steps = [head for head in heads if head.series in fellows]
    if any(_is_a_later_part(head, step) for head in heads for step in steps):
        return []
    if whole := [head for head in heads if head.has_optimizer]:
        # A discriminator that is saved without its optimizer is still another model.
        is_last = all(map(stands_in, whole))
        heads = whole + [h for h in heads if not (h.has_optimizer or is_last or stands_in(h))]
    is_known = whole or all(head.has_optimizer is not None for head in heads)
    has_several = len({head.tensor_names_digest for head in heads}) > 1
    if is_known and (has_several or any(head in steps for head in heads)):
        heads = [head for head in heads if not stands_in(head)] or heads
    if len({head.tensor_names_digest for head in heads}) > 1:
        return []
    return [head for head in heads if not is_called(head, "ema")] or heads


def _is_a_later_part(head: Candidate, step: Candidate) -> bool:
    """Whether it is a `G_latest` that is newer than the steps of `G_N` and `D_N`.

    Its name has no step, so nothing shows that its own fellows are as new as it is.
    """
    is_later = head.save.rank > step.save.rank and not neighbours.are_close(head, step)
    is_alone_whole = head.has_optimizer and not step.has_optimizer
    return _is_last(head) and is_later and not is_alone_whole


def _is_last(candidate: Candidate) -> bool:
    return is_called(candidate, "last", "latest")


def _newest(heads: Sequence[Candidate], ordered: Sequence[Candidate]) -> Candidate:
    """The one that was made last. A copy of a run has lost that order, so there steps decide."""
    newest = max(heads, key=lambda head: head.save.rank)
    since_ns = _copied_since(newest, ordered)
    copied = [head for head in heads if head.save.rank.moment_ns >= since_ns]
    lasts = [head for head in copied if _is_last(head)]
    if len(copied) < 2 or all(head.step is not None for head in copied):
        return max(copied, key=lambda head: (head.step or 0, head.save.rank))
    return max(lasts or copied, key=lambda head: head.save.rank)


def _copied_since(save: Candidate, ordered: Sequence[Candidate]) -> int:
    """When the files began that were written up to this one with no time to train between them."""
    since_ns, stamp = save.save.rank.moment_ns, save.save.stamp
    stamps = (each.save.stamp for each in ordered if each.holder == save.holder)
    earlier = sorted((s for s in stamps if s.made_ns <= since_ns), key=lambda s: -s.made_ns)
    for later, other in pairwise([stamp, *earlier]):
        if since_ns - other.made_ns > later.copy_ns:
            break
        since_ns = other.made_ns
    return since_ns


def _passed_over(ordered: Sequence[Candidate], step: Sequence[Candidate]) -> list[Candidate]:
    """The saves with an objection that come before the chosen files, or all if there are none."""
    ends = {each.series: ordered.index(each) for each in step}
    end = ends[step[0].series] if step else len(ordered)
    since_ns = _copied_since(step[0], ordered) if step else 0

    def is_newer(at: int, each: Candidate) -> bool:
        is_copied_last = _is_last(each) and each.save.rank.moment_ns >= since_ns
        is_copied_last = is_copied_last and each.series not in ends and each.holder is None
        return at < ends.get(each.series, end) or bool(each.bad_fellow) or is_copied_last

    return [
        each
        for at, each in enumerate(ordered)
        if each.objection and not each.overruled and is_newer(at, each)
        if each.series in ends or each.bad_fellow or not is_no_save(each)
        if _may_be_a_save(each)
    ]


def _may_be_a_save(candidate: Candidate) -> bool:
    """A file of an unknown kind may be one only if it is named so, and is not rejected."""
    if candidate.save.status is not Status.UNSUPPORTED:
        return True
    leaf = names.leaf_of(candidate.where)
    is_named = names.is_like_a_save(leaf) or labels.says_state(leaf)
    return is_named and not candidate.save.is_rejected


def _look_alikes(heads: Sequence[Candidate], best: Candidate) -> list[str]:
    """The series that only their tensors' names show to be of one run, if there are several."""
    alike = (head for head in heads if head.tensor_names_digest == best.tensor_names_digest)
    leaves = sorted({names.leaf_of(head.series) for head in alike if not stands_in(head)})
    return leaves if len(leaves) > 1 else []


def _lies_beside(head: Candidate, save: Candidate) -> bool:
    """As `teacher.pt` or `preds_epoch3.pt` does, in a run whose saves can be resumed from."""
    is_data = labels.says_data(head.leaf) and not head.has_weights
    if head.has_optimizer or (is_named_a_save(head) and not is_data):
        return False
    is_whole = save.has_optimizer or (is_data and save.has_weights)
    return bool(is_whole) and is_named_a_save(save) and lies_in_run_of(head, save)
