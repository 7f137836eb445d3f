"""Which mirrors are kept, and what tag, reject and scrub do to them."""

import shutil
import threading

import pytest
import torch
from daemons import cli, until
from directories import trainer, write_json
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same
from saves import cut, diverged, save, weights

import ckptd
from ckptd.layouts.candidates import Candidates
from ckptd.series.order import Rank
from ckptd.store.catalog import Catalog
from ckptd.store.marks import SCORING, Mark, Result
from ckptd.store.record import Fate, Record
from ckptd.store.retention import Best, Policy, Rule, Worth, spent_records, worths
from ckptd.types.stamp import Stamp


def judged(run, step, leaf="step-{}.pt", **more):
    state = {"model": weights(step), "step": step, "run": run.name, **more}
    return run.client.wait(save(state, run / leaf.format(step)))


def step_of(run, pin=""):
    return run.client.load(run.name + pin, select="step")


def test_milestones_the_best_and_rules_for_some_runs(serve, runs, tmp_path):
    (config := tmp_path / "ckptd.toml").write_text(
        "keep_last = 1\nkeep_every = 4\n"
        '[runs."b*"]\nkeep_every = 0\nkeep_best = "2:val/loss"\n'
        '[runs."runs/c"]\nkeep-best = "1:eval_accuracy:max"\n'
    )
    daemon = serve("--config", config)
    a, b, c = (daemon.run(name) for name in "abc")
    for step, loss in enumerate([5, 1, 4, float("nan"), 2, 3], 1):
        judged(a, step)
        judged(b, step, val={"loss": torch.tensor(float(loss))})
    for step, accuracy in enumerate([0.2, 0.9, 0.5], 1):
        history = [{"eval_accuracy": 0.99, "step": 0}, {"eval_accuracy": accuracy, "step": step}]
        state = {"global_step": step, "log_history": history}
        write_json(trainer(c / f"checkpoint-{step}", step) / "trainer_state.json", state)
        c.client.wait(c / f"checkpoint-{step}")
    until(lambda: a.mirrored() == ["step-6.pt", "step-4.pt"])
    until(lambda: b.mirrored() == ["step-6.pt", "step-5.pt", "step-2.pt"])
    until(lambda: c.mirrored() == ["checkpoint-3", "checkpoint-2"])


@pytest.mark.parametrize(
    ("glob", "applies"),
    [
        *((glob, True) for glob in ("gpt*", "runs/gpt", "runs", "out/gpt", "/mnt/exp/out/gpt")),
        *((glob, False) for glob in ("bert", "pt", "exp*", "*1")),
    ],
)
def test_a_table_is_for_a_run_with_all_its_keys_or_with_none(glob, applies):
    roots, name = [("runs", "/mnt/exp/out")], "runs/gpt/step-1"
    policy = Policy(by_run=[(glob, {"keep_last": 9})], roots=roots)
    candidates = Candidates(by_run=[(glob, {"require": ["DONE"]})], roots=roots)
    assert (policy.rule_for(name).keep_last == 9) is applies
    assert bool(candidates.required(name, "/mnt/exp/out/gpt/step-1")) is applies


@given(
    st.lists(st.tuples(st.sampled_from(["valid", "suspect"]), st.booleans(), st.booleans())),
    st.integers(1, 3),
)
def test_no_rule_drops_the_last_good_save_or_a_tagged_one(saves, keep_last):
    records = []
    for n, (status, is_rejected, is_tagged) in enumerate(saves):
        report = ckptd.Report(status=ckptd.Status(status), version=str(n), step=n)
        records.append(Record(report, Rank(-n, (), 0, f"a/{n}.pt"), Stamp(n, 0, 0, 0), "", False))
        records[-1].rejected_at_ns, records[-1].tags = (
            int(is_rejected),
            {"t": 1} if is_tagged else {},
        )
    kept = worths(records, Rule(keep_last, 5, Best(1, "loss")))
    good = [record for record in records if record.is_good]
    assert all(kept[record.version] is Worth.VITAL for record in records if record.tags)
    assert all(kept[record.version] >= Worth.LAST_GOOD for record in good[:1])
    for record in good[:1]:
        record.source = Fate.DELETED
        assert worths(records, Rule(keep_last))[record.version] is Worth.VITAL
    assert all(record.version in kept for record in good[:keep_last])


def test_a_low_scores_alarm_ends_with_its_run_and_for_good_when_that_goes_back():
    def add(moment, step):
        report = ckptd.Report(status=ckptd.Status.VALID, version=str(moment), step=step)
        rank = Rank(moment, (step,), moment, f"runs/a/step-{step}.pt")
        catalog.add(record := Record(report, rank, Stamp(moment, 1, 1, 1), "", False))
        return record

    catalog = Catalog()
    low, later = add(1, 40), add(2, 50)
    result = Result(low.series, 1, "e", shortfall="it is bad")
    catalog.take_mark(Mark(1, low.name, low.save, SCORING, result=result))
    low.source = Fate.DELETED
    assert catalog.alarms("runs/a") == [low]
    later.source = Fate.DELETED
    assert catalog.alarms("runs/a") == []
    again, _ = add(3, 35), add(4, 45)
    again.source = Fate.DELETED
    assert (catalog.alarms("runs/a"), spent_records(catalog, low.series)) == ([], [later])


def test_the_size_cap_spares_each_last_good_save_and_each_tagged_one(serve, runs):
    daemon = serve("--keep-last", 10, "--max-store-size", "150KB")
    a, b = daemon.run("a"), daemon.run("b")
    judged(b, 1)
    a.client.tag(judged(a, 1).name, "first")
    for step in range(2, 7):
        judged(a, step)
    until(lambda: a.mirrored() == ["step-6.pt", "step-5.pt", "step-1.pt"])
    assert b.mirrored() == ["step-1.pt"]
    assert daemon.metric("store_bytes") <= daemon.metric("store_limit_bytes") == 150_000


def test_a_tag_keeps_a_version_and_can_be_moved(serve, runs):
    run = serve("--keep-last", 1).run("a")
    judged(run, 1)
    assert "is tagged prod" in cli("tag", run.name, "prod", "--server", run.daemon.grpc).stdout
    for step in (2, 3):
        judged(run, step)
    run.daemon.kill()
    run = serve("--keep-last", 1).run("a")
    until(lambda: run.mirrored() == ["step-3.pt", "step-1.pt"])
    assert step_of(run, "@prod") == 1 and run.newest("step-1.pt").tags == ["prod"]

    run.client.tag(judged(run, 4, "last.pt").name, "prod")
    assert step_of(run, "@prod") == 4 and run.newest("step-1.pt").tags == []
    run.client.tag(run.name, "prod", delete=True)
    with pytest.raises(ckptd.NoMatch):
        step_of(run, "@prod")
    for bad in ("beef", "", "a b", "a/b"):
        with pytest.raises(ckptd.CkptdError, match="cannot be a tag"):
            run.client.tag(run.name, bad)


def test_a_watch_goes_back_after_a_rejection_and_after_a_moved_tag(run):
    first, newest, tagged = judged(run, 1), [], []
    judged(run, 2)
    run.client.tag(run.name, "prod")

    def follow(ref, steps):
        steps.extend(report.step for report in client.watch(ref))

    with ckptd.Client(run.daemon.grpc) as client:
        for arguments in ((run.name, newest), (f"{run.name}@prod", tagged)):
            threading.Thread(target=follow, args=arguments, daemon=True).start()
        until(lambda: newest == tagged == [2])
        run.client.tag(first.name, "prod")
        until(lambda: tagged == [2, 1])
        rejected = run.client.reject(run.name)
        until(lambda: newest == [2, 1])
        with pytest.raises(ckptd.NoMatch, match="rejected"):
            step_of(run, f"@{rejected.version}")
        assert (
            cli("latest", run.path, "--store", run.daemon.store).stdout == f"{run / 'step-1.pt'}\n"
        )
        run.client.reject(rejected.name, undo=True)
        until(lambda: newest == [2, 1, 2])


def test_rejecting_a_bad_save_clears_its_alarm_for_good(serve, runs):
    run = serve().run("a")
    judged(run, 1)
    run.client.wait(cut(save(weights(), run / "step-2.pt")))
    assert run.metric("latest_checkpoint_valid") == 0 and run.metric("alarm", status="invalid") == 1
    assert cli("reject", "runs/a/step-2.pt", "--server", run.daemon.grpc).returncode == 0
    run.daemon.kill()
    run = serve().run("a")
    assert run.metric("latest_checkpoint_valid") == 1 and step_of(run) == 1
    run.client.wait(save({"model": diverged()}, run / "step-3.pt"))
    assert run.metric("latest_checkpoint_valid") == 0


def test_rejecting_the_earlier_save_accepts_a_new_shape(run):
    first = judged(run, 1)
    assert judged(run, 2, model={"fc.weight": torch.ones(3, 3)}).status == "suspect"
    run.client.reject(first.name)
    assert step_of(run) == 2


def test_rejecting_the_only_judged_save_wakes_the_history(serve, runs):
    for step in (1, 2):
        save({"step": step, **weights(step)}, runs / f"a/step-{step}.pt")
    run = serve().run("a")
    run.client.reject(run.becomes("step-2.pt", "valid").name)
    run.becomes("step-1.pt", "valid")
    assert step_of(run) == 1


def test_scrub_rebuilds_what_it_can_and_withdraws_the_rest(serve, runs, tmp_path):
    run = serve().run("a")
    reports = [judged(run, step) for step in (1, 2, 3)]
    assert cli("scrub", "--server", run.daemon.grpc).returncode == 0
    for report in reports[1:]:
        run.daemon.rot(report)
    (run / "step-3.pt").unlink()
    result = cli("scrub", "--server", run.daemon.grpc)
    assert result.returncode == 1 and "2 had rotted" in result.stdout
    assert result.stdout.count("rebuilt") == 1 and run.daemon.metric("rotten_mirrors_total") == 2
    assert_same(torch.load(run.client.fetch(run.name, tmp_path / "got"))["model"], weights(2))
    assert [path.name for path in (run.daemon.store / "rotten").iterdir()] == [reports[2].version]


def test_scrubbing_in_the_background(serve, runs):
    run = serve("--scrub-interval", 0.2).run("a")
    path = run.daemon.rot(judged(run, 1))
    until(lambda: run.daemon.metric("rotten_mirrors_total") and run.mirrored())
    assert path.read_bytes() == (run / "step-1.pt").read_bytes()


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("how", ["fetch", "load"])
@pytest.mark.parametrize("offset", [100, 500_000], ids=["pickle", "tensor"])
def test_a_reader_that_meets_rot_gets_the_rebuilt_mirror(run, tmp_path, local, how, offset):
    state = weights(rows=2000) | {run.name: torch.ones(1)}
    run.daemon.rot(run.client.wait(save(state, run / "a.pt")), offset)
    with ckptd.Client(run.daemon.grpc, local=local) as client:
        fetched = how == "fetch" and client.fetch(run.name, tmp_path / "got")
        assert_same(torch.load(fetched) if fetched else client.load(run.name), state)


def test_a_reader_falls_back_when_the_newest_cannot_be_rebuilt(run):
    judged(run, 1)
    run.daemon.rot(judged(run, 2), 20_000)
    (run / "step-2.pt").unlink()
    assert_same(run.client.load(run.name, select="model"), weights(1))


def test_a_link_in_the_store_is_not_followed(run, tmp_path):
    report = judged(run, 1)
    mirror = run.daemon.store / "mirrors" / report.version / "files/step-1.pt"
    shutil.move(mirror, tmp_path / "outside")
    mirror.symlink_to(tmp_path / "outside")
    (run / "step-1.pt").unlink()
    assert run.daemon.request(f"/runs/resolve/{report.version}/step-1.pt")[0].status == 503
