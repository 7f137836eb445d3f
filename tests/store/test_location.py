"""Where a job's store goes, how it is found again, and that others pass over it."""

import os
import shutil
import stat
import subprocess

import pytest
from daemons import cli, until
from saves import cut, save, weights

from ckptd.store.disk import Disk, Watched
from ckptd.store.location import job_store, name_in, serve_store, stores_of


@pytest.fixture(autouse=True)
def _state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_the_store_lies_beside_what_the_directory_leads_to(tmp_path):
    (tmp_path / "scratch/out").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to("scratch/out")
    assert stores_of(str(link)) == []
    assert job_store(str(link), False) == (store := tmp_path / "scratch/out.ckptd")
    assert stores_of(f"{link}/step-1.pt") == stores_of(f"{tmp_path}/scratch/out") == [store]
    assert stores_of(f"{tmp_path}/scratch") == stores_of(f"{tmp_path}/scratch/outer") == []


@pytest.mark.parametrize("mode", [0o700, 0o755, 0o2770])
def test_the_store_is_private_since_a_save_may_be_more_so_than_its_run(tmp_path, mode):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    assert stat.S_IMODE(job_store(str(out), False).stat().st_mode) == 0o700


def test_a_store_that_cannot_lie_beside_the_run_goes_home_and_stays_in_use(tmp_path):
    (obstacle := tmp_path / "out.ckptd").touch()
    store = job_store(out := str(tmp_path / "out"), False)
    assert store.parent == tmp_path / "state/ckptd-jobs"
    store.mkdir(parents=True)
    obstacle.unlink()
    assert [job_store(out, False)] == stores_of(out) == [store] and not obstacle.exists()


def test_each_host_of_a_node_local_job_has_its_own_store(tmp_path, monkeypatch):
    stores, out = set(), str(tmp_path / "out")
    for host in ("n1", "n2"):
        monkeypatch.setattr(os, "uname", lambda h=host: os.uname_result(("", h, "", "", "")))
        stores.add(store := job_store(out, True))
        assert stores_of(out) == [store]
    assert len(stores) == 2


def test_the_store_of_serve_is_found_for_what_it_watches(tmp_path):
    disk = Disk(serve_store())
    disk.watch(Watched("all", str(tmp_path / "runs"), 0))
    disk.close()
    assert stores_of(f"{tmp_path}/runs/gpt") == [disk.path] and stores_of(f"{tmp_path}/x") == []
    assert name_in(disk.path, f"{tmp_path}/runs/gpt") == "all/gpt"


@pytest.mark.skipif(not shutil.which("git"), reason="install git")
def test_git_passes_over_stores_but_not_over_a_directory_with_other_files(tmp_path):
    (job_store(str(tmp_path / "out"), False) / "job.log").touch()
    (tmp_path / "mixed").mkdir()
    (tmp_path / "mixed/notes.txt").touch()
    for name in ("store", "mixed"):
        Disk(tmp_path / name).close()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    seen = subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path, text=True)
    assert seen.split() == ["??", "mixed/"]


def stores_in(runs):
    """Make a job's store and one with a name of the user's, each with a damaged copy in it."""
    job = job_store(str(runs / "out"), False)
    Disk(own := runs / "kept").close()
    for path in (job / "set-aside/1/step-2.pt", own / "mirrors/ab/files/step-3.pt"):
        cut(save(weights(), path))
    return job, own


def test_check_and_latest_pass_over_stores(runs):
    good, stores = save(weights(), runs / "out/step-1.pt"), stores_in(runs)
    for arguments in ([runs], [runs, "--include", "*.pt"], [runs / "out", *stores]):
        done = cli("check", *arguments)
        assert (done.returncode, done.stdout.count(".pt: ")) == (0, 1), done.stderr
    for where in (runs, runs / "*"):
        done = cli("latest", where)
        assert (done.stdout.strip(), done.stderr) == (str(good), "")
    shutil.rmtree(runs / "out")
    assert cli("latest", runs).returncode == 3


def test_a_daemon_passes_over_stores_in_its_tree(runs, serve):
    job, own = stores_in(runs)
    daemon = serve()
    for path in (job / "mirrors/cd/files/step-4.pt", own / "mirrors/cd/files/step-4.pt"):
        cut(save(weights(), path))
    save(weights(), runs / "out/step-1.pt")
    until(lambda: daemon.run("out").status("step-1.pt") == "valid")
    assert [report.name for report in daemon.client.ls()] == ["runs/out/step-1.pt"]
    assert {line["level"] for line in daemon.log()} == {"info"}
