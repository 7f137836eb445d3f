"""`follow --vllm`, against a stand-in and, with `make test-vllm`, against a real vLLM."""

import os
import shutil
from unittest import mock

import pytest
from daemons import following, until
from inference_servers import Vllm, real_vllm
from language_models import HEAD, answer, call, llama, traffic

from ckptd.client.following import vllm
from ckptd.client.following.commands import LocalVersion
from ckptd.client.following.engines import Asleep, Unfit
from ckptd.types.errors import CkptdError

PAUSE = "/pause?mode=keep&clear_cache=true"
REAL = pytest.param("real", marks=[pytest.mark.vllm, pytest.mark.timeout(1800)])


@pytest.fixture(params=["stand-in", REAL])
def url(request, tmp_path):
    start = llama(tmp_path / "start", 9)
    if request.param == "real":
        with real_vllm(os.environ["VLLM_PYTHON"], start, tmp_path) as url:
            yield url
    else:
        with Vllm(start) as engine:
            yield engine.url


def reload(url, path):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
    return call(f"{url}/collective_rpc", body)[0]


def kill_in_mid_reload(url, home):
    """Leaves the engine as `follow` does if it dies once it has paused it."""
    engine = vllm.Vllm(url)
    with mock.patch.object(engine, "_load", side_effect=SystemExit), pytest.raises(SystemExit):
        engine.prepare(LocalVersion("cut", llama(home / "abc/cut", 7)), None)()


def test_vllm_answers_every_request_whatever_befalls_a_reload(url, run, tmp_path):
    """One test, because a real vLLM takes minutes to start."""

    def follow():
        return following(run.daemon.grpc, run.name, tmp_path / "model", "--vllm", url)

    with traffic(url) as (answers,):
        # The first reload fails: the version has gone since it was compared.
        lost = LocalVersion("lost", llama(tmp_path / "home/abc/lost", 8))
        doomed = vllm.Vllm(url).prepare(lost, None)
        shutil.rmtree(lost.path)
        with pytest.raises(CkptdError, match="has its earlier model again"):
            doomed()
        assert answer(url) == 9

        with follow() as (process, log):
            first = run.client.wait(llama(run / "step-1", 1))
            until(lambda: answer(url) == 1)
            assert call(f"{url}/weight_info")[1]["weight_version"] == first.version

            changes = {"[40, 64]": {"words": 40}, "template": {"template": "{{ 1 }}"}}
            for step, (words, change) in enumerate(changes.items(), 2):
                run.client.wait(llama(run / f"step-{step}", step, **change))
                until(lambda words=words: words in log.read_text())
                assert answer(url) == 1 and (tmp_path / "model").resolve().name == "step-1"
            assert log.read_text().count("needs a restart of vLLM") == 2

            run.client.wait(llama(run / "step-4", 4))
            until(lambda: answer(url) == 4)
        assert process.returncode == 0

        # As if `follow` had been killed in mid-reload.
        kill_in_mid_reload(url, tmp_path / ".model.ckptd")
        assert reload(url, tmp_path / "nowhere") == 500
        assert answer(url, 0.3) == (None, "timed out")
        with follow():
            assert answer(url) == 4
    assert set(answers) <= {9, 1, 4} and len(answers) > 3

    # Why shapes are compared first, and why a partial model is never resumed.
    assert call(url + PAUSE, {})[0] == 200
    paths = llama(tmp_path / "narrow", 5, words=40), tmp_path / "start", tmp_path / "start"
    assert [reload(url, path) for path in paths] == [500, 500, 200]
    assert call(f"{url}/resume", {})[0] == 200 and answer(url) == 4  # not 9
    assert call(url + PAUSE, {})[0] == 200 and reload(url, tmp_path / "nowhere") == 500
    assert call(f"{url}/resume", {})[0] == 200 and answer(url)[0] == 500


@pytest.mark.parametrize("root", ["acme/unseen", "only a config"])
def test_a_vllm_that_cannot_be_compared_needs_a_copy_of_its_model(tmp_path, root):
    start, home = llama(tmp_path / "start", 9), tmp_path / "home"
    if root == "only a config":
        (llama(root := tmp_path / "bare", 9) / "model.safetensors").unlink()
    new = LocalVersion("new", llama(home / "abc/new", 1))
    narrow = LocalVersion("narrow", llama(home / "def/narrow", 2, words=40))
    with Vllm(start, root=str(root)) as engine:
        with pytest.raises(Unfit, match="--engine-model"):
            vllm.Vllm(engine.url).prepare(new, None)
        with pytest.raises(Unfit, match="needs a restart"):
            vllm.Vllm(engine.url, start).prepare(narrow, None)
        assert engine.loads == []
        vllm.Vllm(engine.url, start).prepare(new, None)()
        assert answer(engine.url) == 1
    with pytest.raises(CkptdError, match="does not hold"):
        vllm.Vllm(engine.url, home)


def test_a_sleeping_vllm_is_reloaded_once_it_wakes_and_halts_no_group(run, tmp_path):
    link, start = tmp_path / "model", llama(tmp_path / "start", 9)
    run.client.wait(llama(run / "step-1", 1))
    with Vllm(start, root="acme/unseen") as engine:
        engine.on_metrics = None  # as with --disable-log-stats
        flags = ["--vllm", engine.url, "--engine-model", start, "--group", run.name]
        engine.on_sleep()
        with following(run.daemon.grpc, run.name, link, *flags) as (_, log):
            until(lambda: "asleep" in log.read_text())
            assert engine.loads == [] and engine.is_paused and not link.exists()
            engine.on_wake_up()
            until(lambda: answer(engine.url) == 1 and (tmp_path / ".model.ckptd/taken").exists())
            engine.on_sleep()
            run.client.wait(llama(run / "step-2", 2))
            until(lambda: log.read_text().count("asleep") == 2)
            assert len(engine.loads) == 1
            engine.on_wake_up()
            until(lambda: answer(engine.url) == 2)


def test_a_sleep_on_top_of_its_own_pause_is_still_a_sleep(tmp_path):
    with Vllm(llama(tmp_path / "start", 9)) as engine:
        kill_in_mid_reload(engine.url, home := tmp_path / "home")
        engine.on_sleep()
        (again := vllm.Vllm(engine.url)).revive(home, None)
        with pytest.raises(Asleep):
            again.prepare(LocalVersion("new", llama(home / "def/new", 1)), None)
        assert engine.loads == [] and engine.is_paused


def test_a_vllm_that_a_wrong_copy_has_spoilt_is_never_resumed(tmp_path):
    narrow = LocalVersion("narrow", llama(tmp_path / "home/abc/narrow", 1, words=40))
    with Vllm(llama(tmp_path / "start", 9), root="acme/unseen") as engine:
        with pytest.raises(CkptdError, match="stays paused"):
            vllm.Vllm(engine.url, llama(tmp_path / "wrong", 9, words=40)).prepare(narrow, None)()
        with pytest.raises(Unfit, match="Restart it"):
            vllm.Vllm(engine.url).revive(tmp_path / "home", None)
        assert engine.is_paused and engine.loads == [str(narrow.path), "acme/unseen"]


def test_a_hub_id_is_compared_through_this_hosts_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    start = llama(tmp_path / "models--acme--base/snapshots/f00d", 9)
    (start.parents[1] / "refs").mkdir()
    (start.parents[1] / "refs/main").write_text("f00d")
    headless = LocalVersion("headless", llama(tmp_path / "home/abc/headless", 1, without=[HEAD]))
    with Vllm(start, root="acme/base") as engine, pytest.raises(Unfit, match=f"lacks {HEAD}"):
        vllm.Vllm(engine.url).prepare(headless, None)


def test_a_vllm_with_an_api_key_and_no_labels_is_still_put_back(tmp_path):
    copy = LocalVersion("new", llama(tmp_path / "home/abc/new", 1))
    with Vllm(llama(tmp_path / "start", 9)) as engine:
        info = {"vllm_config": {"model_config": {"model": engine.root}}}
        engine.on_v1_models, engine.on_weight_info = lambda: (401, {}), None
        engine.on_server_info = lambda config_format: (200, info)
        engine.can_read = engine.root.__eq__
        with pytest.raises(CkptdError, match="earlier model again"):
            vllm.Vllm(engine.url).prepare(copy, None)()
        assert answer(engine.url) == 9


def test_a_stop_signal_waits_for_the_reload_and_a_failed_one_puts_the_link_back(run, tmp_path):
    link = tmp_path / "model"
    with (
        Vllm(llama(tmp_path / "start", 9)) as engine,
        following(run.daemon.grpc, run.name, link, "--vllm", engine.url) as (process, log),
    ):
        run.client.wait(llama(run / "step-1", 1))
        until(lambda: answer(engine.url) == 1)
        engine.can_read = lambda path: "step-2" not in path
        run.client.wait(llama(run / "step-2", 2))
        until(lambda: "Trying again" in log.read_text() and link.resolve().name == "step-1")
        assert answer(engine.url) == 1

        def stop(path):
            if "step-3" in path:
                process.terminate()
                until(lambda: "Stopping when" in log.read_text())

        engine.while_loading = stop
        run.client.wait(llama(run / "step-3", 3))
        assert process.wait(60) == 0 and answer(engine.url) == 3


def test_an_engine_restarts_from_the_link_and_gets_back_a_version_that_it_lost(run, tmp_path):
    link, start = tmp_path / "model", llama(tmp_path / "start", 9, words=40)
    run.client.wait(llama(run / "step-1", 1))
    with Vllm(llama(tmp_path / "other", 8)) as engine:
        url, port = engine.url, engine.server_port
    with following(run.daemon.grpc, run.name, link, "--vllm", url, "--group", run.name) as (_, log):
        until(link.exists)
        with Vllm(link, port=port) as engine:
            until(lambda: engine.label != "default")
            run.client.wait(llama(run / "step-2", 2, words=40))
            until(lambda: "needs a restart" in log.read_text())
            assert answer(url) == 1
        until(lambda: link.resolve().name == "step-2")
        with Vllm(link, port=port):
            until(lambda: (tmp_path / ".model.ckptd/taken").resolve().name == "step-2")
        with Vllm(start, port=port):
            until(lambda: answer(url) == 2)
