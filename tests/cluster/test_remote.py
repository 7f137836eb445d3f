"""Durable copies in an object store."""

import contextlib
import json
import os
import shutil
from types import SimpleNamespace

import obstore
import pytest
from blake3 import blake3
from clusters import holds, judged, step_at
from daemons import cli, until
from directories import contents, trainer
from loaders import assert_same
from saves import cut, diverged, save, weights
from servers import Relay

from ckptd.cluster.bucket import Bucket, path_of
from ckptd.store.reading import Rotten
from ckptd.system.object_store import ObjectStore
from ckptd.system.sums import fast_sum
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Chunk, Manifest, MirrorFile


class Remote:
    def __init__(self, url, store, environment):
        self.url, self.store, self.environment = url, store, environment
        self.flags, self.options = ["--remote", url], {"variables": environment}

    def paths(self):
        return sorted(item["path"] for item in self.store.list().collect())

    def steps(self):
        paths = [path for path in self.paths() if "/manifests/" in path]
        try:
            return sorted(
                json.loads(bytes(self.store.get(p).bytes()))["report"]["step"] for p in paths
            )
        except FileNotFoundError:
            return None

    def holds(self, path, data):
        with contextlib.suppress(FileNotFoundError):
            return self.store.get(path).bytes() == data

    def cli(self, *arguments):
        return cli(*arguments, env=self.environment)


@pytest.fixture
def bucket(s3):
    return Remote(url := s3.new_url(), s3.store(url), s3.environment)


@pytest.fixture(params=["file", "s3"])
def remote(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    store = obstore.store.LocalStore(tmp_path / "far away", mkdir=True)
    return Remote(f"file://{tmp_path}/far away", store, dict(os.environ))


def test_the_fast_sum_does_not_vouch_for_bytes_from_a_bucket(tmp_path):
    record = SimpleNamespace(name="runs/a.pt", version="v", is_directory=False)
    obstore.store.LocalStore(tmp_path).put(path_of(record), b"other")
    chunk = Chunk(0, 0, 5, blake3(b"saved").digest(), fast_sum(b"other"))
    manifest = Manifest([MirrorFile("a.pt", 5)], [chunk])
    with pytest.raises(Rotten, match="have changed"):
        Bucket(f"file://{tmp_path}", create=False).download(record, manifest, print)


def test_a_new_daemon_serves_the_last_good_version_after_all_nodes_are_gone(remote, node, tmp_path):
    a = node("a", *remote.flags, "--remote-keep-last", 2, "--grace", 60, **remote.options)
    a.client.tag(judged(a, 1).name, "prod")
    reports = [judged(a, step, rows=40_000 if step == 3 else 64) for step in (2, 3, 4, 5)]
    until(lambda: remote.steps() == [1, 4, 5])
    judged(a, 6, rows=40_000)
    a.client.reject(judged(a, 7).name)
    a.client.wait(save(diverged(), a.runs / "a/step-8.pt"))
    odd = trainer(a.runs / "odd #1 %2F é\n\udcff/checkpoint-9")
    a.stop()
    assert f"runs/a/step-5.pt/{reports[-1].version}/step-5.pt" in remote.paths()
    assert not [path for path in remote.paths() if "step-2" in path or "step-8" in path]
    files = contents(odd)
    shutil.rmtree(tmp_path / "a")

    b = node("b", *remote.flags, watch=[], **remote.options)
    assert_same(b.client.load("runs/a"), {"step": 6, **weights(6, 40_000)})
    assert step_at(b, "runs/a@prod") == 1
    assert contents(b.client.fetch("runs/odd*", tmp_path / "got")) == files


@pytest.mark.parametrize(
    "remote", [pytest.param("file", marks=pytest.mark.slow), "s3"], indirect=True
)
def test_urls_are_read_and_a_rotten_object_is_passed_over_until_it_is_sent_again(remote, node):
    assert remote.cli("latest", remote.url).returncode == 3
    a = node("a", *remote.flags, **remote.options)
    first, second = judged(a, 1), judged(a, 2)
    until(lambda: remote.steps() == [1, 2])
    a.kill()
    path = f"{second.name}/{second.version}/step-2.pt"
    assert (
        remote.cli("latest", remote.url).stdout
        == remote.cli("latest", f"{remote.url}/runs/a").stdout
        == f"{remote.url}/{path}\n"
    )
    assert remote.store.get(path).bytes() == (a.runs / "a/step-2.pt").read_bytes()
    assert remote.cli("check", f"{remote.url}/{path}").returncode == 0

    data = bytearray(remote.store.get(path).bytes())
    data[5000] ^= 1
    remote.store.put(path, bytes(data))
    remote.store.put("mine/a.pt", cut(a.runs / "a/step-1.pt").read_bytes())
    reports = json.loads(
        remote.cli("check", "--json", remote.url, f"{remote.url}/mine/a.pt").stdout
    )
    assert [report["status"] for report in reports] == ["valid", "invalid", "invalid"]
    b = node("b", *remote.flags, watch=[f"runs={a.runs.parents[1]}/b/runs"], **remote.options)
    assert step_at(b) == 1
    assert judged(b, 2).version == second.version
    sound = (b.runs / "a/step-2.pt").read_bytes()
    until(lambda: remote.holds(path, sound) and remote.steps() == [1, 2])
    b.kill()
    remote.store.delete(path)
    assert first.version in remote.cli("latest", remote.url).stdout


def test_uploads_queue_while_it_is_down_and_resume_after_a_restart(s3, bucket, node):
    with Relay(s3.address, die_at=1) as relay:
        flags, options = [*bucket.flags, "--keep-last", 1], {"variables": s3.through(relay.address)}
        a = node("a", *flags, **options)
        reports = [judged(a, step) for step in (1, 2, 3)]
        shutil.rmtree(a.runs / "a")
        until(lambda: a.metric("upload_failures_total") and a.metric("upload_lag_seconds"))
        a.kill()
        a = node("a", *flags, **options)
        assert all(holds(a, report) for report in reports) and step_at(a) == 3
        relay.die_at = None
        until(lambda: bucket.steps() == [1, 2, 3])
        until(lambda: a.metric("store_mirrors") == 1 and a.metric("upload_lag_seconds") == 0)
        assert step_at(a, "runs/a/step-1.pt") == 1


def test_a_full_store_gives_up_a_due_upload_and_says_so(node, tmp_path):
    (tmp_path / "file").touch()
    a = node("a", "--remote", f"file://{tmp_path}/file/x", "--max-store-size", "50KB")
    first, second = judged(a, 1), judged(a, 2)
    until(lambda: "upload is still due" in str(a.log()))
    assert holds(a, second) and not holds(a, first)


def test_in_a_cluster_one_node_uploads_and_the_store_outlasts_them_all(etcd, bucket, node):
    flags = [*etcd.flags, *bucket.flags, "--replicas", 2]
    daemons = [node(name, *flags, **bucket.options) for name in "ab"]
    report = judged(daemons[0], 1)
    until(lambda: bucket.steps() == [1] and holds(daemons[1], report))
    until(lambda: not any(daemon.metric("upload_lag_seconds") for daemon in daemons))
    assert sum(str(daemon.log()).count(f"is in {bucket.url}") for daemon in daemons) == 1
    for daemon in daemons:
        daemon.kill()
        shutil.rmtree(daemon.store.parent)
    assert step_at(node("c", *flags, watch=[], **bucket.options)) == 1


@pytest.mark.parametrize("url", ["ftp://host/x", "s3://", "s3://[x", "/a/path", "file://a/path"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(CkptdError, match="is not"):
        ObjectStore(url)


def test_a_url_with_credentials_is_refused_and_not_shown(runs):
    url = "s3://key:s3cret@bucket/x"
    result = cli("serve", runs, "--store", runs.parent / "store", "--remote", url)
    assert (
        result.returncode == 2 and result.stderr.count("\n") == 1 and "s3cret" not in result.stderr
    )


def test_the_same_bytes_saved_again_are_the_newest_there_too(remote, node):
    a = node("a", *remote.flags, **remote.options)
    for step in (1, 2, 1):
        version = judged(a, step, leaf="last.pt").version
        until(lambda: not a.metric("upload_lag_seconds"))
    assert version in remote.cli("latest", remote.url).stdout


def test_a_bucket_that_does_not_exist_is_no_fresh_start(bucket):
    result = bucket.cli("latest", "s3://no-such-bucket/x")
    assert result.returncode == 2 and "NoSuchBucket" in result.stderr
