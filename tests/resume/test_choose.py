"""The pure choice, for what only stored verdicts and copies bring about."""

import pytest

from ckptd.layouts.checkpoint import Checkpoint
from ckptd.resume.candidate import Candidate
from ckptd.resume.choose import choose
from ckptd.resume.field import Field
from ckptd.resume.known import Known
from ckptd.series.order import Rank
from ckptd.series.series import Entry
from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record
from ckptd.types.errors import AmbiguousRef
from ckptd.types.findings import finding
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp
from ckptd.verify.offline import Checker

VALID = Report(status=Status.VALID)


def head(series, at, names, has_optimizer, holder=0):
    save = Entry(Rank(at, (), at, series), Stamp(at, 1, at, at), VALID)
    return Candidate(series, save, series, None, holder, names, has_optimizer, is_checked=True)


def test_it_does_not_guess_where_old_verdicts_leave_the_optimizer_unknown():
    with pytest.raises(AmbiguousRef):
        choose([head("r/model_*.pt", 1, "a", None), head("r/last.pt", 2, "b", None)], "r")
    heads = [head("r/best.pt", 1, "a", None), head("r/step_*.pt", 2, "b", True)]
    assert choose(heads, "r").best == heads[1]


def test_a_deleted_experiment_counts_only_if_it_is_newer():
    here = head("r/a/step_*.pt", 2, "a", True, holder=None)
    assert choose([here, head("r/trial/step_*.pt", 1, "a", True)], "r").best == here
    with pytest.raises(AmbiguousRef):
        choose([here, head("r/trial/step_*.pt", 3, "a", True)], "r")


def test_a_copy_stands_in_for_a_fellow_that_is_damaged():
    def file(letter, step, holder=None):
        each = head(f"r/{letter}_{step}.pt", step, letter, True, holder)
        return each._replace(series=f"r/{letter}_*.pt")

    rest, sound = [file("G", 1), file("D", 1), file("G", 2)], file("D", 2)
    report = Report(status=Status.INVALID, findings=[finding("truncated", "It is cut.")])
    damaged = sound._replace(save=sound.save._replace(report=report))
    choice = choose([*rest, damaged, copy := file("D", 2, holder=0)], "r")
    assert (choice.best, choice.fellows, choice.passed_over) == (rest[2], [copy], [damaged])
    assert choose([*rest, damaged, copy._replace(overruled="deleted.")], "r").best == rest[0]


@pytest.mark.parametrize("touched", [1, 2])
@pytest.mark.parametrize("is_rejected", [False, True])
def test_a_touched_share_has_the_place_and_the_rejection_of_its_whole(touched, is_rejected):
    known, shares = Known(), []
    known.catalog, known.paths, known.copy_of = Catalog(), {}, lambda record: None
    for step in (1, 2):
        name, at = f"/r/step_{step}", step * 10**11
        report, stamp = Report(status=Status.VALID, saved_at=at / 1e9), Stamp(step, 1, at, at)
        whole = Record(report, Rank(at, (step,), at, name), stamp, "", True, Fate.SPREAD)
        whole.shares, whole.has_optimizer = ["a/1", "b/1"], True
        whole.rejected_at_ns = int(is_rejected and step == 2)
        known.paths[whole] = name
        at = 10**12 if step == touched else at
        shares.append(Checkpoint(name, name, Stamp(9 + step, 1, at, at), files=()))
    (chosen,) = choose(Field(shares, [known], Checker()).all, "/r").to_check
    assert chosen.where == ("/r/step_1" if is_rejected else "/r/step_2")
