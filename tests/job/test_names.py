"""Which directory a run's name belongs to."""

import os
import shutil
from dataclasses import replace

import pytest
from daemons import until
from jobs import plan_for
from saves import save, weights

from ckptd.cluster.etcd import EtcdSettings
from ckptd.job import names
from ckptd.job.names import RunName, WatchedName
from ckptd.types.errors import CkptdError
from ckptd.verify.offline import Checker
from ckptd.watch.root import Root


def claim(directory, job="1", store=None, **more):
    plan = replace(plan_for(directory, store or directory.with_suffix(".ckptd")), job=job, **more)
    (name := RunName(plan, Checker(), pytest.fail)).claim()
    return name


def refusal(*arguments, **options):
    with pytest.raises(CkptdError, match="--name NAME") as caught:
        claim(*arguments, **options)
    return str(caught.value)


def settings_of(address):
    return EtcdSettings.load(address, "/ckptd", None, None, None, None)


@pytest.fixture
def bucket(tmp_path):
    return {"remote": f"file://{tmp_path}/bucket"}


@pytest.fixture(params=["store", "bucket", "cluster", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path, bucket, monkeypatch):
    if request.param == "cluster":
        return {"etcd": settings_of(request.getfixturevalue("etcd").address)}
    if request.param == "s3":
        server = request.getfixturevalue("s3")
        for key in os.environ.keys() - server.environment.keys():
            monkeypatch.delenv(key)
        for key, value in server.environment.items():
            monkeypatch.setenv(key, value)
        monkeypatch.setenv("PYTEST_CURRENT_TEST", "")  # pytest removes it afterwards
        return {"remote": server.new_url()}
    return bucket if request.param == "bucket" else {"store": tmp_path / "store"}


def test_a_default_name_is_one_directorys_until_a_job_ends_with_no_save(tmp_path, place):
    first, second = tmp_path / "cats/out", tmp_path / "dogs/out"
    held = claim(first, **place)
    assert str(first) in refusal(second, "2", **place)
    refusal(second, "1", **place)
    claim(second, "2", name="dogs", **place)
    claim(second, "2", name="out", **place)
    claim(first, "3", **place)
    held.release()
    claim(second, "4", **place)


def test_a_linked_folder_of_saves_has_a_claim_of_its_own(tmp_path, bucket):
    def claim_link(team):
        out, scratch = tmp_path / team / "out", tmp_path / f"scratch-{team}"
        out.mkdir(parents=True), scratch.mkdir()
        (out / "checkpoints").symlink_to(scratch)
        plan = plan_for(out, out.with_suffix(".ckptd"))
        plan = replace(plan, job=team, linked=[str(out / "checkpoints")], **bucket)
        RunName(plan, Checker(), pytest.fail, list(plan.roots)[1]).claim()

    claim_link("cats")
    with pytest.raises(CkptdError, match="the name out-checkpoints belongs to"):
        claim_link("dogs")


def test_the_runs_of_a_sweep_in_one_slurm_job_are_not_its_nodes(tmp_path, bucket):
    slurms = {"requeues": 0, "is_node_local": True, **bucket}
    claim(tmp_path / "lr1/out", **slurms)
    refusal(tmp_path / "lr2/out", **slurms)


def test_a_copy_on_another_host_is_not_taken_for_a_move(tmp_path, bucket, monkeypatch):
    claim(tmp_path / "first/out", **bucket)
    (tmp_path / "first").rename(tmp_path / "copy")  # from there, the original cannot be seen
    monkeypatch.setattr(names.socket, "gethostname", lambda: "elsewhere")
    refusal(tmp_path / "copy/out", "2", **bucket)


def test_a_directory_that_has_moved_behind_a_link_keeps_its_name(tmp_path, bucket):
    (tmp_path / "home/out").mkdir(parents=True)
    claim(tmp_path / "home/out", **bucket)
    (tmp_path / "home").rename(tmp_path / "scratch")
    (tmp_path / "home").symlink_to("scratch")
    claim(tmp_path / "scratch/out", "2", **bucket)


def test_a_given_name_is_not_taken_by_a_directory_that_is_called_so(tmp_path, bucket):
    claim(tmp_path / "out", name="bert", **bucket)
    refusal(tmp_path / "bert", "2", **bucket)


def test_of_two_that_find_the_name_free_only_one_gets_it(tmp_path, place, monkeypatch):
    survey = RunName._survey

    def overtaken(self):
        monkeypatch.setattr(RunName, "_survey", survey)
        found = survey(self)
        claim(tmp_path / "quick/out", "2", **place)
        return found

    monkeypatch.setattr(RunName, "_survey", overtaken)
    assert "quick" in refusal(tmp_path / "slow/out", **place)


def test_the_name_follows_a_project_that_is_moved_and_not_a_copy(tmp_path, bucket):
    (tmp_path / "old/out").mkdir(parents=True)
    claim(tmp_path / "old/out", **bucket)
    (tmp_path / "old").rename(tmp_path / "new")
    claim(tmp_path / "new/out", "2", **bucket)
    shutil.copytree(tmp_path / "new", tmp_path / "copy")
    claim(tmp_path / "copy/out", "3")
    refusal(tmp_path / "copy/out", "3", **bucket)


def test_one_path_on_two_hosts_is_two_directories_unless_they_share_the_store_or_the_job(
    tmp_path, bucket, monkeypatch
):
    claim(out := tmp_path / "out", **bucket)
    for host, job, store in (("b", "2", None), ("c", "2", tmp_path / "new-disk")):
        monkeypatch.setattr(names.socket, "gethostname", lambda host=host: host)
        claim(out, job, store, **bucket)
    monkeypatch.setattr(names.socket, "gethostname", lambda: "d")
    assert "on c" in refusal(out, "3", tmp_path / "their-disk", **bucket)


def test_the_nodes_of_a_node_local_job_share_the_name_in_later_jobs_too(tmp_path, bucket):
    for job, order in (("1", "ab"), ("2", "ba"), ("3", "ab")):
        for node in order:
            claim(tmp_path / node / "out", job, is_node_local=True, **bucket)
    assert "--job" in refusal(tmp_path / "c/out", "4", is_node_local=True, **bucket)


@pytest.mark.parametrize("kind", ["bucket", "cluster"])
def test_saves_with_no_claim_belong_to_whoever_has_one_of_them(tmp_path, node, kind, request):
    if kind == "cluster":
        server = request.getfixturevalue("etcd")
        flags, place = server.flags, {"etcd": settings_of(server.address)}
    else:
        flags, place = ["--remote", url := f"file://{tmp_path}/bucket"], {"remote": url}
    daemon = node("own", *flags)
    path = save(weights(1), daemon.runs / "step-1.pt")
    daemon.client.wait(path)
    until(lambda: kind == "cluster" or list(tmp_path.glob("bucket/.ckptd/manifests/*.json")))
    save(weights(2), tmp_path / "other/runs/step-1.pt")
    refusal(tmp_path / "other/runs", **place)
    refusal(tmp_path / "other/runs", store=daemon.store)

    def forget_the_claim():
        for each in RunName(replace(plan_for(daemon.runs, tmp_path), **place), None, None)._shared:
            each.delete()

    path.write_bytes(path.read_bytes())  # with no store, and a new time, its bytes tell
    claim(daemon.runs, **place)
    forget_the_claim()
    path.unlink()
    claim(daemon.runs, store=daemon.store, **place).release()
    assert str(daemon.runs) in refusal(tmp_path / "other/runs", "2", **place)


def test_a_job_is_refused_before_its_daemon_starts(tmp_path, start, bucket):
    claim(tmp_path / "cats/out", **bucket)
    job = start(tmp_path / "dogs/out", "say('began')", "--remote", bucket["remote"], "--fresh")
    assert job.status() == 2 and not job.lines() and "--name" in job.errors()
    assert not (tmp_path / "dogs/out.ckptd/format").exists()


@pytest.mark.parametrize("place", ["store", "bucket"])
def test_serve_gives_a_default_name_to_one_directory(serve, runs, tmp_path, place):
    remote = f"file://{tmp_path}/bucket"
    store = tmp_path / ("store" if place == "store" else "another")

    def start(directory):
        root = Root.parse(str(directory))
        WatchedName(
            root, store, remote if place == "bucket" else None, None, Checker()
        ).require_own()

    start(other := tmp_path / "speech/runs")  # with no saves, a name is free
    with serve("--remote", remote, "--grace", 60) as daemon:
        daemon.client.wait(save(weights(), runs / "a/step-1.pt"))
    start(runs)
    for _ in ("while it is empty", "as a copy"):
        with pytest.raises(CkptdError, match=f"belongs to {runs}. .* runs={other}"):
            start(other)
        shutil.copytree(runs, other, dirs_exist_ok=True)
    shutil.rmtree(runs)
    with pytest.raises(CkptdError, match="belongs to"):
        start(tmp_path / "vision/runs")
    start(other)  # it has moved


def watched(directory, remote, etcd=None, is_given=False):
    root, store = Root.parse(str(directory)), directory.with_suffix(".store")
    return WatchedName(root, store, remote, etcd, Checker(), is_given)


@pytest.mark.parametrize("is_given", [False, True])
def test_the_first_to_upload_has_the_name(tmp_path, bucket, is_given):
    first = watched(tmp_path / "vision/runs", **bucket, is_given=is_given)
    second = watched(tmp_path / "speech/runs", **bucket)
    first.require_own()
    second.require_own()
    assert first.objection(True) == ""
    assert f"belongs to {tmp_path}/vision/runs" in second.objection(True)
    assert watched(tmp_path / "speech/runs", **bucket, is_given=True).objection(True) == ""


def test_a_name_in_a_bucket_is_shared_only_by_the_nodes_of_one_cluster(tmp_path, bucket, etcd):
    ours = settings_of(etcd.address)
    theirs = EtcdSettings.load(etcd.address, "/theirs", None, None, None, None)
    for node in "ab":
        assert watched(tmp_path / node / "runs", **bucket, etcd=ours).objection(True) == ""
    for cluster in (theirs, None):
        with pytest.raises(CkptdError, match=f"belongs to {tmp_path}/a/runs"):
            watched(tmp_path / "c/runs", **bucket, etcd=cluster).require_own()
    etcd.kill()
    assert watched(tmp_path / "a/runs", **bucket, etcd=ours).objection(True) == ""
    (unsure := watched(tmp_path / "b/runs", **bucket, etcd=ours)).require_own()
    with pytest.raises(CkptdError, match="etcd"):
        unsure.objection(True)


def test_a_bucket_that_answers_only_after_the_start_keeps_two_directories_apart(node, tmp_path):
    top, aside = tmp_path / "bucket", tmp_path / "aside"
    flags = ["--remote", f"file://{top}", "--remote-keep-last", 1]
    with node("vision", *flags, "--grace", 60) as vision:
        vision.client.wait(save(weights(1), vision.runs / "a/step-1.pt"))
    top.rename(aside)
    top.touch()  # so nothing can be read there
    before = {path.relative_to(aside) for path in aside.rglob("*")}
    speech = node("speech", *flags)
    own = speech.client.wait(save(weights(2), speech.runs / "a/step-2.pt"))
    speech.client.tag(own.name, "prod")
    (link := tmp_path / "link").symlink_to(aside)
    link.replace(top)
    until(lambda: any(f"belongs to {vision.runs}" in line["message"] for line in speech.log()))
    assert [report.version for report in speech.client.ls()] == [own.version]
    speech.stop()
    assert {path.relative_to(aside) for path in aside.rglob("*")} == before
