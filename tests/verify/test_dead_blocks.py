"""Trained weights have no dead blocks, and the zeros that healthy ones have are no alarm."""

import directories
import pytest
import torch
from saves import codes, only, save
from torch import nn

import ckptd

SHAPES = {
    "attn.q_proj.weight": (32, 32),
    "attn.o_proj.weight": (32, 32),
    "attn.qkv.lora_B.weight": (96, 4),
    "attn.q_proj.lora_A.weight": (8, 32),
    "attn.q_proj.lora_B.weight": (32, 8),
    "mlp.up.weight": (64, 32),
    "mlp.down.weight": (32, 64),
    "experts.0.up.weight": (64, 32),
    "experts.0.down.weight": (32, 64),
    "zero_convs.0.weight": (32, 32),
    "zero_convs.1.weight": (32, 32),
}


def judged(tmp_path, names, rows=slice(None), step=100, format="torch-zip"):
    """Judge a model whose matrices with any of these in their names are zero in those rows."""
    shapes = {f"layers.{n}.{key}": shape for n in range(2) for key, shape in SHAPES.items()}
    shapes |= dict.fromkeys(["embed.weight", "lm_head.weight", "pos_embed.weight"], (128, 32))
    state = {key: torch.randn(shape) for key, shape in shapes.items()}
    for key, tensor in state.items():
        if any(name in key for name in names):
            tensor[rows(len(tensor)) if callable(rows) else rows] = 0
    suffix = "safetensors" if format == "safetensors" else "pt"
    return ckptd.check(save(state, tmp_path / f"step-{step}.{suffix}", format))


def all_but(rank, ranks):
    return lambda rows: torch.arange(rows) // -(-rows // ranks) != rank


@pytest.mark.parametrize("format", ["torch-zip", "safetensors"])
@pytest.mark.parametrize(
    ("names", "rank", "ranks"), [(["lora_B"], 0, 8), (["mlp", "proj.weight", "zero_"], 2, 3)]
)
def test_only_one_ranks_rows_were_saved(tmp_path, names, rank, ranks, format):
    report = judged(tmp_path, names, all_but(rank, ranks), format=format)
    assert report.status == "suspect"
    assert f"part {rank + 1} of {ranks}" in only(report, "zeroed").message


def test_only_one_ranks_slices_are_not_zero(tmp_path):
    state = {f"{n}.weight": torch.randn(16, 16) for n in range(2)}
    assert ckptd.check(directories.sliced(tmp_path / "whole", state, 1)).status == "valid"
    for tensor in state.values():
        tensor[:, 8:] = 0
    assert only(ckptd.check(directories.sliced(tmp_path / "cut", state, 1)), "zeroed")


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["embed", "lm_head"], all_but(0, 2)),  # a padded vocabulary, and unseen positions
        (["lora_A"], all_but(0, 2)),  # a padded rank
        (["qkv"], all_but(2, 3)),  # only the values are adapted
        (["q_proj.weight"], all_but(1, 2)),  # the same heads were pruned in each layer
        (["mlp", "proj"], slice(-3, None)),  # a padded width
        (["mlp", "proj"], slice(None, None, 2)),  # pruning
    ],
)
def test_padded_and_pruned_rows_are_healthy(tmp_path, names, rows):
    assert judged(tmp_path, names, rows).status == "valid"


@pytest.mark.parametrize("module", ["layers.1", "layers.0.attn", "layers.0.mlp"])
def test_a_whole_module_is_zero(tmp_path, module):
    report = judged(tmp_path, [module])
    assert report.status == "suspect"
    assert any(f"of '{module}" in item.message for item in report.findings)


@pytest.mark.parametrize(
    "names", [["o_proj", "mlp.down"], ["experts"], ["zero_"], ["0.attn.q_proj.lora_B"]]
)
def test_layers_that_start_at_zero_and_were_not_reached_get_a_note(tmp_path, names):
    assert only(judged(tmp_path, names), "untrained").severity == "note"
    assert not codes(judged(tmp_path, names, step=1)) & {"untrained", "zeroed"}


@pytest.mark.parametrize(("rate", "status"), [(1e-3, "suspect"), (0.0, "valid")])
def test_a_zero_weight_whose_optimizer_has_had_gradients(tmp_path, rate, status):
    """A rate of 0 is one way to freeze a layer."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": rate}]
    adam = torch.optim.Adam(groups)
    for _ in range(3):
        model(torch.randn(4, 8)).square().mean().backward()
        adam.step()
    nn.init.zeros_(model[1].weight)
    state = {"model": model.state_dict(), "optimizer": adam.state_dict()}
    assert ckptd.check(save(state, tmp_path / "last.pt")).status == status
