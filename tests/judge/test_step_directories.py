"""A daemon's verdicts on step directories, and on their members."""

import shutil

import pytest
import torch
from daemons import until
from directories import by_hand, pretrained
from loaders import assert_same
from saves import codes, cut, save, weights

import ckptd
from ckptd.series.order import Rank
from ckptd.store import retention
from ckptd.store.catalog import Catalog
from ckptd.store.record import Fate, Record
from ckptd.types.stamp import Stamp
from ckptd.watch.timing import Completeness, Patience, Writer

NESTED = ("actor/model.pt", "actor/optim.pt", ".metadata.json", "data.pt")


def judged(run, step, parts=NESTED):
    return run.client.wait(by_hand(run / f"step_{step}", step + len(run.name) * 1000, parts))


def test_a_half_step_alarms_its_run_until_a_whole_one_comes(run, tmp_path):
    assert judged(run, 1).name == f"{run.name}/step_1"
    shutil.rmtree(run / "step_1")  # as a trainer that keeps one save does
    half = judged(run, 2, NESTED[:1])
    assert (half.status, codes(half)) == ("invalid", {"missing_file"})
    assert run.metric("alarm", status="invalid") == 1
    for step in range(3, 7):
        assert judged(run, step).status == "valid"
    assert run.metric("alarm") == 0
    until(lambda: run.mirrored() == ["step_6", "step_5", "step_4"])
    copy = run.client.fetch(run.name, tmp_path / "copy")
    assert all((copy / part).exists() for part in NESTED)


def test_a_member_is_a_ref_and_has_a_verdict_before_its_step_is_whole(run, tmp_path):
    judged(run, 1)
    first = torch.load(run / "step_1/actor/model.pt")
    save(weights(2), member := run / "step_2/actor/model.pt")
    report = run.client.wait(member)
    assert (report.name, report.status) == (f"{run.name}/step_2/actor/model.pt", "valid")
    assert_same(dict(run.client.load(f"{report.name}@{report.version}")), weights(2))
    assert run.status("step_2") == "writing" and run.metric("alarm") == 0

    shutil.rmtree(run / "step_1")
    until(lambda: not run.newest("step_1").source_exists)
    assert_same(dict(run.client.load(f"{run.name}/step_1/actor/model.pt")), first)
    assert run.client.wait(run / "step_2").status == "invalid"
    assert_same(dict(run.client.load(f"{run.name}/step_*/actor/model.pt")), first)
    assert run.client.reject(f"{run.name}/step_1/actor/model.pt").name == f"{run.name}/step_1"
    with pytest.raises(ckptd.NoMatch):
        run.client.load(f"{run.name}/step_1/actor/model.pt")


def test_rotating_parts_and_adding_exports_raise_no_alarm_and_keep_the_order(run):
    for step in (1, 2):
        judged(run, step)
    shutil.rmtree(run / "step_1/actor")
    until(lambda: not run.newest("step_1").source_exists)
    judged(run, 3)
    pretrained(run / "step_2/export")
    assert run.client.wait(run / "step_2").status == "valid"
    assert run.ls()[0].name == f"{run.name}/step_3"
    pretrained(run / "step_3/export")
    assert run.client.wait(run / "step_3").status == "valid"
    assert judged(run, 4).status == "valid"
    assert run.failures() == {} and run.metric("checkpoints_total", status="invalid") == 0


def test_a_step_may_lose_its_optimizer_just_before_or_after_the_next_is_saved(run):
    run.client.wait(by_hand(run / "step_1", 1, NESTED))
    (run / "step_1/actor/optim.pt").unlink()
    by_hand(run / "step_2", 2, NESTED)
    run.becomes("step_2", "valid")
    by_hand(run / "step_3", 3, NESTED)
    (run / "step_2/actor/optim.pt").unlink()
    run.becomes("step_3", "valid")
    assert [report.status for report in run.ls()] == ["valid"] * 3 and run.failures() == {}


def test_a_tag_on_a_member_falls_back_when_its_step_is_rejected(run):
    for step in (1, 2):
        by_hand(run / f"step_{step}", 9100 + step)
        run.client.tag(f"{run.client.wait(run / f'step_{step}').name}/model.pt", "prod")
    run.client.reject(f"{run.name}@prod")
    assert_same(dict(run.client.load(f"{run.name}@prod")), weights(9101))
    run.client.reject(f"{run.name}/step_2", undo=True)
    assert_same(dict(run.client.load(f"{run.name}@prod")), weights(9102))


@pytest.mark.slow
def test_it_does_so_too_in_a_clusters_catalog_whose_records_are_copies(serve, runs, tmp_path):
    run = serve("--remote", f"file://{tmp_path}/far").run("a")
    test_a_tag_on_a_member_falls_back_when_its_step_is_rejected(run)


def test_a_rejection_does_not_spread_by_a_member_that_every_step_has_alike(run):
    for step in (1, 2):
        run.client.wait(by_hand(run / f"step_{step}", 9200 + step))
        frozen = save(weights(9200), run / f"step_{step}/frozen.pt")
        assert not run.client.wait(frozen).rejected
        assert not run.client.wait(frozen.parent).rejected
        run.client.reject(f"{run.name}/step_{step}")


def test_a_member_shares_the_fate_of_its_own_save_of_a_name_that_is_saved_over(run):
    def saved(seed):
        run.client.wait(by_hand(run / "last", seed))
        return run.client.wait(run / "last/model.pt")

    run.client.tag(saved(9301).name, "prod")
    saved(9302)
    run.client.reject(f"{run.name}/last")
    assert_same(dict(run.client.load(f"{run.name}@prod")), weights(9301))


def test_the_verdicts_on_members_go_with_that_on_their_save():
    def add(name, at, source, of_step=""):
        report = ckptd.Report(status=ckptd.Status.VALID, version=f"{name}{at}")
        rank, stamp = Rank(at, (), at, f"a/{name}"), Stamp(at, 0, at, at)
        record = Record(report, rank, stamp, "", False, source, series="a/last", of_step=of_step)
        catalog.add(record)
        return record

    catalog = Catalog()
    wholes = [add("last", at, Fate.REPLACED if at < 3 else Fate.PRESENT) for at in (1, 2, 3)]
    members = [add("last/model.pt", at, Fate.ABSORBED, f"last{at}") for at in (1, 2, 3)]
    catalog.mirror_bytes[members[0].version] = 1
    assert list(map(catalog.step_of, members)) == wholes
    assert set(retention.spent_records(catalog, "a/last")) == {wholes[1], members[1]}


def test_a_reader_does_not_take_a_half_written_member_for_a_bad_one(run):
    judged(run, 1)
    cut(by_hand(run / "step_2", 2, NESTED[:3]) / "actor/model.pt")
    run.becomes("step_2", "writing")
    with pytest.raises(ckptd.NoMatch, match="step_2 is still being written"):
        run.client.load(f"{run.name}/step_2/actor/model.pt")
    assert run.client.wait(run / "step_2/actor/model.pt").status == "invalid"


def test_a_member_stays_the_same_version_when_its_step_is_rotated(run):
    save(weights(9400), member := by_hand(run / "step_1") / "model.pt", device="cuda:0")
    run.client.wait(member.parent)
    first = run.client.tag(f"{run.name}/step_1/model.pt", "prod")
    shutil.rmtree(member.parent)
    until(lambda: not run.newest("step_1").source_exists)
    assert [report.version for report in run.client.ls(first.name)] == [first.version]


def test_lone_checkpoints_are_one_series_under_their_own_names(run):
    for step in range(1, 6):
        assert judged(run, step, ["model.pt"]).name == f"{run.name}/step_{step}/model.pt"
        run.client.tag(run.name, "prod")
    assert [report.step for report in run.ls() if report.tags] == [5]
    pretrained(run / "step_5/export")
    assert run.client.wait(run / "step_5").status == "valid"
    assert judged(run, 6, ["model.pt"]).name == f"{run.name}/step_6/model.pt"
    until(lambda: "step_1/model.pt" not in run.mirrored())
    pretrained(run / "step_4/export")
    run.client.wait(run / "step_4")
    assert run.ls()[0].step == 6


@pytest.mark.parametrize(
    ("learns", "pause", "seconds"),
    [(True, None, 300), (True, 0.1, 30), (True, 100, 205), (False, 0.1, 300)],
)
def test_a_series_own_pauses_set_its_stall_timeout(learns, pause, seconds):
    assert (
        Patience(5, 300, learns).quiet_seconds(Writer.UNKNOWN, Completeness.INCOMPLETE, pause)
        == seconds
    )


@pytest.mark.slow
def test_a_dead_writer_is_noticed_long_before_the_default_stall_timeout(run):
    judged(run, 1)
    by_hand(run / "step_2", 2, NESTED[:2])
    assert codes(run.becomes("step_2", "invalid")) == {"missing_file"}  # which waits for 60 s
