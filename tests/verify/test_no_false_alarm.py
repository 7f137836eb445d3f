"""Healthy models and real training, none of which may raise an alarm."""

import copy
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from courses import verdicts, write
from torch import nn
from torch.nn.utils import prune

import ckptd

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PUBLISHED = """
    sentence-transformers/all-MiniLM-L6-v2 distilbert/distilgpt2 distilbert/distilbert-base-uncased
    google-t5/t5-small google/flan-t5-small HuggingFaceTB/SmolLM2-135M-Instruct
    timm/resnet18.a1_in1k microsoft/resnet-50 facebook/dinov2-small facebook/detr-resnet-50
    openai/whisper-tiny facebook/wav2vec2-base-960h
""".split()  # noqa: SIM905
SAVES_AT = (0, 1, 2, 10, 20, 40, 60, 80, 100, 120, 200)
WRONG_WEIGHTS = {"config_mismatch", "zeroed", "outlier", "non_finite", "untrained"}


@pytest.mark.timeout(3600)
def test_every_architecture(tmp_path, monkeypatch):
    import architectures  # here, or each run of the tests would pay for it

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    classes, built, alarms = architectures.classes(), 0, {}
    for name, kind in classes.items():
        if architectures.save_small(name, kind, tmp_path / name):
            built += 1
            for item in ckptd.check(tmp_path / name).findings:
                if item.code in WRONG_WEIGHTS and item.severity != "note":
                    alarms[name] = item.message
        shutil.rmtree(tmp_path / name, ignore_errors=True)
    print(f"{built} of {len(classes)} were built")
    assert alarms == {} and built > 0.85 * len(classes)


@pytest.mark.skipif("PUBLISHED_MODELS" not in os.environ, reason="PUBLISHED_MODELS names no folder")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(name):
    folder = Path(os.environ["PUBLISHED_MODELS"], name.partition("/")[2])
    if not folder.exists():
        files = ["config.json", "model.safetensors"]
        huggingface_hub.snapshot_download(name, local_dir=folder, allow_patterns=files)
    report = ckptd.check(folder)
    assert report.status == "valid", report.findings


class Language(nn.Module):
    """Learns to count, with a value head that starts near zero."""

    def __init__(self, lora=False):
        super().__init__()
        sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16}
        self.lm = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        if lora:
            import peft  # here, or each run of the tests would pay for it

            self.lm = peft.get_peft_model(self.lm, peft.LoraConfig(r=4))
        self.v_head = nn.Linear(32, 1)
        nn.init.normal_(self.v_head.weight, std=1e-5)

    def loss(self):
        tokens = (torch.randint(64, (8, 1)) + torch.arange(16)) % 64
        out = self.lm(input_ids=tokens, labels=tokens, output_hidden_states=True)
        return out.loss + (self.v_head(out.hidden_states[-1])[..., 0] - tokens / 8).square().mean()


class Images(nn.Sequential):
    def __init__(self):
        convolutions = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)]
        super().__init__(*convolutions, nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(256, 3))

    def loss(self):
        images = torch.randn(16, 3, 8, 8) * 50
        return nn.functional.cross_entropy(self(images), images.mean((2, 3)).argmax(1))


def adam(rate):
    return lambda parameters: torch.optim.AdamW(parameters, rate)


RECIPES = {
    "warm-up": {"warm_up": 100, "optimizer": adam(1e-2)},
    "high rate": {"optimizer": adam(3e-2)},
    "very high rate": {"optimizer": adam(0.1), "warm_up": 40},
    "pruning": {"prune_at": (50, 90)},
    "unfreezing": {"unfreeze_at": 50},
    "EMA": {"ema": True, "optimizer": adam(1e-2)},
    "LoRA": {"build": lambda: Language(lora=True), "warm_up": 100, "optimizer": adam(3e-2)},
    "SGD": {"build": Images, "optimizer": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)},
    "RMSprop": {"build": Images, "optimizer": lambda p: torch.optim.RMSprop(p, 1e-2)},
}


def train(build=Language, optimizer=None, warm_up=0, prune_at=(), unfreeze_at=None, ema=False):
    torch.manual_seed(0)
    model, optimizer = build(), optimizer or adam(3e-3)
    average = torch.optim.swa_utils.AveragedModel(model) if ema else None
    stepper = optimizer((model.v_head if unfreeze_at else model).parameters())
    rate = stepper.defaults["lr"]
    for step in range(SAVES_AT[-1] + 1):
        if step in SAVES_AT:
            parts = {"model": model, "optimizer": stepper, "ema": average}
            yield copy.deepcopy({"step": step} | {k: p.state_dict() for k, p in parts.items() if p})
        if step == unfreeze_at:
            stepper = optimizer(model.parameters())
        for block in model.lm.transformer.h if step in prune_at else ():
            for layer in (block.mlp.c_fc, block.mlp.c_proj, block.attn.c_attn):
                prune.l1_unstructured(layer, "weight", 0.95)
                prune.remove(layer, "weight")
        stepper.param_groups[0]["lr"] = rate * min(1, step / warm_up) if warm_up else rate
        stepper.zero_grad()
        model.loss().backward()
        stepper.step()
        if average:
            average.update_parameters(model)


@pytest.mark.parametrize("recipe", RECIPES)
def test_real_training(tmp_path, recipe):
    states = list(train(**RECIPES[recipe]))
    for name, kept in (("all", states), ("few", states[::5]), ("ends", [states[0], states[-1]])):
        write(tmp_path / name, kept)
        assert verdicts(tmp_path / name) == [""] * len(kept), name
