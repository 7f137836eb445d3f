"""`Client.load`, `load_into` and `fetch --select`."""

import asyncio
import copy
import gc
import threading
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from daemons import cli
from directories import distributed, sharded, sliced, trainer
from hypothesis import given
from hypothesis import strategies as st
from loaders import assert_same
from old_writers import save_big_endian, save_t7, save_tar
from saves import FORMATS, diverged, save, weights
from servers import Relay

import ckptd
from ckptd.client import transfer
from ckptd.client.loading import load
from ckptd.client.loading.placement import copy_flat

MIB = 1 << 20
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["local", "network"])
def client(request, run):
    with ckptd.Client(run.daemon.grpc, local=request.param == "local") as client:
        yield client


def large():
    return weights(rows=5000)


WRITERS = {
    **{
        format: lambda top, f=format: save(large(), top / "a.pt", f, "cuda:0") for format in FORMATS
    },
    "tar": lambda top: save_tar(large(), top / "a.pt"),
    "t7": lambda top: save_t7(weights(), top / "a.t7"),
    "t7-ascii": lambda top: save_t7(weights(), top / "a.t7", ascii=True),
    "big-endian": lambda top: save_big_endian(large(), top / "a.pt", declared=True),
    "sharded": lambda top: sharded(top / "a"),
    "trainer": lambda top: trainer(top / "checkpoint-1"),
    "dcp": lambda top: distributed(top / "a"),
    "rows": lambda top: sliced(top / "a", large(), axis=0),
    "columns": lambda top: sliced(top / "a", large(), axis=-1),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_and_layout(run, client, kind):
    client.wait(path := WRITERS[kind](run.path))
    assert_same(client.load(run.name), ckptd.load(path))
    if kind not in ("trainer", "dcp"):
        halved = {key: tensor.bfloat16() for key, tensor in ckptd.load(path).items()}
        assert_same(dict(client.load(run.name, dtype=torch.bfloat16)), halved)


def test_views_odd_tensors_and_plain_values(run, client):
    flat, loop = torch.randn(MIB // 2), [1.5, float("inf"), 1 << 70, b"\0", "\ud800", (None, True)]
    state = {
        "a": flat[:4096].view(64, 64).t(),
        "b": flat[7::3],
        "parameter": torch.nn.Parameter(flat),
        "sparse": torch.eye(3).to_sparse(),
        "quantized": torch.quantize_per_channel(
            torch.ones(2, 2), torch.ones(2) / 3, torch.zeros(2).long(), 0, torch.qint8
        ),
        "empty": torch.empty(0, 3),
        "count": torch.tensor(3),
        (1, 2): loop,
    }
    loop.append(loop)
    client.wait(save(state, run / "a.pt"))
    assert_same(client.load(run.name), state)
    cast = client.load(run.name, dtype="fp16")
    assert cast["a"].untyped_storage().data_ptr() == cast["b"].untyped_storage().data_ptr()
    assert torch.equal(cast["a"], state["a"].half()) and cast["count"].dtype == torch.int64
    assert_same(cast["quantized"], state["quantized"])


def test_only_the_selected_bytes_cross_the_wire(run):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    state = {"optimizer": optimizer.state_dict(), "model": model.state_dict()}
    run.client.wait(save(state, run / "a.pt"))
    with Relay(run.daemon.grpc) as relay, ckptd.Client(relay.address, local=False) as client:
        assert_same(client.load(run.name, select="model"), model.state_dict())
    assert 1 < relay.passed / sum(p.nbytes for p in model.parameters()) < 1.02


def test_on_the_daemons_host_the_mirror_is_mapped_and_stays_as_it_is(run):
    version = run.client.wait(save(large() | {"mapped": torch.ones(1)}, run / "a.pt")).version
    with ckptd.Client(run.daemon.grpc) as client:
        state = client.load(run.name)
        with open("/proc/self/maps") as maps:
            assert version in maps.read()
        state["fc.weight"].zero_()
        assert_same(
            client.load(run.name, select="fc"), {k[3:]: v for k, v in large().items() if "fc" in k}
        )
    del state
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert version not in maps.read()


def test_devices(run, client, monkeypatch):
    client.wait(save(large(), run / "a.pt", device="cuda:7"))
    for device in ({"cuda:7": "cpu"}, {"cuda": torch.device("cpu")}):
        assert_same(client.load(run.name, device=device), large())
    served = run.daemon.metric("served_bytes_total")
    for device in ("original", "cuda:99", {"cuda:0": "cpu"}, "nonsense", "meta"):
        with pytest.raises(ckptd.CkptdError, match="cannot be used here"):
            client.load(run.name, device=device)
    monkeypatch.setattr(load, "free_bytes", lambda device: MIB)
    with pytest.raises(ckptd.CkptdError, match=r"needs 2\.6 MiB on cpu, which has 1\.0 MiB free"):
        client.load(run.name)
    assert run.daemon.metric("served_bytes_total") == served


def test_what_cannot_be_given_is_explained(run):
    with pytest.raises(ckptd.NoMatch, match=r"a\.pt, which is suspect \(non_finite\)"):
        run.client.load(run.client.wait(save(diverged(), run / "a.pt")).name)
    run.client.wait(save({"w": torch.full((3,), 1e6)}, run / "a.pt"))
    with pytest.raises(ckptd.NoMatch, match="The top holds w"):
        run.client.load(run.name, select="model")
    with pytest.raises(ckptd.CkptdError, match="reaches only 65504"):
        run.client.load(run.name, dtype=torch.float16)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_any_run_of_elements_lands_in_any_view(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    target = torch.zeros([size + 1 for size in shape])[tuple(slice(1, None) for _ in shape)]
    target, expected = target.permute(order), torch.zeros(target.numel())
    start = data.draw(st.integers(0, len(expected) - 1))
    source = torch.arange(1.0, data.draw(st.integers(1, len(expected) - start)) + 1)
    copy_flat(target, start, source)
    expected[start : start + len(source)] = source
    assert torch.equal(target.reshape(-1), expected)


class Tied(torch.nn.Module):
    def __init__(self, rows=3000):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(rows, 256), torch.nn.Linear(256, rows)
        self.conv = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.norm, self.head.weight = torch.nn.BatchNorm1d(4), self.embed.weight


def equal(model, state):
    ours = model.state_dict().values()
    return all(torch.equal(a, b.to(a.dtype)) for a, b in zip(ours, state.values(), strict=True))


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_into_a_wrapped_model_with_tied_weights(run, client, low_memory, dtype):
    state, model = Tied().state_dict(), torch.nn.ModuleDict({"_orig_mod": Tied().to(dtype)})
    saved = {f"module.{key}": tensor for key, tensor in state.items() if key != "head.weight"}
    version = client.wait(save({"model": saved, "step": 1}, run / "a.pt")).version
    addresses = [p.data_ptr() for p in model.parameters()]
    report = client.load_into(model, run.name, select="model", low_memory=low_memory)
    assert equal(model, state) and report.version == version
    assert addresses == [p.data_ptr() for p in model.parameters()]


@pytest.mark.parametrize("low_memory", [False, True])
def test_load_into_from_slices(run, low_memory):
    state, model = Tied().state_dict(), Tied()
    run.client.wait(sliced(run / "a", state, axis=-1))
    run.client.load_into(model, run.name, low_memory=low_memory)
    assert equal(model, state)


def test_load_into_a_scripted_module(run):
    trained, model = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2))
    run.client.wait(save(trained.state_dict(), run / "a.pt"))
    run.client.load_into(scripted := torch.jit.script(model), run.name)
    assert equal(scripted, trained.state_dict())


def test_a_checkpoint_that_does_not_fit_touches_nothing(run):
    model, other = Tied(), Tied().state_dict()
    before = copy.deepcopy(model.state_dict())
    for state, why in [
        ({"model": other}, "Try select='model'"),
        (Tied(rows=5).state_dict(), r"embed.weight is \[5, 256\] in the checkpoint"),
        (other | {"extra": torch.ones(1)}, "the model lacks extra"),
        (other | {"head.weight": torch.zeros(3000, 256)}, "ties embed.weight to head.weight"),
        ({k: v for k, v in other.items() if k != "head.bias"}, "lacks head.bias"),
    ]:
        run.client.reject(run.name) if run.ls() else None
        run.client.wait(save(state, run / "a.pt"))
        with pytest.raises(ckptd.Mismatch, match=why):
            run.client.load_into(model, run.name)
        assert equal(model, before)
    run.client.load_into(model, run.name, strict=False)
    assert equal(model, other | {"head.bias": before["head.bias"]})


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_wrong_byte_in_transit_never_reaches_a_model(run, low_memory):
    state, model = Tied().state_dict(), Tied()
    run.client.wait(save(state, run / "a.pt"))
    with Relay(run.daemon.grpc, flip_at=MIB) as relay:
        ckptd.Client(relay.address, local=False).load_into(model, run.name, low_memory=low_memory)
    assert equal(model, state) and relay.flip_at is None


def test_a_chunk_that_lands_wrong_in_a_new_tensor_is_read_again(run, monkeypatch):
    def damaged(self, batch, data, sender, *, is_home=False):
        if is_home and not hit:
            hit.append(batch[0])
            data[7] ^= 1
        accept(self, batch, data, sender, is_home=is_home)

    model, accept = torch.nn.Linear(2048, 4096), transfer._Transfer._accept
    state = {"weight": torch.randn(4096, 2048), "bias": torch.randn(4096)}
    name = run.client.wait(save(state, run / "a.pt")).name
    monkeypatch.setattr(transfer._Transfer, "_accept", damaged)
    with ckptd.Client(run.daemon.grpc, local=False) as client:
        hit = []
        client.load_into(model, name, low_memory=True)
        assert not hit  # a live model is given only what has been checked
        assert_same(client.load(name), state)
        assert hit


def test_a_transfer_that_fails_leaves_the_model_unchanged(run, monkeypatch):
    monkeypatch.setattr(transfer, "_PATIENCE_SECONDS", 0)
    before = copy.deepcopy((model := Tied()).state_dict())
    run.client.wait(save(Tied().state_dict(), run / "a.pt"))
    with Relay(run.daemon.grpc, die_at=2 * MIB) as relay, pytest.raises(ckptd.Unavailable):
        ckptd.Client(relay.address, local=False).load_into(model, run.name)
    assert equal(model, before)


@pytest.mark.parametrize("flags", [[], ["--no-local"]])
def test_fetch_a_part_as_safetensors(run, tmp_path, flags):
    run.client.wait(distributed(run / "a", state={"model": large() | {"n": 1}, "other": weights()}))
    flags = [*flags, "--select", "model", "--to", "safetensors", "--server", run.daemon.grpc]
    result = cli("fetch", run.name, tmp_path / "got", *flags)
    assert result.returncode == 0 and "n: 1" in result.stderr
    assert_same(safetensors.torch.load_file(tmp_path / "got"), large(), ordered=False)
    run.client.fetch(run.name, tmp_path / "got", select="other", dtype="bf16")
    assert torch.load(tmp_path / "got")["fc.bias"].dtype == torch.bfloat16
    assert [path.name for path in tmp_path.iterdir()] == ["got"]


def test_the_asyncio_client(run, tmp_path):
    async def main():
        async with ckptd.AsyncClient(run.daemon.grpc, local=False) as client:
            reports = client.watch(run.name)
            first = asyncio.ensure_future(anext(reports))
            state, model = Tied().state_dict(), Tied()
            version = (await client.wait(save(state, run / "a.pt"))).version
            assert (await first).version == (await client.ls(run.name))[0].version == version
            loaded, path, _ = await asyncio.gather(
                client.load(run.name),
                client.fetch(run.name, tmp_path / "got"),
                client.load_into(model, run.name),
            )
            assert all(equal(model, each) for each in (state, loaded, torch.load(path)))
            for call in (anext(reports), client.wait(run / "never.pt", timeout=1000)):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.1)

    asyncio.run(main())


def test_the_asyncio_client_loads_with_its_callers_device_and_streams(run, monkeypatch):
    class Cuda(threading.local):
        """What CUDA keeps for each thread, on a host with three devices."""

        def __init__(self):
            self.device, self.streams, self.selected = 0, {}, set()

        def set_device(self, device):
            self.device = device
            self.selected.add(device)

        def set_stream(self, stream):
            self.set_device(stream.device)
            self.streams[stream.device] = stream

    def default(device):
        return SimpleNamespace(device=device, id=0)

    cuda, seen, side = Cuda(), [], SimpleNamespace(device=2, id=7)
    for name, function in {
        "is_initialized": lambda: True,
        "device_count": lambda: 3,
        "current_device": lambda: cuda.device,
        "default_stream": default,
        "current_stream": lambda device: cuda.streams.get(device, default(device)),
        "set_device": cuda.set_device,
        "set_stream": cuda.set_stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(ckptd.Client, "_with_version", lambda *_, **__: seen.append({**vars(cuda)}))

    async def main():
        client = ckptd.AsyncClient(run.daemon.grpc)
        cuda.set_stream(side)
        cuda.set_device(1)
        calls = client.load("a"), client.load_into(torch.nn.Identity(), "a")
        cuda.__init__()  # the caller has moved on before they start
        await asyncio.gather(*calls)

    asyncio.run(main())
    assert seen == [{"device": 1, "streams": {2: side}, "selected": {1, 2}}] * 2


def test_the_asyncio_client_finds_its_files_from_another_directory(run, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("s3cret")
    monkeypatch.chdir(tmp_path)
    client = ckptd.AsyncClient(run.daemon.grpc, token_file="token")
    monkeypatch.chdir(run.path)
    assert asyncio.run(client.ls(run.name)) == []


def test_load_into_refuses_to_overflow_or_to_update_only_copies(run):
    run.client.wait(save({"weight": torch.full((2, 2), 1e6), "bias": torch.ones(2)}, run / "a.pt"))
    before = copy.deepcopy((model := torch.nn.Linear(2, 2).half()).state_dict())
    with pytest.raises(ckptd.CkptdError, match="reaches only 65504"):
        run.client.load_into(model, run.name)
    assert equal(model, before)
    model.float().register_state_dict_post_hook(
        lambda _, state, *__: state.update(copy.deepcopy(dict(state)))
    )
    with pytest.raises(ckptd.Mismatch, match="copies"):
        run.client.load_into(model, run.name, low_memory=True)
