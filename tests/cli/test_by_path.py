"""Commands that are given a run's path, during a job and between two."""

import contextlib
import json
import os
import shutil
import socket
import threading
import time

import pytest
from courses import state
from daemons import Daemon, cli, until
from directories import pretrained
from jobs import Job, arguments_of
from saves import save

from ckptd.cli.by_path import StoreClient
from ckptd.store import attempts, holder, set_aside
from ckptd.store.borrowed import BorrowedDisk
from ckptd.store.disk import Disk, read_catalog
from ckptd.store.leases import LEASE_SECONDS
from ckptd.store.location import job_store, serve_store
from ckptd.store.record import Fate


class Project:
    """A working directory with the run `out`, where CKPTD_SERVER names a port that is closed."""

    def __init__(self, top, nobody):
        self.top, self.out, self.nobody = top, top / "out", nobody
        self.out.mkdir()
        self.store = job_store(str(self.out), False)

    def daemon(self, *flags, name="gpt", store=None):
        watch = [f"{name}={self.out}"]
        return Daemon(self.top, "--store", store or self.store, *flags, watch=watch)

    def train(self, *steps, flags=(), **options):
        with self.daemon(*flags, **options) as daemon:
            for step in steps:
                daemon.client.wait(self.save(step))

    def save(self, step, **options):
        return save(state(step, **options), self.out / f"step-{step}.pt")

    def do(self, *arguments, status=0, server=None, **options):
        env = {"CKPTD_SERVER": server or self.nobody}
        done = cli(*arguments, cwd=self.top, env=env, **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def latest(self, where="out"):
        return os.path.basename(self.do("latest", where).stdout.strip())

    def rows(self, *arguments):
        return json.loads(self.do(*arguments, "--json").stdout)

    def contents(self):
        files = (path for path in self.store.rglob("*") if path.is_file())
        return {str(path.relative_to(self.store)): path.read_bytes() for path in files}

    def changed_since(self, before):
        return {path.partition("/")[0] for path, _ in before.items() ^ self.contents().items()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield Project(tmp_path, f"127.0.0.1:{closed.getsockname()[1]}")


def test_questions_are_answered_from_the_store_and_change_nothing(project):
    project.train(1, 2, 3, 4, 5, flags=["--keep-last", 5])
    (project.out / "step-1.pt").unlink()
    project.save(6)
    before = project.contents()
    rows = {row["name"]: row for row in project.rows("ls", "out")}
    assert not rows["gpt/step-1.pt"]["source_exists"] and rows["gpt/step-2.pt"]["source_exists"]
    assert [row["name"] for row in project.rows("ls", "out/step-[2].pt")] == ["gpt/step-2.pt"]
    said = project.do("status", project.out).stderr
    assert "no verdict yet on gpt/step-6.pt" in said and str(project.store) in said
    assert [row["step"] for row in project.rows("history", "out")] == [1, 2, 3, 4, 5]
    assert [row["step"] for row in project.rows("history", "out", "--read")] == [2, 3, 4, 5, 6]
    (run,) = project.rows("du", "out")
    assert ["--keep-last" in mirror["reasons"] for mirror in run["mirrors"]] == [True] * 5
    assert project.rows("log", "out") == []
    assert "matches gpt/typo.pt" in project.do("ls", "out/typo.pt", status=1).stderr
    assert project.changed_since(before) == set()


def test_fetch_copies_a_mirror_and_refuses_one_that_a_daemon_must_make(project):
    with project.daemon("--keep-last", 1) as daemon:
        for step in (1, 2):
            daemon.client.wait(project.save(step))
        until(lambda: [report.mirrored for report in daemon.client.ls()] == [True, False])
    store = ("--store", project.store)
    project.do("fetch", "out", got := project.top / "got.pt", *store)
    assert got.read_bytes() == (project.out / "step-2.pt").read_bytes()
    assert "only a daemon" in project.do("fetch", "out/step-1.pt", got, *store, status=2).stderr
    (manifest,) = project.store.glob("mirrors/*/manifest.jsonl")
    manifest.write_bytes(manifest.read_bytes().replace(b"layers", b"\xff" * 6))
    before = project.contents()
    assert "has rotted" in project.do("fetch", "out", got, *store, status=2).stderr
    assert project.changed_since(before) == set()


def test_with_no_daemon_a_mirror_is_leased_only_while_it_is_read(project):
    def is_leased(_=None):
        (run,) = client.runs("gpt")
        return "being read" in run.mirrors[0].reasons

    project.train(1)
    client = StoreClient(project.store, {})
    project.do("evaluate", "out", "--once", "--select", "model", "--", "true")
    assert not is_leased()
    assert client._with_version("gpt", is_leased) and not is_leased()
    (mirror,) = project.store.glob("mirrors/*")
    (mirror / "last-read").touch()  # as a daemon does for a client that may come back
    client.fetch("gpt", project.top / "got.pt")
    assert is_leased()

    def is_leased_later(_):
        os.utime(mirror / "last-read", (at := (mirror / "last-read").stat().st_mtime - 30, at))
        return is_leased()

    os.utime(mirror / "last-read", (at := time.time() - LEASE_SECONDS + 10, at))
    assert client._with_version("gpt", is_leased_later)  # half a minute into the read


def test_a_save_with_no_verdict_is_not_called_absent(project):
    def refusal(*arguments):
        said = project.do(*arguments, status=1).stderr
        assert "No checkpoint matches" not in said
        return said

    # It is older than the store, and well older than the later saves, so a daemon leaves it unread.
    os.utime(project.save(1), (at := time.time() - 60, at))
    project.save(2)
    save(state(1), project.out / "parts/step_1/model.pt")
    save(state(1), project.out / "parts/step_1/other.pt")
    with project.daemon() as daemon:
        daemon.client.wait(project.out / "step-2.pt")
        daemon.client.wait(project.out / "parts/step_1")
    project.save(3)
    save(state(1), project.out / "new/step-1.pt")
    before = project.contents()
    for name, *arguments in (
        ("step-3.pt", "fetch", "out/step-3.pt", "got"),
        ("step-3.pt", "history", "out/step-3.pt"),
        ("step-1.pt", "ls", "out/step-1.pt"),
        ("new/step-1.pt", "fetch", "out/new@max:accuracy", "got"),
    ):
        said = refusal(*arguments)
        assert f"no verdict yet on gpt/{name}. " in said and "`ckptd serve" in said
    assert "gpt/step-3.pt has no verdict yet" in refusal("du", "out/step-3.pt")
    assert "whole, which is gpt/parts/step_1." in refusal(
        "fetch", "out/parts/step_1/model.pt", "got"
    )
    for ref in ("out/typo.pt", "out@typo"):
        assert "No checkpoint matches" in project.do("fetch", ref, "got", status=1).stderr
    assert project.changed_since(before) == set()


def test_fetch_gives_a_step_as_a_folder_by_its_path_as_by_its_name(run, tmp_path):
    (step := run / "step_10").mkdir()
    (step / "notes.json").write_text("{}")
    save(state(10), step / "model.pt")
    run.client.wait(step)
    run.client.fetch(str(step), tmp_path / "got")
    assert sorted(os.listdir(tmp_path / "got")) == ["model.pt", "notes.json"]


def test_a_daemon_takes_a_path_with_any_ending_that_a_name_may_have(run):
    pretrained(run / "a"), pretrained(run / "a/checkpoint-1")
    inner = run.client.tag(run.client.wait(run / "a/checkpoint-1").name, "prod")
    outer = run.client.wait(run / "a")
    (run / "link").symlink_to(run / "a")
    assert [report.name for report in run.client.ls(f"{run / 'a'}/.")] == [outer.name]
    assert [report.name for report in run.client.ls(f"{run / 'link'}@prod")] == [inner.name]


def test_an_order_changes_only_the_marks_and_the_log(project):
    project.train(1, 2, 3, 4, 5, flags=["--keep-last", 5])
    (project.out / "step-1.pt").unlink()
    before = project.contents()
    project.do("reject", "out/step-5.pt")
    assert project.latest() == project.latest(".") == project.latest("out/step-*") == "step-4.pt"
    project.do("tag", "out", "prod")
    assert [row["name"] for row in project.rows("ls", "out@prod")] == ["gpt/step-4.pt"]
    project.do("reject", project.out, "--undo")
    assert project.latest() == "step-5.pt"
    assert [row["action"] for row in project.rows("log", "out")] == ["reject", "tag", "unreject"]
    assert project.changed_since(before) == {"marks", "log.jsonl"}


def test_a_save_with_no_verdict_is_judged_by_the_jobs_settings_before_it_is_rejected(project):
    project.train(1, 2, flags=["--exclude", "step-9.pt", "--keep-last", 2, "--max-store-size", 1])
    mirrors = set(os.listdir(project.store / "mirrors"))
    (project.out / "step-1.pt").unlink()
    project.save(3), project.save(9)
    assert project.do("reject", "out").stdout.startswith("gpt/step-3.pt@")
    assert mirrors < set(os.listdir(project.store / "mirrors"))
    catalog = read_catalog(project.store).catalog
    assert all(r.source is Fate.PRESENT for name in catalog.by_name for r in catalog.by_name[name])
    assert not catalog.by_name["gpt/step-9.pt"]


def test_rejections_reach_back_to_saves_from_before_the_store(project):
    for step in (1, 2, 3):
        project.save(step)
    project.train(4)
    said = [project.do("reject", "out").stdout.partition("@")[0] for _ in range(3)]
    assert said == ["gpt/step-4.pt", "gpt/step-3.pt", "gpt/step-2.pt"]


def test_an_acceptance_has_later_saves_compared_again(project):
    with project.daemon() as daemon:
        daemon.client.wait(project.save(1))
        for step in (2, 3):
            reshaped = {"other": state(step)["model"]["layers.0.weight"]}
            path = save(reshaped, project.out / f"step-{step}.pt")
            assert daemon.client.wait(path).status == "suspect"
    project.do("status", "out", status=1)
    project.do("accept", "out/step-2.pt")
    project.do("status", "out")
    assert project.latest() == "step-3.pt"


def test_a_deleted_run_is_forgotten_by_its_path(project):
    project.train(1, 2)
    shutil.rmtree(project.out)
    assert "the only copy" in project.do("forget", "out", status=1, input="n\n").stdout
    assert "Forgot 2 saves" in project.do("forget", "out", input="y\n").stdout
    assert not os.listdir(project.store / "mirrors")


def test_latest_keeps_the_stores_order_and_offers_a_mirror_only_when_asked(project):
    project.train(1, 2, 3)
    later = time.time() + 5
    os.utime(project.out / "step-1.pt", (later, later))
    assert project.latest() == "step-3.pt"
    (project.out / "step-3.pt").unlink()
    assert project.latest() == "step-2.pt"
    assert "/mirrors/" in project.do("latest", "out", "--store", project.store).stdout
    project.out.rename(project.top / "baseline")
    project.do("latest", "out", status=3)


def test_the_store_of_serve_is_heeded_and_named_beside_a_jobs(project):
    project.train(1, 2, store=serve_store())
    project.do("reject", "out/step-2.pt")
    assert project.latest() == "step-1.pt"
    project.train(3)
    assert f"{serve_store()} knows this path too" in project.do("reject", "out").stderr


def test_the_name_that_the_last_job_gave_is_used(project):
    project.train(1, name="first")
    project.train(2, name="second")
    project.train(3, name="first")
    assert project.do("reject", "out").stdout.startswith("first/step-3.pt@")
    project.do("reject", "second/step-2.pt", "--store", project.store)
    assert project.latest() == "step-1.pt"


def test_a_store_of_the_users_is_named_by_flag_or_variable(project, monkeypatch):
    project.train(1, store=(store := project.top / "elsewhere"))
    project.do("ls", "out", status=2)
    assert len(project.rows("ls", "--store", store)) == 1
    assert "not a store" in project.do("ls", "--store", "out", status=2).stderr
    monkeypatch.setenv("CKPTD_STORE", str(store))
    assert len(project.rows("ls", "out")) == 1
    project.do("ls", status=2)


def test_a_daemon_that_is_named_is_asked(project):
    project.train(1, 2)
    project.do("reject", "out", "--server", project.nobody, status=2)
    before = project.contents()
    with project.daemon(name="shared", store=project.top / "shared") as daemon:
        daemon.client.wait(project.out / "step-2.pt")
        assert project.do("reject", "out", server=daemon.grpc).stdout.startswith("shared/step-2")
    assert project.changed_since(before) == set()


def test_during_a_job_its_daemon_takes_the_order(project):
    script = "say(os.environ['CKPTD_SERVER']); hold()"
    project.save(1)
    with Job(project.top, arguments_of("out", script)) as job:
        (server,) = until(job.lines)
        project.do("wait", project.save(2), server=server)
        assert project.do("reject", "out/step-2.pt").stderr == ""
        assert project.rows("ls", "out", "--server", server)[0]["rejected"]
        job.release()
        assert job.status() == 0
    assert project.latest() == "step-1.pt"


def test_the_address_of_a_daemon_that_was_killed_is_not_used(project):
    with project.daemon() as daemon:
        daemon.client.wait(project.save(1))
        daemon.kill()
    with project.daemon("--grpc", daemon.grpc, store=project.top / "other") as successor:
        successor.client.wait(project.out / "step-1.pt")
        project.do("reject", "out")
        assert not successor.client.log()


@pytest.mark.parametrize("is_lock_seen", [True, False])
def test_beside_a_daemon_on_another_host_the_store_is_only_read(project, is_lock_seen):
    project.train(1)
    with contextlib.ExitStack() as stack:
        if is_lock_seen:
            stack.enter_context(contextlib.closing(Disk(project.store)))
        (project.store / "server").write_text(f"node-7 {project.nobody}\n")
        assert "node-7 is out of reach" in project.do("status", "out").stderr
        assert "on that host" in project.do("reject", "out", status=2).stderr
    os.utime(project.store / "server", (time.time() - holder.STALE_SECONDS,) * 2)
    project.do("reject", "out")


def test_a_daemon_that_starts_during_an_order_waits_for_it(project):
    project.train(1)
    order, opened = BorrowedDisk(project.store), []
    (starting := threading.Thread(target=lambda: opened.append(Disk(project.store)))).start()
    starting.join(0.5)
    assert starting.is_alive()
    order.close()
    starting.join()
    opened[0].close()


def test_orders_that_come_together_take_turns(project):
    project.train(1, 2, 3)
    orders = [threading.Thread(target=project.do, args=("reject", "out")) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for order in orders:
            action(order)
    assert project.latest() == "step-1.pt"


def test_what_is_set_aside_is_listed_and_goes_only_when_forgotten(project):
    project.train(1)
    for step in (2, 3):
        set_aside.set_aside(project.store, project.save(step), "suspect: It holds NaN.", step)
    *_, aside = json.loads(project.do("du", "out", "--json").stdout)
    assert [os.path.basename(each["name"]) for each in aside["mirrors"]] == [
        "step-2.pt",
        "step-3.pt",
    ]
    assert aside["bytes"] > 0 and "suspect" in project.do("du", "out").stdout
    assert "deleted for good" in project.do("forget", "out/step-2.pt", input="n\n", status=1).stdout
    project.do("forget", "out/step-2.pt", "--yes")
    assert [each.step for each in set_aside.read_set_aside(project.store)] == [3]
    project.do("forget", "", "--store", project.store, "--yes", status=1)
    assert len(set_aside.read_set_aside(project.store)) == 1
    project.do("forget", "out", "--set-aside", "--yes")
    assert read_catalog(project.store).catalog.mirror_bytes
    assert not set_aside.read_set_aside(project.store) and os.listdir(project.out) == ["step-1.pt"]


def test_the_log_has_each_attempt(project):
    project.train(1)
    (folder := attempts.folder_of(project.store, str(project.out))).mkdir(parents=True)
    common = {"directory": str(project.out), "job": "41", "user": "u", "host": "h"}
    attempts.write(folder, attempts.Attempt(number=1, began=1, ended=2, status=9, **common))
    attempts.write(
        folder, attempts.Attempt(number=2, began=3, resumed_from="/s", commit="c", **common)
    )
    events = json.loads(project.do("log", "out", "--json").stdout)
    assert [(event["action"], event["by"]) for event in events] == [
        ("start", "u@h (job 41, attempt 1)"),
        ("exit", "u@h (job 41, attempt 1, status 9)"),
        ("resume", "u@h (job 41, attempt 2, commit c)"),
    ]
