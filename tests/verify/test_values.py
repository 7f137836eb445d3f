"""Numbers that mean trouble, and odd numbers that do not."""

import pytest
import torch
from saves import FORMATS, codes, diverged, only, overwrite, save, weights

import ckptd
from ckptd.types.findings import Allowance
from ckptd.verify.offline import Checker

NAN, INF = float("nan"), float("inf")
FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
FLOATS += ["float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_is_located(tmp_path, format):
    path = save(diverged(), tmp_path / "a.pt", format)
    report = ckptd.check(path)
    finding = only(report, "non_finite")
    assert (report.status, finding.tensor) == ("suspect", "fc.weight")
    assert torch.frombuffer(
        bytearray(path.read_bytes()[finding.offset :][:4]), dtype=torch.float32
    ).isnan()


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("nan", [NAN, -NAN], ids=["nan", "-nan"])
def test_nan_in_every_float_type(tmp_path, name, nan):
    dtype = getattr(torch, name)
    values = torch.tensor(
        [torch.finfo(dtype).max, torch.finfo(dtype).min, 1.0], dtype=torch.float64
    )
    assert ckptd.check(save({"w": values.to(dtype)}, tmp_path / "a.pt")).findings == []
    values[2] = nan
    assert ckptd.check(save({"w": values.to(dtype)}, tmp_path / "a.pt")).status == "suspect"


@pytest.mark.parametrize("index", [0, (1 << 18) - 1, 1 << 18, 5_000_000 - 1])
def test_one_nan_anywhere_in_a_large_tensor(tmp_path, index):
    tensor = torch.ones(5_000_000)
    tensor[index] = NAN
    assert "1 NaN" in only(ckptd.check(save(tensor, tmp_path / "a.pt")), "non_finite").message


def test_infinite_optimizer_moments(tmp_path):
    state = {"state": {0: {"exp_avg_sq": torch.tensor([1.0, INF])}}, "param_groups": [{}]}
    report = ckptd.check(save({"model": weights(), "opt": state}, tmp_path / "a.pt"))
    assert (report.status, only(report, "non_finite").tensor) == (
        "suspect",
        "opt/state/0/exp_avg_sq",
    )


def test_an_infinity_is_suspect_only_where_the_previous_save_was_finite(tmp_path):
    mask = torch.tensor([0.0, -INF])
    before = save({"w": torch.ones(2), "mask": mask}, tmp_path / "1.pt")
    after = save({"w": torch.tensor([1.0, INF]), "mask": mask}, tmp_path / "2.pt")
    assert ckptd.check(after).status == "valid"
    checker = Checker()
    saves = [checker.find(str(path), print).checkpoints[0] for path in (before, after)]
    report = list(checker.judge_all(saves, print))[-1][1].report
    assert {f.tensor: f.severity for f in report.findings} == {"w": "suspect", "mask": "note"}


def garbage_beside(view):
    storage = torch.full((8, 8), NAN)
    view(storage).fill_(1.0)
    return view(storage)


def adam_rows():
    rows = torch.randn(4000, 256)
    rows[1000:3000] = 0
    return rows


HEALTHY = {
    "mask": lambda: torch.full((8, 8), -INF).triu(1),
    "observer": lambda: torch.full((8,), INF),
    "best_loss": lambda: torch.tensor(NAN),
    "untouched_rows": adam_rows,
    "lora_B": lambda: torch.zeros(1024, 64),
    "integers_like_nan": lambda: torch.full((64,), -1, dtype=torch.int32),
    "slice": lambda: garbage_beside(lambda storage: storage[2:4]),
    "columns": lambda: garbage_beside(lambda storage: storage[:, 1:6:2]),
}


@pytest.mark.parametrize("format", ["torch-zip", "torch-legacy"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_oddities(tmp_path, name, format):
    report = ckptd.check(save(weights() | {name: HEALTHY[name]()}, tmp_path / "a.pt", format))
    assert report.status == "valid", report.findings


@pytest.mark.parametrize(
    ("format", "status", "code"),
    [
        ("torch-zip", "invalid", "checksum_mismatch"),
        ("torch-legacy", "suspect", "zeroed"),
        ("safetensors", "suspect", "zeroed"),
    ],
)
def test_a_lost_write(tmp_path, format, status, code):
    torch.manual_seed(0)
    path = save({"w": torch.randn(512, 512)}, tmp_path / "a.pt", format)
    report = ckptd.check(overwrite(path, 256 << 10, bytes(128 << 10)))
    assert (report.status, only(report, code).tensor) == (status, "w")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("elements", "status"), [(3, "valid"), (1 << 18, "suspect")])
def test_nothing_but_zeros(tmp_path, format, elements, status):
    report = ckptd.check(save({"w": torch.zeros(elements)}, tmp_path / "a.pt", format))
    assert (report.status, "zeroed" in codes(report)) == (status, status == "suspect")


def test_a_zip_saved_without_crcs(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        report = ckptd.check(save(weights(), tmp_path / "a.pt"))
    assert (report.status, codes(report)) == ("valid", {"no_checksum"})
    assert "crc" not in report.checks


@pytest.mark.parametrize(("glob", "status"), [("fc.*", "valid"), ("head.*", "suspect")])
def test_an_allowed_finding_becomes_a_note(tmp_path, glob, status):
    checker = Checker(allowances=[Allowance("non_finite", tensor=glob)])
    report = checker.judge(str(save(diverged(), tmp_path / "a.pt"))).report
    assert (report.status, codes(report)) == (status, {"non_finite"})


def test_thousands_of_bad_tensors_make_a_short_report(tmp_path):
    state = {f"w{i}": torch.full((2,), NAN) for i in range(2000)}
    report = ckptd.check(save(state, tmp_path / "a.pt"))
    assert len(report.findings) < 30 and "1,980 more" in report.findings[-1].message


def test_only_the_views_of_a_flat_buffer_that_cover_a_nan_are_named(tmp_path):
    flat = torch.ones(2000 * 500)
    state = {f"w{n}": flat[n * 500 :][:499] for n in range(2000)}
    state["nothing"] = flat[700_007:700_007].view(0, 3)
    flat[[499, 1999 * 500 + 499]] = flat[1400 * 500 + 7] = NAN  # two lie between views
    report = ckptd.check(save(state, tmp_path / "a.pt"))
    assert [(item.code, item.tensor) for item in report.findings] == [("non_finite", "w1400")]
