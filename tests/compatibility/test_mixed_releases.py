"""A release and today's code work together: as client and daemon, and as nodes of one cluster."""

import json
import zlib

import client_calls
import pytest
import torch
from daemons import until
from directories import pretrained
from loaders import assert_same
from released import TODAY, Code, files_in
from saves import cut, save, weights

LARGE_ELEMENTS = 3 << 19  # 6 MiB, so that a client reads it over the HTTP port


@pytest.fixture(scope="module")
def sides(released_code, shared_etcd, todays_node, tmp_path_factory):
    """The code and a daemon of each side. The two daemons are a cluster."""
    with released_code.daemon(tmp_path_factory.mktemp("released"), *shared_etcd.flags) as daemon:
        yield {"released": (released_code, daemon), "today": (TODAY, todays_node)}


@pytest.fixture(params=["released", "today"])
def side(request):
    return request.param


@pytest.fixture
def near(sides, side):
    """The code and the daemon of the side that asks."""
    return sides[side]


@pytest.fixture
def far(sides, side):
    """A new run under the other side's daemon."""
    (daemon,) = (daemon for other, (_, daemon) in sides.items() if other != side)
    return daemon.new_run()


def mirror_of(run, version):
    return files_in(run.daemon.store / "mirrors" / version / "files")


def seed(run, step=0):
    """Equal bytes are one version, which either node might then serve, so no two runs share any."""
    return zlib.crc32(f"{run.name}/{step}".encode())


def training_state(run, step):
    large = torch.randn(LARGE_ELEMENTS, generator=torch.Generator().manual_seed(seed(run)))
    large[::1000] += step  # so that the next step goes as a delta
    model = {"weight": torch.full((4, 4), float(step)), "bias": torch.full((4,), float(step))}
    return {"model": model, "large": large, "step": step}


def test_each_side_runs_its_own_code(released_code, tmp_path):
    assert not released_code.tree.samefile(TODAY.tree)
    with pytest.raises(AssertionError, match="is not in"):
        Code(tmp_path).module("ckptd", "--version")


def test_the_python_client_works_with_the_other_daemon(near, far, tmp_path):
    for step in (1, 2):
        far.client.wait(save(training_state(far, step), far / f"step-{step}.pt", device="cuda:0"))
    cut(save(weights(), far / "step-3.pt"))
    pretrained(far / "hub/checkpoint-1", seed(far))
    served_before = far.daemon.metric("served_bytes_total")
    arguments = far.daemon.grpc, far.path, tmp_path
    if near[0] is TODAY:  # this process has torch already
        answers = client_calls.call_all(*arguments)
    else:
        answers = json.loads(near[0].module("client_calls", *arguments))

    first, second, bad, hub = answers["wait"]
    assert [report["status"] for report in answers["wait"]] == ["valid"] * 2 + ["invalid", "valid"]
    assert (second["step"], second["devices"], second["tensors"]) == (2, ["cuda:0"], 3)
    assert bad["findings"][0]["code"] == "truncated" and hub["format"] == "pretrained"
    assert sorted(answers["ls"], key=str) == sorted(answers["wait"], key=str)
    assert {node["address"] for node in answers["nodes"]} == {near[1].grpc, far.daemon.grpc}

    for name, report in {"whole.pt": first, "updated.pt": second, "local.pt": second}.items():
        assert [(tmp_path / name).read_bytes()] == [*mirror_of(far, report["version"]).values()]
    assert files_in(tmp_path / "hub") == mirror_of(far, hub["version"]) != {}
    loaded, state = torch.load(tmp_path / "loaded.pt"), training_state(far, 2)
    for key, expected in {"all": state, "model": state["model"], "into": state["model"]}.items():
        assert_same(loaded[key], expected)
    assert answers["load_into"] == second["name"]
    served = far.daemon.metric("served_bytes_total") - served_before
    assert 1.9 < served / first["bytes"] < 2.2  # one fetch and one load; the update is a delta

    assert answers["tag"]["tags"] == far.newest("step-1.pt").tags == ["prod"]
    assert answers["reject"]["rejected"] and far.newest("step-2.pt").rejected
    assert answers["watch"] == [second["name"], first["name"]]
    assert answers["scrub"] == {report["name"]: "" for report in (first, second, hub)}
    assert answers["errors"] == ["NoMatch", "AmbiguousRef"]


def test_the_commands_work_with_the_other_daemon(near, far, tmp_path):
    def command(*arguments, status=0):
        return near[0].module(
            "ckptd", *arguments, "--server", far.daemon.grpc, "--no-local", status=status
        )

    first = far.client.wait(save(weights(seed(far, 1)), far / "step-1.pt", device="cuda:0"))
    path = save(weights(seed(far, 2)), far / "step-2.pt")
    (second,) = json.loads(command("wait", path, "--json"))
    assert second["status"] == "valid" and second["version"] == far.newest("step-2.pt").version
    assert "truncated" in command("wait", cut(save(weights(), far / "step-3.pt")), status=1)

    command("tag", first.name, "prod")
    command("reject", far.name)
    listed = json.loads(command("ls", far.name, "--json"))
    assert [(r["step"], r["status"], r["tags"], r["rejected"]) for r in listed] == [
        (3, "invalid", [], False),
        (2, "valid", [], True),
        (1, "valid", ["prod"], False),
    ]
    command("fetch", f"{far.name}@prod", tmp_path / "step-1.pt")
    assert files_in(tmp_path) == mirror_of(far, first.version) != {}


def test_a_node_serves_the_other_nodes_saves(near, far, tmp_path):
    node = near[1]
    reports = [
        far.client.wait(save(weights(seed(far)), far / "file/step-1.pt", device="cuda:0")),
        far.client.wait(pretrained(far / "hub/checkpoint-1", seed(far))),
    ]
    expected = [(report.name, report.version, "valid", True) for report in reversed(reports)]
    until(
        lambda: (
            [(r.name, r.version, r.status, r.mirrored) for r in node.client.ls(far.name)]
            == expected
        )
    )
    for report in reports:
        mirror = mirror_of(far, report.version)
        node.client.fetch(report.name, f"{tmp_path / report.version}/")
        assert files_in(tmp_path / report.version) == mirror != {}
        for path, data in mirror.items():  # for a download, the node itself takes a copy
            response, body = node.request(f"/runs/resolve/{report.version}/{path}")
            assert (response.status, body) == (200, data)
        assert files_in(node.store / "mirrors" / report.version / "files") == mirror


def test_marks_pass_between_the_nodes(near, far):
    def marks(client):
        return [(report.tags, report.rejected) for report in client.ls(far.name)]

    here, there = near[1].client, far.client
    states = {step: weights(seed(far, step)) for step in (1, 2)}
    first, second = (there.wait(save(states[n], far / f"step-{n}.pt")) for n in states)
    until(lambda: len(marks(here)) == 2)
    here.tag(first.name, "prod")
    here.reject(second.name)
    until(lambda: marks(there) == [([], True), (["prod"], False)])
    assert_same(dict(there.load(far.name)), states[1])

    there.reject(second.name, undo=True)
    there.tag(second.name, "prod")
    until(lambda: marks(here) == [(["prod"], False), ([], False)])
    assert_same(dict(here.load(f"{far.name}@prod")), states[2])
