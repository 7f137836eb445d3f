"""A finding that names the last good save names the right one."""

import re

from courses import state, write
from daemons import until
from hypothesis import given
from hypothesis import strategies as st
from saves import save

from ckptd.series.order import Rank
from ckptd.series.series import FOLLOWED, Entry, Series
from ckptd.types.findings import finding
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp
from ckptd.verify.offline import Checker

NAN = float("nan")
REPORTS = {
    "good": Report(status=Status.VALID),
    "rejected": Report(status=Status.VALID),
    "nan": Report(status=Status.SUSPECT, findings=[finding("non_finite", "It holds NaN.")]),
    "cut": Report(status=Status.INVALID, findings=[finding("truncated", "It is short.")]),
    "unreadable": Report(status=Status.UNREADABLE, findings=[finding("io_error", "It failed.")]),
    "unjudged": None,
}


def entry(at, kind):
    rank, stamp = Rank(at, (at,), at, f"step-{at}"), Stamp(at, 1, at, at)
    return Entry(rank, stamp, REPORTS[kind], is_rejected=kind == "rejected", path=rank.name)


def named(report):
    found = re.findall(r"The last good save is (\S+?)(?: \(step \d+\))?\.$", first(report), re.M)
    return found[0].rpartition("/")[2] if found else None


def first(report):
    return next(item.message for item in report.findings if item.code == "non_finite")


@given(st.lists(st.sampled_from(list(REPORTS)), max_size=12), st.randoms())
def test_it_is_good_and_nothing_since_may_be(kinds, random):
    entries = [entry(at, kind) for at, kind in enumerate([*kinds, "nan", "good"])]
    save, series = entries[-2], Series(random.sample(entries, len(entries)))
    decisive = [at for at, kind in enumerate(kinds) if kind in ("good", "unjudged", "unreadable")]
    expected = f"step-{decisive[-1]}" if decisive and kinds[decisive[-1]] == "good" else None
    report = series.naming_last_good(save, save.report)
    assert named(report) == expected
    assert series.naming_last_good(save, report) == report


@given(st.lists(st.sampled_from(list(REPORTS)), max_size=40))
def test_a_save_is_compared_with_the_last_good_ones_however_many_bad_ones_lie_between(kinds):
    entries = [entry(at, kind) for at, kind in enumerate([*kinds, "unjudged", "good"])]
    before = Series(entries).before(entries[-2])
    good = [each for each, kind in zip(entries, kinds, strict=False) if kind == "good"]
    assert before == sorted(before) and all(each.rank < entries[-2].rank for each in before)
    assert all(each in before for each in good[-FOLLOWED:])


def test_it_is_named_once_a_save_in_between_is_deleted_unfinished(run):
    run.client.wait(save(state(1), run / "step-1.pt"))
    with (run / "step-2.pt").open("wb") as unfinished:
        unfinished.write((run / "step-1.pt").read_bytes()[:500])
        unfinished.flush()
        run.becomes("step-2.pt", "writing")
        assert named(run.client.wait(save(state(3, scale=NAN), run / "step-3.pt"))) is None
        (run / "step-2.pt").unlink()
        until(lambda: named(run.newest("step-3.pt")) == "step-1.pt")


def test_one_that_was_saved_over_is_named_with_its_version(run):
    good = run.client.wait(save(state(1), run / "last.pt"))
    bad = run.client.wait(save(state(2, scale=NAN), run / "last.pt"))
    assert named(bad) == f"last.pt@{good.version[:12]}"


def test_it_is_corrected_when_an_acceptance_is_undone(run):
    states = [state(1, 77), state(2, 77), state(3, 77, scale=NAN)]
    _, second, bad = (run.client.wait(path).name for path in write(run.path, states))
    run.client.accept(bad)
    run.client.reject(second)
    assert named(run.client.accept(bad, undo=True)) == "step-1.pt"


def test_a_backlog_that_ends_in_nan(serve, runs):
    write(runs / "a", [state(step, scale=1 if step <= 30 else NAN) for step in range(1, 51)])
    checker = Checker()
    offline = checker.judge_all(checker.find(str(runs), print).checkpoints, print)
    assert [named(o.report) for _, o in offline if o.report.step > 30] == ["step-30.pt"] * 20

    def told(run):
        return [named(report) for report in run.ls() if report.status == "suspect"]

    with serve() as daemon:
        (run := daemon.run("a")).becomes("step-30.pt", "valid")
        assert told(run) == ["step-30.pt"] * 20
        logged = " ".join(line["message"] for line in daemon.log())
        assert set(re.findall(r"The last good save is (\S+)", logged)) <= {"runs/a/step-30.pt"}
        run.client.reject("runs/a/step-30.pt")
        assert "step-30.pt" not in told(run)
        until(lambda: told(run) == ["step-29.pt"] * 20)
    assert told(serve().run("a")) == ["step-29.pt"] * 20
