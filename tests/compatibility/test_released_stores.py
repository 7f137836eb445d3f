"""What a release has stored opens whole: its store, its object store and its keys in etcd."""

import json
import os
import pickle
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import example_runs
import pytest
import torch
from daemons import Daemon, cli, until
from example_runs import STEPS, state
from loaders import assert_same
from released import DUMPED_ADDRESS, DUMPED_TOP, RELEASES, files_in
from saves import only, save

import ckptd
from ckptd.resume.latest import latest
from ckptd.verify.offline import Checker

LATER = "runs/later"  # saved after the upgrade
STEP_BY_REF = {
    "runs/a": 2,
    "runs/a@prod": 1,
    "runs/b": 5,
    "runs/best/step-1.pt": 201,
    "runs/c/step_10/model.pt@keep": 10,
    "runs/d/step_20/model.pt@eval": 120,
    "runs/d/step_30": 130,
    **{f"runs/c/step_{step}/model.pt": step for step in STEPS},
    **{f"runs/d/step_{step}/model.pt": 100 + step for step in STEPS},
}


class Upgrade(NamedTuple):
    way: str
    daemon: Daemon  # today's
    before: Path  # holds store/ and remote/, as the release left them
    saves: list[dict]  # as the release listed them
    kept: dict[str, bytes]  # the mirrors' files, before any fetch could make one again

    def mirror(self, saved):
        return files_in(self.before / "store/mirrors" / saved["version"] / "files")


@pytest.fixture(scope="module", params=["store", "remote", "in-place"])
def upgrade(request, release, tmp_path_factory):
    """Today's daemon on the recorded store alone, on the recorded object store alone, or in place.

    Git keeps no inodes or ctimes, so an upgrade that finds its sources untouched needs the release
    to run again.
    """
    way, top = request.param, tmp_path_factory.mktemp("upgrade")
    flags = example_runs.flags(top, release == RELEASES[0])
    if way != "store":
        flags += ["--remote", f"file://{top}/remote"]
    if way == "in-place":
        code, before = request.getfixturevalue("released_code"), tmp_path_factory.mktemp("before")
        example_runs.write_before_the_store(top / "runs")
        with code.daemon(top, *flags) as daemon:
            saves = example_runs.write(code, daemon)
        for part in ("store", "remote"):
            shutil.copytree(top / part, before / part)
    else:
        before, saves = release, json.loads((release / "saves.json").read_text())
        shutil.copytree(release / way, top / way)
    if way == "remote":
        saves = [saved for saved in saves if saved["status"] == "valid"]
    for path in top.glob("store/**/*"):  # or the leases of recent reads would hide a removal
        os.utime(path, (time.time() - 3600,) * 2)
    (top / "runs").mkdir(exist_ok=True)
    with Daemon(top, *flags, watch=[] if way == "remote" else None) as daemon:
        if way != "remote":
            let_retention_run(daemon)
        yield Upgrade(way, daemon, before, saves, mirror_files(top))


def let_retention_run(daemon):
    """Once a new run has lost a mirror, retention has had its chance at the old ones."""
    until(lambda: daemon.metric("backlog") == daemon.metric("writing") == 0)
    first, _ = (
        daemon.client.wait(save(state(step), daemon.runs / f"later/step-{step}.pt"))
        for step in (301, 302)
    )
    assert first.mirrored
    until(lambda: not (daemon.store / "mirrors" / first.version).exists())
    until(lambda: not daemon.metric("upload_lag_seconds"))


def mirror_files(top):
    folders = [*top.glob("store/mirrors/*/files"), top / "remote/runs"]
    return {
        f"{folder.relative_to(top)}/{path}": data
        for folder in folders
        for path, data in files_in(folder).items()
    }


def assert_listed(client, saves):
    """A later release may say more of a save, but nothing else."""
    reports = {(report.name, report.version): report.to_dict() for report in client.ls()}
    for saved in saves:
        report = reports[saved["name"], saved["version"]]
        for key, value in saved.items():
            if key not in ("findings", "checks", "source_exists") and value is not None:
                assert report[key] == value, (saved["name"], key)
        assert set(report["checks"]) >= set(saved["checks"])
        for finding in map(dict, saved["findings"]):
            said = finding.pop("message").partition(" The last good save is ")[0]
            fitting = (now for now in report["findings"] if finding.items() <= now.items())
            assert any(now["message"].startswith(said) for now in fitting), finding


def test_each_save_is_listed_with_its_verdict_and_marks(upgrade):
    client = upgrade.daemon.client
    assert_listed(client, upgrade.saves)
    by_step = {report.step: report for report in client.ls("runs/a")}
    assert by_step[3].rejected and by_step[2].devices == ["cuda:0"]
    if upgrade.way != "remote":
        assert by_step[4].status == "invalid" and by_step[4].findings[0].code == "truncated"
        assert by_step[5].status == "suspect" and only(by_step[5], "non_finite").tensor == "weight"
        assert "last good save is runs/a/step-2.pt" in only(by_step[5], "non_finite").message


def test_each_name_and_tag_gives_what_was_saved(upgrade, release):
    client = upgrade.daemon.client
    # To the first release each step was a series, so the tag stayed on both.
    more = {"runs/d/step_10/model.pt@eval": 110} if release == RELEASES[0] else {}
    if upgrade.way == "remote" and not more:
        return  # a step's file is served only by a node that has the step
    for ref, step in (STEP_BY_REF | more).items():
        assert_same({"weight": client.load(ref)["weight"]}, state(step))
    for step in STEPS:
        optimizer = client.load(f"runs/c/step_{step}/optim.pt")
        assert_same(dict(optimizer), {"exp_avg": state(-step)["weight"]})
    for name in ("step-3.pt", "step-4.pt", "step-5.pt"):  # rejected, invalid and suspect
        with pytest.raises(ckptd.NoMatch):
            client.load(f"runs/a/{name}")


def test_each_mirror_fetches_bit_for_bit_and_scrubs_clean(upgrade, tmp_path):
    client = upgrade.daemon.client
    mirrored = [saved for saved in upgrade.saves if saved["mirrored"]]
    assert len(mirrored) > 20
    for saved in mirrored:
        ref = f"{saved['name']}@{saved['version']}"
        if saved["rejected"]:
            client.reject(ref, undo=True)
        client.fetch(ref, f"{tmp_path / saved['version']}/")
        if saved["rejected"]:
            client.reject(ref)
        assert files_in(tmp_path / saved["version"]) == upgrade.mirror(saved) != {}, ref

    scrubbed = [each for each in client.scrub() if not each[0].name.startswith(LATER)]
    assert [problem for _, problem in scrubbed] == [""] * len(scrubbed)
    names, expected = {s["name"] for s in upgrade.saves}, {s["version"] for s in mirrored}
    selected = {r.version for r, _ in scrubbed if os.path.dirname(r.name) in names} - expected
    versions = {r.version for r, _ in scrubbed} - selected  # asking for a step's file mirrors it
    assert versions >= expected if upgrade.way == "in-place" else versions == expected


def test_the_orders_on_steps_and_their_files_hold(upgrade):
    client = upgrade.daemon.client
    if not client.ls("runs/rolled"):
        return  # the first release knew neither step directories nor these orders

    def weight(ref):
        return client.load(ref, select="weight")[0, 0]

    assert [weight(f"runs@{tag}") for tag in ("live", "first", "lone")] == [501, 601, 700]
    assert weight("runs/accepted") == 800 and client.ls("runs/accepted")[0].accepted
    assert upgrade.way == "remote" or weight("runs/over/last/model.pt") == 602
    client.reject("runs/rolled/step_2", undo=True)
    assert weight("runs@live") == 502
    client.reject("runs/rolled/step_2")
    assert weight("runs@live") == 501
    if upgrade.way != "remote":
        assert client.ls("runs/forgotten") == []
        assert [event.action for event in client.log("runs/forgotten")] == ["forget"]
        assert client.history("runs/best")[0].weight_rms == 201


def test_the_log_has_each_tag_and_rejection(upgrade):
    events = upgrade.daemon.client.log("runs/a")[:2]
    expected = [("tag", "runs/a/step-1.pt"), ("reject", "runs/a/step-3.pt")]
    assert [(event.action, event.name) for event in events] == expected


def test_the_upgrade_deletes_no_mirror(upgrade):
    before = mirror_files(upgrade.before)
    parts = ("store", "remote") if upgrade.way == "in-place" else upgrade.way
    expected = {path: data for path, data in before.items() if path.startswith(parts)}
    assert len(expected) > 20
    assert [path for path, data in expected.items() if upgrade.kept.get(path) != data] == []


def test_the_keys_in_etcd_are_understood(release, shared_etcd, tmp_path):
    dump = json.loads((release / "etcd.json").read_text())
    saves = json.loads((release / "saves.json").read_text())
    etcd, prefix = shared_etcd, f"/{release.name}"  # which sets it apart from the other cluster
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # the node that wrote the keys refuses every connection
        address = "{}:{}".format(*silent.getsockname())
        keys = {prefix + key: value.replace(DUMPED_ADDRESS, address) for key, value in dump.items()}
        with ThreadPoolExecutor() as threads:
            for put in threads.map(lambda pair: etcd.control("put", *pair), keys.items()):
                put.check_returncode()
        flags = [*etcd.flags, "--etcd-prefix", f"{prefix}/ckptd"]
        with Daemon(tmp_path, *flags, watch=[]) as daemon:
            client = daemon.client
            marked = sum(bool(saved["tags"] or saved["rejected"]) for saved in saves)
            until(lambda: sum(bool(r.tags or r.rejected) for r in client.ls()) == marked)
            assert_listed(client, saves)
            (node,) = [node for node in client.nodes() if node.address == address]
            assert (node.release, node.roots) == (release.name.partition("-")[0], ["runs"])
            assert node.mirrors == sum(saved["mirrored"] for saved in saves)
            (error,) = [line["message"] for line in daemon.log() if line["level"] == "error"]
            assert f"{address} runs ckptd {node.release}, which cannot work with this" in error
            for ref, name in {
                "runs/a": "runs/a/step-2.pt",
                "runs/a@prod": "runs/a/step-1.pt",
                "runs/c/step_10/model.pt@keep": "runs/c/step_10/model.pt",
            }.items():
                assert next(client.watch(ref)).name == name
    assert set(etcd.control("get", "--prefix", prefix, "--keys-only").stdout.split()) >= keys.keys()


def recorded(release, part):
    if not (release / part).exists():
        pytest.skip(f"that release had no {part}")
    return release / part


def resumed_step(top, *flags):
    """Of the save that a job in `top/out` is given."""
    copy = ["sh", "-c", f'cp "$CKPTD_LATEST" {top}/given.pt']
    done = cli("run", top / "out", *flags, "--", *copy, env={"XDG_STATE_HOME": f"{top}/state"})
    assert done.returncode == 0, done.stderr
    return torch.load(top / "given.pt")["weight"][0, 0]


def test_a_job_resumes_from_its_recorded_store(release, tmp_path):
    store = shutil.copytree(recorded(release, "job"), tmp_path / "store")
    for path in store.glob("watched/*"):
        path.write_text(path.read_text().replace(DUMPED_TOP, str(tmp_path)))
    before = cli("latest", tmp_path / "out", "--store", store).stdout.strip()
    assert torch.load(before)["weight"][0, 0] == 2 == resumed_step(tmp_path, "--store", store)


def test_a_jobs_recorded_store_takes_orders_with_no_daemon(release, tmp_path):
    store = shutil.copytree(recorded(release, "job"), tmp_path / "out.ckptd")
    for path in store.glob("watched/*"):
        path.write_text(path.read_text().replace(DUMPED_TOP, str(tmp_path)))
    for command in ("ls", "du", "history", "reject", "log"):
        done = cli(command, tmp_path / "out", "--store", store)
        assert done.returncode == 0 and "step" in done.stdout, done.stderr
    before = cli("latest", tmp_path / "out", "--store", store).stdout.strip()
    assert torch.load(before)["weight"][0, 0] == 1


def test_the_files_of_old_steps_do_not_hide_a_new_step(release, tmp_path):
    store = shutil.copytree(release / "store", tmp_path / "store")
    for path in store.glob("watched/*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"directory": str(tmp_path)}))
    for part in ("model", "optim"):
        save(state(60), tmp_path / f"c/step_60/{part}.pt")
    assert latest(str(tmp_path / "c"), str(store), Checker(), print) == f"{tmp_path}/c/step_60"


def test_a_job_finds_the_default_store_that_a_release_made(release, released_code, tmp_path):
    recorded(release, "job")
    example_runs.run_job(released_code, tmp_path)
    assert resumed_step(tmp_path) == 2


def test_a_save_that_lies_on_two_nodes_is_served(release, shared_etcd, node, tmp_path):
    flags = [*shared_etcd.flags, "--etcd-prefix", f"/nodes-{release.name}", "--node-local"]
    for name in "ab":
        shutil.copytree(recorded(release, "nodes") / name, tmp_path / name / "store")
    for rank, daemon in enumerate([node("a", *flags), node("b", *flags)]):
        until(lambda d=daemon: d.run("spread").mirrored() == ["step-1"])
        loaded = daemon.client.load("runs/spread")
        assert [loaded[f"rank_{n}"]["weight"][0, 0] for n in (0, 1)] == [0, 1]
        share = tmp_path / f"share{rank}"
        assert (
            cli("fetch", "runs/spread", share, "--share", "--server", daemon.grpc).returncode == 0
        )
        assert list(files_in(share)) == [f"rank_{rank}.pt"]


def test_a_users_pickle_still_loads():
    finding = ckptd.Finding(code="empty", severity=ckptd.Severity.INVALID, message="m", hint="h")
    expected = [
        ckptd.Report(status=ckptd.Status.INVALID, name="runs/a.pt", findings=[finding]),
        finding,
        ckptd.Inert("argparse.Namespace", lr=0.1),
        ckptd.Node(id="1", address="node:7420", release="0", roots=["runs"]),
    ]
    loaded = pickle.loads((RELEASES[0] / "objects.pickle").read_bytes())
    assert loaded == expected and repr(loaded) == repr(expected)
