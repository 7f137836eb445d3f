"""Saves that go straight to an object store, against a real S3 server."""

import asyncio
import json
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import click
import directories
import pytest
import torch
from daemons import cli, until
from gateways import Gateway, Prefix, Together
from loaders import assert_same
from saves import codes, cut, diverged, flip, save, weights
from services import program

import ckptd
from ckptd.cli import ckptd as command_line
from ckptd.cli.values import Directory
from ckptd.formats.object_reader import BLOCK_BYTES
from ckptd.formats.reader import SourceChanged
from ckptd.judge.pending import Clocks
from ckptd.judge.tracker import Tracker
from ckptd.layouts.checkpoint import Checkpoint, File, Listing
from ckptd.layouts.filesystem import Files
from ckptd.layouts.survey import Surveyor
from ckptd.resume.latest import latest as find_latest
from ckptd.store.catalog import Catalog
from ckptd.system import prefixes
from ckptd.types.errors import AmbiguousRef, BadCheckpoint
from ckptd.types.stamp import Stamp
from ckptd.verify.offline import Checker, placed
from ckptd.watch.prefix import PrefixScanner
from ckptd.watch.root import Root
from ckptd.watch.timing import Patience


@pytest.fixture
def gateway(s3, monkeypatch):
    """This process and its children reach the S3 server through it, and no other."""
    with Gateway(s3) as gateway:
        for name in os.environ.keys() - gateway.environment.keys():
            monkeypatch.delenv(name)
        for name, value in gateway.environment.items():
            monkeypatch.setenv(name, value)
        prefixes._bucket.cache_clear()
        yield gateway
        assert {call.kind for call in gateway.calls} <= {"scan", "list", "GET"}, "it never writes"
    prefixes._bucket.cache_clear()


@pytest.fixture
def prefix(s3, gateway):
    return Prefix(s3)


def verdicts(top):
    with Checker() as checker:
        found = checker.find(top, print)
        assert not found.failures
        reports = [outcome.report for _, outcome in checker.judge_all(found.checkpoints, print)]
    return {
        r.path.removeprefix(top): (r.status, r.format, r.step, [f.code for f in r.findings])
        for r in reports
    }


def latest(url):
    with Checker() as checker:
        return find_latest(url, None, checker, print)


def test_each_layout_has_the_verdict_that_it_has_on_a_disk(prefix, gateway, runs):
    for format, suffix in (("torch-zip", "pt"), ("torch-legacy", "pth"), ("safetensors", "st")):
        save(weights(1), runs / f"{suffix}/step-1.{suffix}", format)
        save(diverged(2), runs / f"{suffix}/step-2.{suffix}", format)
        cut(save(weights(3), runs / f"{suffix}/step-3.{suffix}", format))
    flip(save(weights(), runs / "lr=0.1 #2 é+%41/flipped.pt"), 9000)
    (runs / "pt/empty.pt").touch()
    (runs / "pt/notes.txt").write_text("no checkpoint")
    directories.trainer(runs / "hf/checkpoint-10")
    (directories.sharded(runs / "sharded") / "model-00002-of-00003.safetensors").unlink()
    directories.distributed(runs / "dcp/step-5", step=5)
    directories.deepspeed(runs / "ds/global_step1")
    directories.megatron(runs / "megatron/iter_0000100")
    directories.by_hand(runs / "plain/step-1", 1)
    directories.by_hand(runs / "plain/step-2", 2, parts=["model.pt"])
    expected = verdicts(str(runs))
    assert len(expected) == 18 and expected["/plain/step-2"][0] == "invalid"

    assert verdicts(prefix.put("runs", runs)) == expected
    gateway.reset()
    assert len(Checker().find(f"{prefix.url}/runs/", print).checkpoints) == len(expected)
    assert gateway.count("scan") == 1 and gateway.count("list") <= 1


def test_folder_markers_are_no_files(prefix, s3, tmp_path):
    url = prefix.put("run/checkpoint-10", directories.trainer(tmp_path / "checkpoint-10"))
    for folder in ("", "run/", "run/checkpoint-10/", "run/checkpoint-20/"):
        target = f"{prefix.url}/{folder}".replace("s3:/", f"http://{s3.address}")
        command = [program("curl"), "-sf", "--noproxy", "*", "-X", "PUT", target]
        subprocess.run(
            [*command, "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "test:test"], check=True
        )
    assert list(verdicts(prefix.url)) == ["/run/checkpoint-10"]
    assert len(Surveyor().at(url).members) == 7


def test_any_range_reads_right_and_a_large_object_is_read_once_in_parallel(
    prefix, gateway, tmp_path
):
    path = save(weights(rows=90_000), tmp_path / "large.pt")
    url, data, chance = prefix.put("large.pt", path), path.read_bytes(), random.Random(0)
    assert len(data) > 5 * BLOCK_BYTES
    gateway.before = together = Together(gateway, BLOCK_BYTES, range(1, 4))
    assert ckptd.check(url).status == "valid" and together.have_met
    assert len(data) <= sum(call.size_bytes for call in gateway.calls) < len(data) + (1 << 20)
    assert gateway.count("GET") <= len(data) // BLOCK_BYTES + 12

    gateway.reset()
    with closing(Files().open(url)) as reader:
        for _ in range(60):
            edge = chance.choice([0, 2048, 128 << 10, BLOCK_BYTES, 3 * BLOCK_BYTES, len(data)])
            at, size = (
                max(0, edge + chance.randint(-9, 9)),
                chance.choice([0, 1, 17, 3000, 1 << 20]),
            )
            assert reader.read(at, size) == data[at : at + size]


def test_many_tensors_do_not_cost_a_round_trip_each(prefix, gateway, tmp_path):
    state = {f"layer{n}.weight": torch.full((30_000,), n + 1.0) for n in range(100)}
    url = prefix.put("dcp", directories.distributed(tmp_path / "dcp", state=state))
    assert ckptd.check(url).status == "valid" and gateway.count("GET") <= 24

    gateway.reset()
    gateway.before = together = Together(gateway, 4096, range(8))
    assert ckptd.check(prefix.put("a.pt", save(state, tmp_path / "a.pt"))).status == "valid"
    assert together.have_met and gateway.count("GET") <= len(state) + 30


def test_an_object_that_is_replaced_during_the_read_is_looked_at_again(prefix, gateway, tmp_path):
    """The two have the same size, and most often the same second."""
    old = save(weights(1, 2000), tmp_path / "old/a.pt")
    new = save(weights(2, 2000) | {"fc.bias": torch.arange(2000.0) / 0}, tmp_path / "new/a.pt")
    url = prefix.put("a.pt", old)
    with closing(Files().open(url)) as reader:
        prefix.put("a.pt", new)
        with pytest.raises(SourceChanged):
            reader.read(500_000, 10)
    prefix.put("a.pt", old)

    def replace_at_the_third_read(call):
        if call.kind == "GET" and gateway.count("GET") == 3:
            prefix.put("a.pt", new)

    gateway.reset()
    gateway.before = replace_at_the_third_read
    assert [f.code for f in ckptd.check(url).findings] == [
        f.code for f in ckptd.check(new).findings
    ]
    assert ckptd.check(new).status == "suspect"


def test_latest_finds_plain_saves_and_never_takes_trouble_for_a_fresh_start(
    prefix, gateway, tmp_path
):
    assert latest(prefix.url) is None and latest(f"{prefix.url}/gpt/step-*.pt") is None
    prefix.put("gpt/step-3.pt", cut(save(weights(3), tmp_path / "3.pt")))
    with pytest.raises(BadCheckpoint):
        latest(prefix.url)
    for step in (1, 2):
        good = prefix.put(f"gpt/step-{step}.pt", save(weights(step), tmp_path / f"{step}.pt"))
    for where in ("", "/gpt/", "/gpt/step-2.pt", "/g*/step-*.pt"):
        assert latest(prefix.url + where) == good
    assert latest(f"file://{tmp_path}") == str(tmp_path / "2.pt")

    prefix.put("bert/unnamed", tmp_path / "1.pt")  # only its first bytes say what it is
    gateway.before = lambda call: call.key.endswith("/unnamed") and 400
    with pytest.raises(ckptd.CkptdError, match=r"Cannot search .*bert.*RequestTimeout"):
        latest(f"{prefix.url}/bert")
    gateway.reset()
    with pytest.raises(AmbiguousRef, match=f"{prefix.url}/gpt/step-"):
        latest(prefix.url)
    with pytest.raises(ckptd.CkptdError, match="no-such-bucket"):
        latest("s3://no-such-bucket/runs")

    # A policy that allows one prefix, and answers 403 for an object that is not there.
    allowed = tuple(f"{prefix.url}/{run}/".removeprefix("s3://ckpt/") for run in ("gpt", "new"))
    gateway.before = lambda c: (not c.key.startswith(allowed) or ".ckptd" in c.key) and 403
    assert latest(f"{prefix.url}/gpt") == good and latest(f"{prefix.url}/new") is None
    with pytest.raises(ckptd.CkptdError, match="AccessDenied"):
        latest(f"{prefix.url}/bert")


@pytest.mark.parametrize(("seconds_later", "newest"), [(0, 10), (1, 10), (2, 9)])
def test_a_copy_that_crosses_into_the_next_second_is_no_rollback(seconds_later, newest):
    def saved(step, second):
        entry = prefixes.Entry(f"s3://ckpt/gpt/step-{step}.pt", 1000, second, "tag")
        return Checkpoint(entry.path, entry.path, Stamp.of(entry.stat()))

    ranked = placed([saved(10, 1_700_000_000), saved(9, 1_700_000_000 + seconds_later)])
    assert ranked[-1][0].step == newest


def test_a_shard_whose_upload_began_long_ago_has_not_been_quiet_since():
    shard = prefixes.Entry("s3://ckpt/runs/step-1/rank_0.pt", 1000, 1_700_000_000, "tag")
    files = [File(shard.name, shard.path, Stamp.of(shard.stat()))]
    step = Checkpoint.of_directory("runs/step-1", "s3://ckpt/runs/step-1", files, [])
    tracker = Tracker(Catalog(), Patience(5, 300), print, print)
    tracker.update(step.name, Listing([step]), {}, Clocks(50, shard.second + 3600, 0))
    assert tracker.due_at(tracker.get(step.name)) == 55


def test_an_upload_with_no_manifest_is_not_taken_for_a_plain_save(prefix, tmp_path):
    prefix.store.put(".ckptd/format", b"1\n")
    path = save(weights(), tmp_path / "a.pt")
    prefix.put(f"runs/gpt/a.pt/{'5f' * 20}/a.pt", path)
    assert latest(prefix.url) is None
    assert prefix.put("mine/a.pt", path) == latest(f"{prefix.url}/mine")


def test_a_scan_costs_a_request_for_each_thousand_objects(prefix, gateway):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: prefix.store.put(f"a/step-{n % 50}/{n}", b"x"), range(1001)))

    async def scans():
        scanner = PrefixScanner(prefix.url, lambda path: True, 60)
        assert len((await scanner.scan()).changed) == 52
        assert (await scanner.scan()).changed == []
        assert [call.kind for call in gateway.calls] == ["scan"] * 4
        prefix.store.put("a/step-7/7", b"y")
        gateway.before = lambda call: gateway.count("scan") == 6 and 400  # the second page
        failed = await scanner.scan()
        assert failed.changed == [] and "RequestTimeout" in str(failed.errors[""])
        assert (await scanner.scan()).changed == ["a/step-7"]

        answer = threading.Event()
        gateway.before = lambda call: not answer.wait(60)
        scanner = PrefixScanner(prefix.url, lambda path: True, 0.1)
        assert "does not answer" in str((await scanner.scan()).errors[""])
        answer.set()

    asyncio.run(scans())


def test_a_daemon_watches_a_prefix_as_it_does_a_directory(prefix, gateway, serve, tmp_path):
    def put(key, value):
        return prefix.put(key, save(value, tmp_path / "local" / key))

    def scans(count):
        before = gateway.count("scan")
        until(lambda: gateway.count("scan") >= before + count)

    put("gpt/step-1.pt", weights(1))
    prefix.store.put("gpt/train.log", b"loss")
    (config := tmp_path / "ckptd.toml").write_text(f'watch = ["runs={prefix.url}/"]')
    flags = ["--config", config, "--keep-last", 2, "--scan-interval", 0.2]
    daemon = serve(*flags, "--stall-timeout", 1, "--forget-after", 0.5, watch=[])
    gpt, client = daemon.run("gpt"), daemon.client
    gpt.becomes("step-1.pt", "valid")

    assert client.wait(put("gpt/step-2.pt", weights(2))).status == "valid"
    put("gpt/step-3.pt", weights(3))
    assert client.wait("runs/gpt/step-3.pt").status == "valid"
    until(lambda: gpt.mirrored() == ["step-3.pt", "step-2.pt"])
    assert_same(client.load(f"{prefix.url}/gpt"), weights(3))
    assert_same(client.load("runs/gpt/step-1.pt"), weights(1))  # it is mirrored anew
    assert client.wait(put("gpt/step-3.pt", diverged(4))).status == "suspect"
    put("gpt/step-4.pt", {"fc.bias": weights(5)["fc.bias"]})
    assert gpt.becomes("step-4.pt", "suspect").findings[0].code == "structure_changed"
    prefix.put("gpt/step-5.pt", cut(save(weights(5), tmp_path / "cut.pt")))
    gpt.becomes("step-5.pt", "invalid")
    assert gpt.failures()["truncated"] == 1
    with pytest.raises(ckptd.NoMatch, match="does not exist"):
        client.wait(f"{prefix.url}/gpt/step-6.pt", timeout=0.5)

    plain = daemon.run("plain")
    url = prefix.put("plain/step-1", directories.by_hand(tmp_path / "step-1", 1))
    assert client.wait(url).status == client.wait(f"{url}/model.pt").status == "valid"
    assert_same(client.load("runs/plain/step-1/model.pt"), weights(1))
    prefix.put("plain/step-2", directories.by_hand(tmp_path / "step-2", 2, parts=["model.pt"]))
    assert plain.becomes("step-2", "invalid").findings[0].code == "missing_file"

    scans(3)
    gateway.reset()
    scans(4)
    assert {call.kind for call in gateway.calls} == {"scan"}, "an idle daemon only scans"

    def sources():
        return {(r.name, r.version, r.source_exists) for r in client.ls()}

    def said(words):
        return sum(words in line["message"] for line in daemon.log())

    before = sources()
    gateway.before = lambda call: 400
    scans(4)
    with pytest.raises(ckptd.CkptdError, match="Cannot list"):
        client.wait("runs/gpt/step-2.pt")
    assert sources() == before and said(f"Cannot list {prefix.url}: ") == 1
    assert_same(client.load("runs/plain/step-1/model.pt"), weights(1))
    put("gpt/step-6.pt", weights(6))
    prefix.store.delete("gpt/step-3.pt")
    gateway.reset()
    gpt.becomes("step-6.pt", "valid")
    assert not gpt.newest("step-3.pt").source_exists and said("can be listed again") == 1

    prefix.store.delete([item["path"] for item in prefix.store.list("plain").collect()])
    until(lambda: not any(report.name.startswith("runs/plain") for report in client.ls()))
    assert gpt.status("step-6.pt") == "valid"

    daemon.stop()
    gateway.before = lambda call: 400
    daemon = serve(
        "--scan-interval",
        0.2,
        watch=[],
        variables=os.environ | {"CKPTD_WATCH": f"runs={prefix.url}"},
    )
    assert daemon.run("gpt").newest("step-6.pt").source_exists
    gateway.reset()
    put("gpt/step-7.pt", weights(7))
    daemon.run("gpt").becomes("step-7.pt", "valid")
    assert not any(c.key.endswith("step-6.pt") for c in gateway.calls), "a verdict outlasts it"


def test_one_rank_that_is_uploaded_over_a_save_does_not_make_a_new_one(prefix, serve, tmp_path):
    def put(rank, seed):
        key = f"gpt/last/rank_{rank}.pt"
        prefix.put(key, save(weights(seed), tmp_path / "local" / key))

    put(0, seed=0)
    put(1, seed=1)
    uploaded = time.time()
    daemon = serve("--scan-interval", 0.2, watch=[f"runs={prefix.url}/"])
    assert daemon.client.wait(f"{prefix.url}/gpt/last").status == "valid"
    until(lambda: time.time() > uploaded + 1)  # an object's time is in whole seconds
    put(0, seed=2)
    assert "mixed_save" in codes(daemon.client.wait(f"{prefix.url}/gpt/last"))
    assert_same(daemon.client.load("runs/gpt")["rank_0"], weights(0))


def test_the_check_command_takes_a_prefix_or_an_object(prefix, tmp_path):
    url = prefix.put("hf/checkpoint-10", directories.trainer(tmp_path / "checkpoint-10"))
    result = cli("check", "--json", prefix.url, f"{url}/optimizer.pt")
    assert [(r["path"], r["status"]) for r in json.loads(result.stdout)] == [
        (url, "valid"),
        (f"{url}/optimizer.pt", "valid"),
    ]


@pytest.mark.parametrize(
    ("text", "name", "path"),
    [
        ("s3://bucket/a/runs/", "runs", "s3://bucket/a/runs"),
        ("gs://bucket", "bucket", "gs://bucket"),
        ("mine=az://box/lr=0.1", "mine", "az://box/lr=0.1"),
        ("s3://bucket/lr=0.1", "lr=0.1", "s3://bucket/lr=0.1"),
        ("file:///data/my%20runs", "my runs", "/data/my runs"),
    ],
)
def test_a_root_may_be_a_url(text, name, path):
    root = Root.parse(text)
    assert root == Root(name, path) and root.locate(f"{path}/a/./b.pt") == f"{name}/a/b.pt"
    assert root.locate(f"{path}2/b.pt") is None
    assert Directory().split_envvar_value(f"/a:{text}:b") == ["/a", text, "b"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hdfs://host/runs"], "is not like s3://"),
        (["s3://me:secret@ckpt/runs"], "not its URL"),
        (["s3://ckpt/runs", "b=s3://ckpt/runs/b"], "Watch only one"),
        (["s3://ckpt/runs", "--remote", "s3://ckpt/runs/copies"], "where ckptd never writes"),
        (["s3://ckpt/runs", "--remote", "s3://ckpt"], "would go into s3://ckpt/runs"),
        (["s3://ckpt/runs", "--store", "s3://ckpt/store"], "only a path"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, words, gateway, tmp_path):
    flags = ["--store", str(tmp_path), "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with pytest.raises((ckptd.CkptdError, click.UsageError), match=words):
        command_line.main(["serve", *flags, *arguments], standalone_mode=False)
    assert not gateway.calls
