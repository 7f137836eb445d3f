"""What tags, rejections and acceptances follow, and the log of them."""

import json
import shutil

import pytest
from daemons import cli, until
from directories import by_hand
from saves import cut, save, weights

import ckptd
from ckptd.series.order import Rank
from ckptd.store import retention
from ckptd.store.catalog import Catalog
from ckptd.store.marks import ACCEPTANCE, REJECTION, Mark
from ckptd.store.record import Fate, Record
from ckptd.types.stamp import Stamp


def judged(run, step, leaf="step-{}.pt", model=None):
    state = {"model": model or weights(step), "step": step, "run": run.name}
    return run.client.wait(save(state, run / leaf.format(step)))


def step_of(run, pin=""):
    return run.client.load(run.name + pin, select="step")


def test_a_rejection_follows_the_contents(run):
    judged(run, 1), judged(run, 2)
    run.client.wait(shutil.copy(run / "step-2.pt", run / "last.pt"))
    run.client.reject(f"{run.name}/step-2.pt")
    assert step_of(run) == 1
    assert run.client.wait((run / "step-2.pt").rename(run / "step-2-bad.pt")).rejected
    assert step_of(run) == 1
    run.client.reject(f"{run.name}/last.pt", undo=True)
    assert step_of(run) == 2 and not any(report.rejected for report in run.ls())


def test_latest_passes_over_a_rejected_save_that_was_forgotten(run):
    judged(run, 1)
    run.client.forget(run.client.reject(judged(run, 2).name).name)
    assert cli("latest", run.path, "--store", run.daemon.store).stdout == f"{run / 'step-1.pt'}\n"


def test_a_rejected_directory_stays_rejected_when_it_is_added_to(run):
    step = by_hand(run / "step_1", 7001)
    run.client.reject(run.client.wait(step).name)
    (step / "README.md").write_text("Do not use.")
    assert run.client.wait(step).rejected


def test_undo_brings_back_each_rejected_save_whose_source_is_gone(run):
    for step in (1, 2, 3):
        judged(run, step)
        (run / f"step-{step}.pt").unlink()
    for _ in range(2):
        run.client.reject(run.name)
    for step in range(4, 8):
        judged(run, step)
    until(lambda: "step-4.pt" not in run.mirrored())
    run.client.reject(f"{run.name}/step-2.pt", undo=True)
    assert "step-3.pt" in run.mirrored()
    run.client.tag(f"{run.name}/step-7.pt", "x")
    assert [e.action for e in run.client.log(run.name)] == ["reject", "reject", "unreject", "tag"]


def test_a_tag_moves_between_runs_and_falls_back_after_each_rejection(run):
    for step, leaf in enumerate(["a/step-{}.pt", "a/last.pt", "b/step-{}.pt", "b/step-{}.pt"], 1):
        run.client.tag(judged(run, step, leaf).name, "prod")
        assert step_of(run, "@prod") == step
    for step in range(5, 9):
        judged(run, step, "b/step-{}.pt")
    (run / "b/step-3.pt").unlink()
    until(lambda: "b/step-5.pt" not in run.mirrored())
    assert step_of(run, "/a@prod") == 2
    for step in (3, 2, 1):
        run.client.reject(f"{run.name}@prod")
        assert step_of(run, "@prod") == step
    run.client.reject(f"{run.name}/b/step-4.pt", undo=True)
    assert step_of(run, "@prod") == 4
    run.client.tag(run.name, "prod", delete=True)
    with pytest.raises(ckptd.NoMatch):
        step_of(run, "@prod")


def test_accepting_a_suspect_save_makes_it_the_one_to_compare_with(run):
    judged(run, 1)
    for step in (2, 3):
        smaller = {"fc.weight": weights(step)["fc.weight"]}
        assert judged(run, step, model=smaller).status == "suspect"
    result = cli("accept", f"{run.name}/step-2.pt", "--server", run.daemon.grpc)
    assert "is accepted" in result.stdout
    assert [(r.status, r.accepted) for r in run.ls()[:2]] == [("valid", False), ("valid", True)]
    assert run.metric("alarm") == 0 and step_of(run) == 3
    assert cli("latest", run.path, "--store", run.daemon.store).stdout == f"{run / 'step-3.pt'}\n"
    assert run.client.accept(run.name, undo=True).status == "suspect"
    assert run.metric("alarm", status="suspect") == 1 and step_of(run) == 1
    run.client.wait(cut(save(weights(), run / "step-4.pt")))
    with pytest.raises(ckptd.NoMatch, match="Only a suspect save"):
        run.client.accept(f"{run.name}/step-4.pt")


@pytest.mark.parametrize("ruling", [ACCEPTANCE, REJECTION])
def test_the_save_before_a_reset_is_kept_until_someone_rules_on_that(ruling):
    catalog, policy = Catalog(), retention.Policy(retention.Rule(keep_last=1))
    cause = ckptd.Finding(code="reset", severity=ckptd.Severity.SUSPECT, message="", hint="")
    for n in range(4):
        status, findings = ("suspect", [cause]) if n == 1 else ("valid", [])
        report = ckptd.Report(status=ckptd.Status(status), version=str(n), findings=findings)
        catalog.add(
            Record(report, Rank(n, (), 0, f"a/{n}.pt"), Stamp(n, 0, 0, 0), "", False, Fate.DELETED)
        )
        catalog.mirror_bytes[str(n)] = 1
    assert "0" in retention.wanted(catalog, "a/*.pt", policy)
    catalog.take_mark(Mark.decode(Mark(1, "a/1.pt", "1", ruling).encode()))
    assert "0" not in retention.wanted(catalog, "a/*.pt", policy)


def test_a_damaged_mark_holds_retention_back_and_the_log_outlasts_a_restart(serve, runs):
    with serve("--keep-last", 1) as daemon:
        run = daemon.run("a")
        run.client.tag(judged(run, 1).name, "prod")
        judged(run, 2)
    (mark,) = daemon.store.glob("marks/*.json")
    mark.write_bytes((whole := mark.read_bytes())[:20])
    for path in daemon.store.glob("mirrors/*/last-read"):
        path.unlink()
    run = serve("--keep-last", 1).run("a")
    judged(run, 3), judged(run, 4)
    until(lambda: run.mirrored() == ["step-4.pt", "step-2.pt", "step-1.pt"])
    assert run.daemon.metric("store_damaged_marks") == 1
    mark.write_bytes(whole)
    until(lambda: run.mirrored() == ["step-4.pt", "step-1.pt"])
    assert run.daemon.metric("store_damaged_marks") == 0 and step_of(run, "@prod") == 1
    (event,) = json.loads(cli("log", "runs/a", "--json", "--server", run.daemon.grpc).stdout)
    assert (event["action"], event["tag"], event["name"]) == ("tag", "prod", "runs/a/step-1.pt")
    assert "@" in event["by"] and "127.0.0.1" in event["by"]
