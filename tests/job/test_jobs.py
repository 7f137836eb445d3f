"""`ckptd jobs`, and what `--prune` may and may not remove."""

import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace

import pytest
from daemons import CKPTD, cli, until
from jobs import plan_for
from saves import cut, save, weights

from ckptd.job import discovery, listed, prune, summary, turns
from ckptd.store import attempts, disk, location
from ckptd.store.attempts import Attempt
from ckptd.types.errors import CkptdError

SAVES = """
shutil.copyfile("good.pt", "out/step-1.pt")
shutil.copyfile("cut.pt", "out/step-2.pt")
hold()
sys.exit(3)
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def entries():
    return listed.read(location.job_list())


def rows():
    return summary.summaries(entries())


def ended_job(directory, store=None, job="1", outcome="finished", age=0, **facts):
    """Leave what a job would. `facts` overrule its entry's, and with no outcome it was killed."""
    store = store or directory.with_name(f"{directory.name}.ckptd")
    directory.mkdir(parents=True, exist_ok=True)
    (opened := disk.Disk(store)).watch(disk.Watched(directory.name, str(directory), 0))
    opened.close()
    (folder := attempts.folder_of(store, str(directory))).mkdir(parents=True, exist_ok=True)
    number = len(attempts.read_attempts(folder)) + 1
    attempts.write(folder, Attempt(number=number, directory=str(directory), job=job))
    before = {each.path for each in entries()}
    listing = listed.Listing(replace(plan_for(directory, store), job=job), pytest.fail)
    listing.end("finished", 0)
    listing.wait()
    (path,) = {each.path for each in entries()} - before
    content = json.loads(path.read_text()) | {"outcome": outcome, "command": [1, -9.0]} | facts
    content["began"] -= age
    path.unlink()
    (path := path if outcome else path.with_suffix(".json")).write_text(json.dumps(content))
    os.utime(path, (time.time() - age + 1,) * 2)
    return store


def elsewhere(host):
    return {"host": host, "machine": host}


def offers():
    return {orphan.store: orphan.objection for orphan in prune.orphans(entries())}


@pytest.mark.slow
def test_a_job_is_listed_from_its_start_until_its_store_is_pruned(start, tmp_path):
    def jobs(*flags, **options):
        return cli("jobs", *flags, **options)

    save(weights(), tmp_path / "good.pt")
    cut(save(weights(1), tmp_path / "cut.pt"))
    (tmp_path / "out").mkdir()
    job, store = start("out", SAVES, "--job", "j7"), tmp_path / "out.ckptd"
    until(lambda: any(row.alarms and row.last_good for row in rows()))
    (row,) = json.loads(jobs("--json").stdout)
    assert (row["directory"], row["job"], row["state"]) == (f"{tmp_path}/out", "j7", "running")
    assert row["last_good"]["name"] == "out/step-1.pt"
    assert [(a["name"], a["status"]) for a in row["alarms"]] == [("out/step-2.pt", "invalid")]
    assert row["store_bytes"] > (tmp_path / "good.pt").stat().st_size
    assert f"The status page is at {row['page']}," in job.errors()

    job.release()
    assert job.status() == 3
    line = " ".join(jobs().stdout.splitlines()[1].split())
    assert " failed (3) step-1.pt step-2.pt is invalid " in line and line.endswith(" -")
    assert "nothing to prune" in jobs("--prune", "--yes").stderr

    assert cli("tag", tmp_path / "out", "prod").returncode == 0
    assert cli("tag", tmp_path / "out", "former-run-2").returncode == 0
    shutil.rmtree(tmp_path / "out")
    assert "tagged saves (prod)" in offers()[store]
    assert cli("tag", tmp_path / "out@prod", "prod", "--delete").returncode == 0
    unasked = jobs("--prune", stdin=subprocess.DEVNULL)
    assert unasked.returncode == 1 and "1 mirror. There may be no other copy" in unasked.stderr
    assert any((store / "mirrors").iterdir())
    (tmp_path / "answer").write_text("y\n")
    with open(tmp_path / "answer") as answer:
        done = jobs("--prune", "--json", stdin=answer)
    assert (done.returncode, json.loads(done.stdout)) == (0, [])
    assert not store.exists()


def test_a_killed_job_is_unwatched_while_its_command_lives(run, served):
    save(weights(), run / "step-1.pt")
    run.becomes("step-1.pt", "valid")
    job = served("say('up'); hold()")
    job.says("up")
    until(lambda: entries()[0].entry.command)
    (row,) = rows()
    assert (row.state, row.server) == ("running", run.daemon.grpc)
    assert row.last_good.name == f"{run.name}/step-1.pt"
    job.family()
    job.process.kill()
    until(lambda: rows()[0].state == "unwatched")
    job.release()
    until(lambda: rows()[0].state == "killed")


@pytest.mark.parametrize(
    ("nodes", "state", "hosts"),
    [
        ([("a", None, 0)], "running", "a"),
        ([("a", None, 70)], "lost", "a"),
        ([("a", "finished", 0), ("b", None, 0)], "running", "ab"),
        ([("a", "failed", 0), ("b", "finished", 0)], "failed", "ab"),
        ([("a", None, 500), ("b", "finished", 0)], "finished", "b"),  # it was requeued
    ],
)
def test_the_nodes_of_a_job_on_a_shared_home_are_one_row(tmp_path, nodes, state, hosts):
    for host, outcome, age in nodes:
        store = ended_job(tmp_path / "out", outcome=outcome, age=age, **elsewhere(host))
    (row,) = rows()
    assert (row.state, row.hosts, row.problems) == (state, list(hosts), [])
    assert row.store_bytes == listed.size_of(store)


def test_a_store_on_another_nodes_disk_is_not_taken_for_this_ones(tmp_path):
    ended_job(tmp_path / "out", job="theirs", **elsewhere("b"))
    shutil.rmtree(tmp_path / "out.ckptd")
    ended_job(tmp_path / "out", job="ours")
    theirs, ours = rows()
    assert theirs.store_bytes is None and "of b is not found here" in theirs.problems[0]
    assert ours.store_bytes and not ours.problems
    (tmp_path / "out").rmdir()
    prune.remove(*prune.orphans(entries()))
    assert [row.job for row in rows()] == ["theirs"]


def test_damaged_entries_and_a_store_that_hangs_hide_no_other_job(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "_PATIENCE_SECONDS", 0)
    ended_job(tmp_path / "fine")
    os.mkfifo(ended_job(tmp_path / "hung") / "verdicts/0.json")
    for number, text in enumerate(["", "[1]", '{"job": 1}']):
        (location.job_list() / f"{number}.json").write_text(text)
    os.mkfifo(location.job_list() / "pipe.json")
    fine, hung = rows()
    assert not fine.problems and "does not answer" in hung.problems[0]


def test_only_living_jobs_that_can_be_reached_are_targets(tmp_path):
    for job, facts in {
        "open": {"http": "0.0.0.0:1", "has_tls": True, **elsewhere("b")},
        "lost": {"http": "0.0.0.0:2", "age": 70, **elsewhere("b")},
        "loopback": {"http": "127.0.0.1:3", **elsewhere("b")},
        "killed": {"http": "127.0.0.1:4", "process": [1, -9.0]},
        "ended": {"http": "127.0.0.1:5", "outcome": "finished"},
        "served": {"server": "127.0.0.1:6"},
    }.items():
        ended_job(tmp_path / job, job=job, **{"outcome": None} | facts)
    notes = []
    (group,) = discovery.targets([f"{tmp_path}/sta*"], notes.append)
    assert group["targets"] == ["b:1"]
    assert (group["labels"]["job_id"], group["labels"]["__scheme__"]) == ("open", "https")
    assert notes == ["Job loopback is left out, since it listens only on b's loopback."]


def test_a_run_is_gone_with_the_folder_above_it_but_not_behind_a_link(tmp_path):
    top, store = tmp_path / "top", tmp_path / "store"
    ended_job(top / "a/out", store)
    beside = ended_job(top / "b/out")
    assert offers() == {}
    shutil.rmtree(top)
    top.symlink_to(tmp_path / "away")
    assert list(offers()) == [store] and "may only be away" in offers()[store]
    top.unlink()
    assert offers() == {store: None, beside: None}
    orphans = prune.orphans(entries())
    (top / "a/out").mkdir(parents=True)  # while the user is being asked
    with pytest.raises(CkptdError, match="is back"):
        prune.remove(orphans[0])
    (top / "a/out").rmdir()
    for orphan in orphans:
        prune.remove(orphan)
    assert not store.exists() and not rows()


def test_a_mount_that_is_away_keeps_its_stores_and_for_a_month_its_jobs(tmp_path):
    top, store = tmp_path / "top", tmp_path / "store"
    away = {"at": str(top), "share": None, "inode": 2, "birth_ns": None}
    ended_job(top / "apart", store, mounts={f"{top}/apart": away})
    ended_job(top / "new", mounts={f"{top}/new": away}, store_mount=away)
    old = ended_job(top / "old", mounts={f"{top}/old": away}, store_mount=away, age=31 * 86400)
    shutil.rmtree(top)
    why = f"{top}/apart was on another mount at {top}, which may only be away."
    assert offers() == {old: None, store: why}


@pytest.mark.slow
def test_a_real_bind_mount_that_is_away_keeps_its_runs_store(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    script = """
        mkdir -p disk/a/out "a mount" && mount --bind disk "a mount"
        "$@" run "a mount/a/out" --store store -- true && umount "a mount"
        "$@" jobs --prune --yes && test -d store
        mount --bind disk "a mount" && rm -r disk/a && echo y | "$@" jobs --prune
    """
    command = ["unshare", "-rm", "sh", "-ec", script, "sh", *CKPTD]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "may only be away" in done.stderr, done.stderr
    assert "Removed 1 store" in done.stderr and not (tmp_path / "store").exists()


def test_a_run_on_a_network_file_system_is_gone_for_every_host(tmp_path, monkeypatch):
    monkeypatch.setattr(listed, "_SHARED", re.compile(".*"))
    store = ended_job(tmp_path / "out", tmp_path / "store", **elsewhere("b"))
    (tmp_path / "out").rmdir()
    assert offers() == {store: None}


def test_another_nodes_run_is_gone_only_if_its_store_lies_beside_it(tmp_path):
    beside = ended_job(tmp_path / "a", **elsewhere("b"))
    apart = ended_job(tmp_path / "b", tmp_path / "store", **elsewhere("b"))
    (tmp_path / "a").rmdir()
    (tmp_path / "b").rmdir()
    assert offers() == {beside: None, apart: f"{tmp_path}/b may be on a disk of b. Prune it there."}


@pytest.mark.parametrize("use", ["other things", "also serves", "in use", "mount point"])
def test_a_store_that_is_more_than_a_gone_runs_stays(tmp_path, use):
    out = tmp_path / "out"
    facts = {"mounts": {str(out): {"at": str(out)}}} if use == "mount point" else {}
    store = ended_job(out, tmp_path / "store", **facts)
    out.rmdir()
    if use == "other things":
        (store / "notes.txt").touch()
    elif use == "also serves":
        (opened := disk.Disk(store)).watch(disk.Watched("runs", str(tmp_path / "runs"), 0))
        opened.close()
    elif use == "in use":  # by a job that is in no list of this user's, and has yet to save
        folder = attempts.folder_of(store, str(out))
        (job := turns.Turns(folder, [folder / "running"], str(out), "2", print)).take()
    assert use in offers()[store]
    if use == "in use":
        job.close()
        assert offers() == {store: None}
