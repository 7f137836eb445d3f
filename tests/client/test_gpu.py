"""What needs a CUDA device. `make test-gpu` runs these."""

import asyncio
import os
import subprocess
import sys

import pytest
import torch
from directories import sliced
from saves import weights

import ckptd

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(512, 4096), torch.nn.Linear(4096, 512)).cuda()


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def test_a_cuda_training_loop_has_mirrors_that_open_with_the_gpu_hidden(run, tmp_path):
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    for step in (1, 2, 3):
        model(torch.randn(8, 512, device="cuda")).square().mean().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, run / f"step-{step}.pt")
        report = run.client.wait(run / f"step-{step}.pt")
        assert report.status == "valid" and "cuda:0" in report.devices
    script = "import sys, torch; torch.save(torch.load(sys.argv[1])['model'], sys.argv[2])"
    paths = run.client.fetch(run.name, tmp_path / "got"), tmp_path / "again"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script, *paths], env=hidden, check=True)
    assert same(torch.load(paths[1], "cuda"), model.state_dict())
    original = run.client.load(run.name, device="original")
    assert same(original["model"], model.state_dict())
    assert original["optimizer"]["state"][0]["step"].device.type == "cpu"


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_slices_land_on_the_gpu(run, local, dtype):
    run.client.wait(sliced(run / "a", state := weights(rows=50_000), axis=-1))
    loaded = ckptd.Client(run.daemon.grpc, local=local).load(run.name, device="cuda", dtype=dtype)
    assert same(loaded, {key: tensor.to("cuda", dtype) for key, tensor in state.items()})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA device")
def test_loading_onto_gpu_1_makes_no_context_on_gpu_0(run):
    run.client.wait(sliced(run / "a", weights(rows=50_000), axis=-1))
    script = (
        "import sys, ckptd, torch;"
        "ckptd.Client(sys.argv[1], local=False).load(sys.argv[2], device='cuda:1');"
        "assert [torch._C._cuda_hasPrimaryContext(n) for n in (0, 1)] == [False, True]"
    )
    subprocess.run([sys.executable, "-c", script, run.daemon.grpc, run.name], check=True)


@pytest.mark.parametrize("low_memory", [False, True])
def test_load_into_a_model_on_the_gpu(run, low_memory):
    torch.save(state := new_model().state_dict(), run / "a.pt")
    run.client.load_into(
        model := new_model(), run.client.wait(run / "a.pt").name, low_memory=low_memory
    )
    assert same(model.state_dict(), state)


def test_the_asyncio_client_uses_its_callers_device_and_stream(run):
    torch.save(state := new_model().cpu().state_dict(), run / "a.pt")
    name, last = run.client.wait(run / "a.pt").name, torch.cuda.device_count() - 1

    async def main():
        async with ckptd.AsyncClient(run.daemon.grpc) as client:
            with torch.cuda.device(last), torch.cuda.stream(side := torch.cuda.Stream()):
                streams, model = [], new_model()
                model.register_load_state_dict_post_hook(
                    lambda *_: streams.append(torch.cuda.current_stream())
                )
                await client.load_into(model, name)
                loaded = await client.load(name, device="cuda")
                assert {tensor.device.index for tensor in loaded.values()} == {last}
                assert streams == [side] and same(loaded, model.state_dict())
                assert same({key: tensor.cpu() for key, tensor in loaded.items()}, state)

    asyncio.run(main())


def test_too_little_free_memory_is_refused_before_the_transfer(run):
    torch.save({"w": torch.ones(256 << 20)}, run / "a.pt")
    run.client.wait(run / "a.pt")
    torch.cuda.empty_cache()
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - (512 << 20), dtype=torch.uint8, device="cuda"
    )
    with pytest.raises(ckptd.CkptdError, match=r"needs 1\.0 GiB on cuda:0"):
        run.client.load(run.name, device="cuda")
    del ballast


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_save_takes_the_state_in_order_with_the_callers_stream(tmp_path, name):
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    state = {device: torch.zeros(1 << 24, device=device) for device in devices}
    for device in devices:
        torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        for tensor in state.values():
            tensor += 1
        landing = ckptd.save(state, tmp_path / name)
        for tensor in state.values():
            tensor += 1
    loaded = ckptd.load(landing.result()) if "safe" in name else torch.load(landing.result())
    assert all(tensor.unique().tolist() == [1] for tensor in loaded.values())
    assert "safe" in name or [str(tensor.device) for tensor in loaded.values()] == devices
    buffers = ckptd.saving.saver._saver._helper.buffers._all
    assert any(torch.frombuffer(each.view, dtype=torch.uint8).is_pinned() for each in buffers)
