"""`follow --sglang`, against a stand-in."""

import pytest
from daemons import following, until
from inference_servers import Sglang
from language_models import answer, call, llama

from ckptd.client.following import sglang
from ckptd.client.following.commands import LocalVersion
from ckptd.client.following.engines import Unfit
from ckptd.types.errors import CkptdError, Denied


@pytest.fixture
def copy(tmp_path):
    home = tmp_path / ".link.ckptd"
    return lambda n, **change: LocalVersion("a", llama(home / f"v{n}/a", n, **change))


@pytest.fixture
def link(tmp_path):
    (tmp_path / "link").symlink_to(llama(tmp_path / "start", 9))
    return tmp_path / "link"


def test_it_is_spared_a_misfit_and_put_back_after_a_failure(tmp_path, copy, link):
    with Sglang(link) as server:
        engine = sglang.Sglang(server.url, link, admin_key="admin")
        with pytest.raises(Unfit, match=f"needs a restart of SGLang.* with {link}$"):
            engine.prepare(copy(1, words=40), None)
        engine.catch_up(second := copy(2))
        server.can_read = lambda path: "/v3/" not in path
        with pytest.raises(CkptdError, match="failed at /update_weights_from_disk: 400"):
            engine.prepare(third := copy(3), second)()
        assert server.loads == [str(each.path) for each in (second, third, second)]
        assert (answer(server.url), server.label, server.name) == (2, "v2", str(link))


@pytest.mark.parametrize("name", ["chat", "acme/base", "start", "../chat", "/models/chat"])
def test_a_name_that_an_update_would_change_is_never_lost(tmp_path, copy, link, name):
    """With its directory, any name that is free there is kept, even through a failed first try."""
    first = copy(1)
    with Sglang(tmp_path / "start", name=name, cwd=tmp_path) as server:
        options = {"admin_key": "admin"}
        with pytest.raises(Unfit, match=f"change its model's name.*--model-path {link}"):
            sglang.Sglang(server.url, link, **options).prepare(first, None)
        engine = sglang.Sglang(server.url, link, cwd=tmp_path, **options)
        if name in ("chat", "acme/base"):
            server.can_read = lambda path: "/v1/" not in path
            with pytest.raises(CkptdError, match="400"):
                engine.prepare(first, None)()
            assert (answer(server.url), server.name, len(server.loads)) == (9, name, 2)
            link.unlink()
            link.symlink_to(first.path)
            server.can_read = lambda path: True
            engine.catch_up(first)
            assert answer(server.url) == 1
        else:
            with pytest.raises(Unfit, match="change its model's name"):
                engine.prepare(first, None)
            assert server.loads == []
        assert call(f"{server.url}/v1/responses", {"model": name})[0] == 200


@pytest.mark.parametrize("start", ["base", ".link.ckptd/v0/a"])
def test_one_that_was_given_no_name_takes_that_of_the_link(tmp_path, copy, link, start, caplog):
    """It was started with a directory, or has had a version's own path in an update."""
    with Sglang(start := llama(tmp_path / start, 9)) as server:
        engine = sglang.Sglang(server.url, link, admin_key="admin")
        server.can_read = lambda path: "/v1/" not in path
        with pytest.raises(CkptdError, match="400"):
            engine.prepare(copy(1), None)()
        assert (answer(server.url), server.name) == (9, str(start))
        for number in (2, 3):
            engine.prepare(copy(number), None)()
            assert (answer(server.url), server.name) == (number, str(link))
    assert caplog.text.count(f"goes by {link}") == 1


@pytest.mark.parametrize(
    ("its", "ours", "why"),
    [
        ({"admin_key": None}, {}, "403 .* no admin key. Start it with --admin-api-key"),
        ({}, {}, "401 .* admin key is missing.*--sglang-key-file"),
        ({"api_key": "api"}, {"api_key": "api"}, "admin key is missing"),
        ({}, {"admin_key": "other"}, "admin key is wrong"),
        ({"api_key": "api"}, {"admin_key": "admin"}, "401 at /v1/models.*--sglang-api-key-file"),
    ],
)
def test_the_key_that_is_lacking_is_named(link, copy, its, ours, why):
    with Sglang(link, **its) as server:
        with pytest.raises(Denied, match=why):
            sglang.Sglang(server.url, link, **ours).prepare(copy(1), None)()
        assert server.loads == []


def test_one_that_does_not_name_its_model_is_not_reloaded(link, copy):
    with Sglang(link) as server:
        server.on_model_info = None
        with pytest.raises(Unfit, match="--engine-model"):
            sglang.Sglang(server.url, link).prepare(copy(2), copy(1))


@pytest.mark.parametrize("name", ["model", "alias"])
def test_with_both_keys_it_keeps_its_name_through_updates_and_a_failure(run, tmp_path, name):
    link, name = tmp_path / "model", str(tmp_path / name)
    link.symlink_to(llama(tmp_path / "start", 9))
    (tmp_path / "alias").symlink_to(link)
    for key in ("admin", "api"):
        (tmp_path / key).write_text(f"{key}\n")
    with Sglang(tmp_path / "start", name=name, api_key="api") as server:
        flags = ["--sglang", server.url, "--sglang-key-file", "admin"]
        flags += ["--sglang-api-key-file", "api"]
        with following(run.daemon.grpc, run.name, link, *flags) as (_, log):
            first = run.client.wait(llama(run / "step-1", 1))
            until(lambda: server.label == first.version)
            server.can_read = lambda path: link.resolve().name != "step-2"
            run.client.wait(llama(run / "step-2", 2))
            until(lambda: "Trying again" in log.read_text())
            assert server.label == first.version and len(server.loads) >= 3
            third = run.client.wait(llama(run / "step-3", 3))
            until(lambda: server.label == third.version)
        server.api_key = None
        assert server.loaded == name and answer(server.url) == 3
        assert call(f"{server.url}/v1/responses", {"model": name})[0] == 200


def test_a_missing_key_halts_no_group_and_a_served_name_is_kept(run, tmp_path):
    link = tmp_path / "model"
    (tmp_path / "key").write_text("admin")
    first = run.client.wait(llama(run / "step-1", 1))
    with Sglang(llama(tmp_path / "start", 9), name="chat", cwd=tmp_path, admin_key=None) as server:
        flags = ["--sglang", server.url, "--sglang-cwd", "."]
        flags += ["--sglang-key-file", "key", "--group", run.name]
        with following(run.daemon.grpc, run.name, link, *flags) as (_, log):
            until(lambda: "no admin key" in log.read_text())
            server.admin_key = "admin"
            until(lambda: server.label == first.version)
            run.client.wait(llama(run / "step-2", 2))
            until(lambda: answer(server.url) == 2)
        assert server.name == "chat"
