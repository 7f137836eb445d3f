"""What is stored of a save holds after changes that no daemon has seen, and only for that save."""

import os
import shutil
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from courses import state, write
from daemons import Daemon, until
from directories import by_hand
from saves import Reduces, save

from ckptd.layouts.candidates import Candidates
from ckptd.resume.known import Known, KnownToDaemon, KnownToStore
from ckptd.resume.latest import find, latest
from ckptd.series.order import Rank
from ckptd.store.catalog import Catalog
from ckptd.store.disk import Disk, read_catalog
from ckptd.store.marks import REJECTION, Mark
from ckptd.store.record import Fate, Record
from ckptd.types.findings import finding
from ckptd.types.report import Report, Status
from ckptd.types.stamp import Stamp
from ckptd.verify.offline import Checker


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A daemon that has judged some runs, and has stopped. Each test has a run to itself."""
    (top := tmp_path_factory.mktemp("stopped")).joinpath("runs").mkdir()
    write(top / "runs/preexisting", [state(step, 24) for step in range(1, 6)])
    with Daemon(top) as daemon:
        daemon.run("preexisting").becomes("step-5.pt", "valid")
        client = daemon.client
        for seed, name in enumerate([*HARMS, "forgotten", "saved-over"]):
            for path in write(daemon.runs / name, [state(1, seed), state(2, seed)]):
                client.wait(path)
            client.reject(f"runs/{name}/step-2.pt")
        client.forget("runs/forgotten/step-2.pt")
        for step in (1, 2):
            client.wait(by_hand(daemon.runs / f"grown/step_{step}", step))
        client.reject("runs/grown/step_2")
        refused = Reduces(torch._utils._rebuild_parameter, torch.arange(3), True, {})
        for path in write(
            daemon.runs / "unloadable", [state(1, 20), state(2, 20) | {"n": refused}]
        ):
            client.wait(path)
        states = [state(100, 21), state(200, 21), state(300, 21, scale=1000)]
        for path in write(daemon.runs / "diverged", states):
            client.wait(path)
        for path in write(daemon.runs / "old", [state(step, 22) for step in (1, 2, 3)]):
            client.wait(path)
        for step in (1, 2):
            client.wait(by_hand(daemon.runs / f"parts/step_{step}", 30 + step))
        client.reject("runs/parts/step_2")
        client.wait(*write(daemon.runs / "o1", [state(1, 23)]))
        for name, rows in (("gen_1.pt", 8), ("disc_2.pt", 9)):
            client.wait(save({name: torch.randn(rows, 8)}, daemon.runs / "gan" / name))
    return daemon


def chosen(daemon, name, below="", **globs):
    checker = Checker(candidates=Candidates(**globs))
    path = latest(str(daemon.runs / name / below), str(daemon.store), checker, print)
    return path and os.path.relpath(path, daemon.runs / name)


def remount(folder):
    """Give each file a new inode number and keep its times, as a new mount of s3fs does."""
    old = folder.rename(folder.with_name(f"{folder.name}.unmounted"))
    shutil.copytree(old, folder)


HARMS = {
    "touched": os.utime,
    "renamed": lambda path: path.rename(path.with_name("step-3.pt")),
    "copied": lambda path: shutil.copy(path, path.with_name("last.pt")),
    "rewritten": lambda path: path.write_bytes(path.read_bytes()),
    "remounted": lambda path: remount(path.parent),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_rejection_follows_the_bytes(stopped, harm):
    HARMS[harm](stopped.runs / harm / "step-2.pt")
    assert chosen(stopped, harm) == "step-1.pt"


def test_a_rejection_outlasts_forgetting_and_a_touch(stopped):
    os.utime(stopped.runs / "forgotten/step-2.pt")
    assert chosen(stopped, "forgotten") == "step-1.pt"


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_rejection_of_files_that_were_never_read_outlasts_a_remount(tmp_path, is_forgotten):
    _, newer = write(tmp_path / "run", [state(1), state(2)])
    stamp, name = Stamp.of(newer.stat()), f"run/{newer.name}"
    known = Known()
    known.catalog, known.paths, known.copy_of = Catalog(), {}, lambda record: None
    known.catalog.take_mark(Mark(1, name, stamp.identity, REJECTION))
    if not is_forgotten:
        report = Report(status=Status.UNREADABLE, findings=[finding("io_error", "It failed.")])
        record = Record(report, Rank(stamp.mtime_ns, (2,), 0, name), stamp, "", False)
        known.catalog.add(record)
        known.paths[record] = str(newer)
    remount(tmp_path / "run")
    assert find(str(tmp_path / "run"), [known], Checker(), print).where.endswith("step-1.pt")


def test_a_rejected_step_that_is_added_to_stays_rejected(stopped):
    (stopped.runs / "grown/step_2/eval.json").write_text("{}")
    assert chosen(stopped, "grown") == "step_1"


def test_a_new_save_under_a_rejected_name_is_not_rejected(stopped):
    save(state(3, len(HARMS) + 1), stopped.runs / "saved-over/step-2.pt")
    assert chosen(stopped, "saved-over") == "step-2.pt"


def test_a_touch_of_all_saves_moves_none_ahead_though_only_the_newest_was_judged(stopped):
    now = (time.time(),) * 2
    for path in (stopped.runs / "preexisting").iterdir():
        os.utime(path, now)
    assert chosen(stopped, "preexisting") == "step-5.pt"


def test_a_touched_save_keeps_its_place_while_a_daemon_has_yet_to_read_it_again(stopped):
    os.utime(stopped.runs / "old/step-1.pt")
    assert chosen(stopped, "old") == "step-3.pt"
    (record,) = read_catalog(stopped.store).catalog.by_name["runs/old/step-1.pt"]
    with closing(Disk(stopped.store)) as disk:
        disk.write(replace(record, source=Fate.REPLACED))
    assert chosen(stopped, "old") == "step-3.pt"


def test_a_file_of_a_rejected_step_is_passed_over(stopped):
    assert chosen(stopped, "parts", "step_*/model.pt") == "step_1/model.pt"


def test_an_empty_directory_is_no_glob_for_another_runs_mirrors(stopped):
    (stopped.runs / "o[1]").mkdir()
    assert chosen(stopped, "o[1]") is None


def test_what_is_excluded_is_not_taken_from_its_mirror(stopped):
    assert chosen(stopped, "gan", exclude=("disc_*",)) == "gen_1.pt"


def test_a_check_without_the_loader_does_not_overrule_it(stopped):
    assert chosen(stopped, "unloadable") == "step-1.pt"
    os.utime(stopped.runs / "unloadable/step-2.pt")
    assert chosen(stopped, "unloadable") == "step-1.pt"


def test_a_save_that_was_unreadable_is_still_compared(stopped):
    (record,) = read_catalog(stopped.store).catalog.by_name["runs/diverged/step-300.pt"]
    findings = [finding("io_error", "It failed.")]
    report = replace(record.report, status=Status.UNREADABLE, findings=findings, version=None)
    with closing(Disk(stopped.store)) as disk:
        disk.erase(record.name, record.version)
        disk.write(replace(record, report=report))
    assert chosen(stopped, "diverged") == "step-200.pt"


@pytest.mark.parametrize("has_an_old_mirror", [True, False])
def test_a_job_takes_the_newest_whole_save_that_another_node_has_uploaded(
    node, tmp_path, has_an_old_mirror
):
    remote = ["--remote", f"file://{tmp_path}/bucket"]
    here, there = (
        node(name, *remote, watch=[f"runs={tmp_path / name}/runs"]) for name in ("here", "there")
    )
    if has_an_old_mirror:
        here.client.wait(*write(here.runs / "a", [state(100)]))
        shutil.rmtree(here.runs / "a")
    there.client.wait(save(state(900), there.runs / "a/step-900.pt"))
    there.client.wait(save(state(950)["model"], there.runs / "a/ema-950.pt"))
    until(lambda: here.run("a").status("ema-950.pt") and here.run("a").status("step-900.pt"))
    where = str(here.runs / "a")
    daemon = KnownToDaemon(here.client, where, is_directory=True, to_resume=True)
    best = find(where, [KnownToStore(here.store, where), daemon], Checker(), print)
    daemon.bring(best.record, tmp_path / "got")
    assert torch.load(tmp_path / "got/step-900.pt")["step"] == 900
