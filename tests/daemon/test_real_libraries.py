"""The real trainers beside a live daemon, and the real loaders as judges of its mirrors."""

import importlib.util

import pytest
import torch
from daemons import cli
from real_trainers import tiny_gpt, train

import ckptd

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("library", "leaf", "code"),
    [
        ("transformers", "checkpoint-{}", "missing_file"),
        ("lightning", "epoch=0-step={}.ckpt", "truncated"),
        ("dcp", "step-{}", "missing_file"),
    ],
)
@pytest.mark.slow
def test_a_run_is_watched_killed_and_resumed(serve, runs, tmp_path, library, leaf, code):
    if library != "dcp" and not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    run = serve("--stall-timeout", 5).run("a").create()
    for step in train(library, run.path, tmp_path, last=9, fatal=5):
        report = run.becomes(leaf.format(step), "valid")
        assert report.step == step and "load" in report.checks and run.failures() == {}
    assert not (run / leaf.format(1)).exists()
    assert run.becomes(leaf.format(5), "invalid").findings[0].code == code
    assert run.failures() == {code: 1} and run.metric("latest_checkpoint_valid") == 0

    fetched = run.client.fetch(run.name, tmp_path / "fetched")
    if library == "dcp":
        assert torch.equal(
            ckptd.load(fetched, select="model/weight"), torch.load(tmp_path / "weight-4")
        )
    assert list(train(library, tmp_path / "elsewhere", tmp_path, last=5, resume=fetched)) == [5]
    assert list(
        train(library, run.path, tmp_path, last=6, resume=cli("latest", run.path).stdout.strip())
    ) == [5, 6]
    run.becomes(leaf.format(6), "valid")
    assert run.failures() == {code: 1}


def fetch(run, leaf, tmp_path, format):
    report = run.becomes(leaf, "valid")
    assert report.format == format and "load" in report.checks
    return run.client.fetch(report.name, tmp_path / "fetched")


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_save_pretrained(run, tmp_path, shard_size):
    pytest.importorskip("transformers")
    (model := tiny_gpt()).save_pretrained(run / "model", max_shard_size=shard_size)
    assert same_weights(
        type(model).from_pretrained(fetch(run, "model", tmp_path, "pretrained")), model
    )


def test_peft_with_a_named_adapter(run, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_gpt(), peft.LoraConfig(target_modules=["c_attn"]))
    model.add_adapter("other", peft.LoraConfig(target_modules=["c_fc"]))
    model.save_pretrained(run / "lora")
    fetched = fetch(run, "lora", tmp_path, "peft")
    loaded = peft.PeftModel.from_pretrained(tiny_gpt(), fetched)
    loaded.load_adapter(fetched / "other", "other")
    assert all(
        torch.equal(t, loaded.state_dict()[key])
        for key, t in model.state_dict().items()
        if "lora" in key
    )


def test_a_diffusers_pipeline(run, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [8],
    }
    unet = diffusers.UNet2DModel(sample_size=8, norm_num_groups=2, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(
        run / "pipe", max_shard_size="10KB"
    )
    assert same_weights(
        diffusers.DDPMPipeline.from_pretrained(fetch(run, "pipe", tmp_path, "diffusers")).unet, unet
    )


def test_accelerate_save_state(run, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = torch.nn.Linear(4, 4)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    accelerator.save_state(run / "checkpoint_0")
    expected = model.weight.detach().clone()
    optimizer.step()
    accelerator.load_state(fetch(run, "checkpoint_0", tmp_path, "accelerate"))
    assert torch.equal(model.weight, expected)
