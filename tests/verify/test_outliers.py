"""Finite numbers that no training gives, Inf in a first save, and adapters that learned nothing."""

import random

import numpy as np
import pytest
import torch
from saves import FORMATS, only, save, weights

import ckptd
from ckptd.layouts.opening import open_save
from ckptd.layouts.survey import Surveyor
from ckptd.verify import samples

INF = float("inf")


def matrix(dtype=torch.float32, rows=64):
    return (torch.randn(rows, 128, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)


def flip_top_exponent_bit(tensor, index):
    bits = 8 * tensor.element_size()
    tensor.view(-1).view(getattr(torch, f"int{bits}"))[index] ^= 1 << (bits - 2)
    return tensor


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rows", [8, 9000], ids=["shares a chunk", "has several"])
def test_a_flipped_bit(tmp_path, format, dtype, rows):
    weight = matrix(dtype, rows)
    weight[-1, -1] = -0.03
    state = {"a.weight": matrix(dtype, 4), "b.weight": flip_top_exponent_bit(weight, -1)}
    report = ckptd.check(save(state, tmp_path / "a.pt", format))
    finding = only(report, "outlier")
    assert (report.status, finding.tensor) == ("suspect", "b.weight")
    assert f"1 value far beyond the rest: {float(weight[-1, -1]):.3g}" in finding.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nine_in_ten_random_flips_are_caught(tmp_path, dtype):
    torch.manual_seed(0)
    state, chance = (
        torch.nn.TransformerEncoderLayer(32, 2, 64).to(dtype).state_dict(),
        random.Random(0),
    )
    caught = 0
    for key in chance.choices(list(state), [t.numel() for t in state.values()], k=100):
        flipped = flip_top_exponent_bit(state[key].clone(), chance.randrange(state[key].numel()))
        caught += ckptd.check(save(state | {key: flipped}, tmp_path / "a.pt")).status == "suspect"
    assert caught >= 90


def test_only_the_view_that_holds_an_outlier_is_named(tmp_path):
    flat = matrix()
    flat[40, 3] = flat[63, 0] = 1e30
    state = {"a.weight": flat[:32], "b.weight": flat[32:60].t()}
    assert only(ckptd.check(save(state, tmp_path / "a.pt")), "outlier").tensor == "b.weight"


def test_a_weight_that_is_huge_throughout(tmp_path):
    report = ckptd.check(save({"fc.weight": matrix() * 1e20}, tmp_path / "a.pt"))
    assert "as large as" in only(report, "outlier").message


def with_one(value, tensor):
    tensor.view(-1)[5] = value
    return tensor


HEALTHY = {
    "attn.bias": torch.full((16, 16), torch.finfo(torch.float32).min).triu(1),
    "alibi.bias": matrix() + torch.full((64, 128), -INF).triu(1),
    "head.bias": with_one(-1e9, matrix()[0]),
    "banned.bias": with_one(-INF, matrix()[0]),
    "attn.mask": with_one(-3.3e30, matrix()),
    "bn.running_var": with_one(5e4, torch.ones(64)),
    "shared.weight": with_one(800, matrix() * 1000),
    "sparse.weight": with_one(500, torch.zeros(64, 64)),
    "dead.weight": with_one(0.5, matrix() * 1e-9),
    "bin_edges": with_one(INF, matrix()[0]),
    "tokens_seen": torch.tensor(3e15),
    "expanded.weight": torch.tensor(1e30).expand(1 << 20, 1 << 20),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_odd_numbers_that_are_no_outliers(tmp_path, name):
    report = ckptd.check(save(weights() | {name: HEALTHY[name]}, tmp_path / "a.pt"))
    assert report.status == "valid", report.findings


def test_a_data_set_has_no_outliers(tmp_path):
    assert ckptd.check(save({"x": with_one(3e20, matrix())}, tmp_path / "a.pt")).findings == []


@pytest.mark.parametrize(
    ("name", "value"), [("conv.weight", INF), ("conv.weight", -INF), ("conv.bias", INF)]
)
def test_inf_in_a_first_save(tmp_path, name, value):
    report = ckptd.check(save({"ema": {name: with_one(value, matrix().half())}}, tmp_path / "a.pt"))
    assert (report.status, only(report, "non_finite").tensor) == ("suspect", f"ema/{name}")


@pytest.mark.parametrize(
    ("more", "learned", "status"),
    [
        ({"step": 50}, 0, "suspect"),
        ({"step": 50}, 1e-6, "valid"),
        ({"step": 1}, 0, "valid"),
        ({}, 0, "valid"),
        ({"step": 5, "optimizer": {"state": {}, "param_groups": [{}]}}, 0, "valid"),
    ],
    ids=["stuck", "one has learned", "warm-up", "no step", "every step was skipped"],
)
def test_an_adapter_that_adds_nothing(tmp_path, more, learned, status):
    adapter = {"q.lora_A.weight": matrix(), "q.lora_B.weight": torch.zeros(8, 64)}
    adapter["v.lora_B.weight"] = with_one(learned, torch.zeros(8, 64))
    report = ckptd.check(save({"model": adapter, **more}, tmp_path / "a.pt"))
    assert report.status == status
    expected = ["suspect"] * (status == "suspect") + ["note"] * bool(learned)
    assert [(f.code, f.severity) for f in report.findings] == [("untrained", s) for s in expected]


@pytest.mark.parametrize("shape", [(2, 3, 2, 2), (8, 4, 3, 3), (128, 64, 3, 3)])
def test_a_sample_is_of_the_same_places_for_any_strides_and_dtype(tmp_path, shape):
    plain = torch.randn(shape).bfloat16()
    state = [plain, plain.double(), plain.float().contiguous(memory_format=torch.channels_last)]
    with open_save(Surveyor().at(str(save(state, tmp_path / "a.pt")))) as opened:
        first, *others = (samples.take(opened, tensor) for tensor in opened.tensors)
    assert len(first) == min(256, plain.numel()) and np.isin(first, plain.double()).all()
    assert all(np.array_equal(first, other) for other in others)
