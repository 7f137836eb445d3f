"""`follow --adapter`, against a stand-in and, with `make test-vllm`, against a real vLLM."""

import os
from functools import partial

import pytest
from daemons import cli, following, until
from inference_servers import LoraVllm, Vllm, real_vllm
from language_models import answer, call, llama, lora, steerable_llama, traffic
from services import free_ports

from ckptd.client.following.commands import LocalVersion
from ckptd.client.following.engines import Asleep, Unfit
from ckptd.client.following.folder import VersionFolder
from ckptd.client.following.vllm_adapter import VllmAdapter
from ckptd.types.errors import Denied

STAND_IN = pytest.param("stand-in", marks=pytest.mark.slow)
REAL = pytest.param("real", marks=[pytest.mark.vllm, pytest.mark.timeout(1800)])


@pytest.fixture
def base(tmp_path):
    return steerable_llama(tmp_path / "base")


@pytest.fixture
def copy(tmp_path):
    home = tmp_path / ".link.ckptd"
    return lambda n, **change: LocalVersion("a", lora(home / f"v{n}/a", n, **change))


@pytest.mark.parametrize("kind", [STAND_IN, REAL])
def test_each_version_is_served_under_the_name_whatever_befalls_it(kind, base, run, tmp_path):
    """One test, because a real vLLM takes minutes to start."""

    def engine():
        if kind == "stand-in":
            return LoraVllm(base, port)
        flags = "--enable-lora", "--dtype", "bfloat16", "--max-num-seqs", "2"
        return real_vllm(os.environ["VLLM_PYTHON"], base, tmp_path, *flags, port=port)

    def publish(step, **change):
        saved = run.client.wait(lora(run / f"step-{step}", step, **change))
        if saved.status == "suspect":  # each is far from the one before
            run.client.accept(saved.name)
        return run.client.tag(saved.name, "prod")

    (port,), link = free_ports(1), tmp_path / "adapter"
    tuned = partial(answer, url := f"http://127.0.0.1:{port}", model="tuned")
    flags = ["--vllm", url, "--adapter", "tuned", "--group", run.name]
    flags += ["--gate", 'test "${CKPTD_NAME##*-}" != 3']
    with following(run.daemon.grpc, f"{run.name}@prod", link, *flags) as (_, log):
        with engine():
            assert tuned()[0] == 404
            publish(1)
            until(lambda: tuned() == 1)
            with traffic(url, model="tuned") as (answers,):
                publish(2)
                until(lambda: tuned() == 2)
                refused = {"--gate": {}, "max_lora_rank": {"rank": 32}, "[32, 32]": {"width": 32}}
                for step, (words, change) in enumerate(refused.items(), 3):
                    publish(step, **change)
                    until(lambda words=words: words in log.read_text())
                    assert tuned() == 2 and link.resolve().name == "step-2"
                run.client.tag(f"{run.name}/step-2", "prod")
                last = publish(6)
                until(lambda: tuned() == 6)
                run.client.reject(last.name)
                until(lambda: tuned() == 2)
            assert set(answers) <= {1, 2, 6} and len(answers) > 3
            assert answer(url) == 0
        with engine():
            until(lambda: tuned() == 2)
            # Why shapes are compared first.
            narrow = {"lora_name": "narrow", "lora_path": str(run / "step-5")}
            assert call(f"{url}/v1/load_lora_adapter", narrow)[0] == 200


@pytest.mark.slow
def test_a_version_of_the_other_kind_is_named_as_such(base, run, tmp_path):
    run.client.wait(lora(run / "lora", 1))
    run.client.wait(llama(run / "full", 1))
    with LoraVllm(base) as engine:

        def follow(name, *flags):
            where = f"{run.name}/{name}", tmp_path / name, "--server", run.daemon.grpc
            return cli("follow", *where, "--once", "--vllm", engine.url, *flags)

        assert "is an adapter, not a whole model. Serve it with" in follow("lora").stderr
        assert "without --adapter" in follow("full", "--adapter", "a").stderr
        assert engine.loads == [] and not (tmp_path / "lora").exists()
        assert follow("lora", "--adapter", "a", "--to", "pretrained").returncode == 0
        assert answer(engine.url, model="a") == 1
    result = cli("follow", run.name, tmp_path / "a", "--server", run.daemon.grpc, "--adapter", "a")
    assert result.returncode == 2 and "--adapter needs --vllm" in result.stderr


def test_what_the_engine_lacks_is_named(base, copy):
    first = copy(1)
    with Vllm(base) as engine, pytest.raises(Denied, match="--enable-lora"):
        VllmAdapter(engine.url, "a").prepare(first, None)()
    with LoraVllm(base, api_key="key") as engine:
        with pytest.raises(Denied, match="--vllm-api-key-file"):
            VllmAdapter(engine.url, "a").prepare(first, None)
        with pytest.raises(Denied, match="name of vLLM's base model"):
            VllmAdapter(engine.url, str(base), api_key="key").prepare(first, None)
        adapter = VllmAdapter(engine.url, "a", api_key="key")
        with pytest.raises(Unfit, match=r"layers\.1\.mlp.*which the engine's model lacks"):
            adapter.prepare(copy(2, layer=1), None)
        engine.on_sleep()
        with pytest.raises(Asleep):
            adapter.prepare(first, None)
        assert engine.loads == []


def test_a_restart_gets_the_adapter_back_and_a_replaced_one_outlasts_its_requests(base, copy):
    first, second = copy(1), copy(2)
    folder = VersionFolder(str(first.path.parents[2] / "link"))
    with LoraVllm(base) as engine:
        adapter = VllmAdapter(engine.url, "a")
        adapter.revive(folder.home, first)
        adapter.catch_up(first)
        assert answer(engine.url, model="a") == 1 and len(engine.loads) == 1
        adapter.prepare(second, first)()
        assert answer(engine.url, model="a") == 2
    folder.make_room_for(second, may_go_back=True)
    assert first.path.exists()
    for path in first.path.parent.iterdir():
        os.utime(path, (0, 0))
    folder.make_room_for(second, may_go_back=True)
    assert not first.path.exists()
