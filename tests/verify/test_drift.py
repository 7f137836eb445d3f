"""`diverged` and `reset`, with no daemon."""

import json

import pytest
import torch
from courses import state, verdicts, write
from daemons import cli
from saves import save

from ckptd.resume.latest import latest
from ckptd.series.order import Rank
from ckptd.series.series import Entry
from ckptd.types.findings import Allowance
from ckptd.types.stamp import Stamp
from ckptd.verify import earlier, sketch
from ckptd.verify.offline import Checker
from ckptd.verify.sketch import Sketch

SOUND = [state(step) for step in (10, 20, 30)]
UNKEPT = 2  # an expert that a sketch of four tensors leaves out


def test_diverged_holds_until_the_weights_are_back(tmp_path):
    blown = [state(step, scale=100) for step in range(40, 400, 10)]
    write(tmp_path, SOUND + blown)
    assert verdicts(tmp_path) == [""] * 3 + ["diverged"] * 36
    write(tmp_path, [*SOUND, *blown, state(400)])
    assert verdicts(tmp_path)[-2:] == ["diverged", ""]


def test_a_finding_has_the_tensor_the_numbers_and_the_last_good_save(tmp_path):
    paths = write(tmp_path, [*SOUND, state(40, scale=100), state(50, seed=1)])
    *_, blown, restarted = json.loads(cli("check", "--json", tmp_path).stdout)
    (grown,), (reset,) = blown["findings"], restarted["findings"]
    assert (grown["code"], grown["tensor"]) == ("diverged", "model/layers.1.weight")
    now, before = (float(grown["message"].split(t)[1][:6].strip(" .I,")) for t in ("of ", "had "))
    assert (now, before) == pytest.approx((2, 0.02), rel=0.2)
    assert reset["code"] == "reset" and "3 of 3" in reset["message"] and "1.00" in reset["message"]
    assert all(f"good save is {paths[2]} (step 30)" in f["message"] for f in (grown, reset))


def test_growth_that_creeps(tmp_path):
    write(tmp_path, SOUND + [state(40 + 10 * n, scale=4 ** (n + 1)) for n in range(4)])
    assert verdicts(tmp_path)[3:] == ["", "", "diverged", "diverged"]


def test_a_long_run_that_grows_soundly_is_crossed_in_a_few_reads(tmp_path, monkeypatch):
    write(tmp_path, [state(step, scale=1.07**step) for step in range(1, 121)])
    assert set(verdicts(tmp_path)) == {""}
    opened, real = [], earlier.open_save
    monkeypatch.setattr(earlier, "open_save", lambda c, **k: opened.append(c) or real(c, **k))
    monkeypatch.setattr(earlier, "_sketches", {})
    assert latest(str(tmp_path), None, Checker(), print).endswith("step-120.pt")
    assert 4 < len(opened) < 25


def test_a_matrix_that_starts_near_zero_may_catch_up(tmp_path):
    write(tmp_path, [state(10, scale=0), state(20, scale=1e-6), state(30, scale=2)])
    assert verdicts(tmp_path) == [""] * 3


def test_a_save_from_the_start_of_a_run_says_little_of_its_range(tmp_path):
    write(tmp_path, [state(1), state(2), state(100, scale=30), state(200, scale=40)])
    assert verdicts(tmp_path) == [""] * 4


@pytest.mark.parametrize("name", ["step_{}00.pt", "epoch_{}.pt"])
@pytest.mark.parametrize(("size", "verdict"), [(0.5, ""), (5, "diverged")])
def test_a_model_that_starts_near_zero_may_grow_to_an_ordinary_size(tmp_path, name, size, verdict):
    for count, rms in enumerate([1e-4, size, 1.1 * size]):
        model = {key: w * rms / 0.02 for key, w in state(10)["model"].items()}
        save(model, tmp_path / name.format(count))
    assert verdicts(tmp_path) == ["", verdict, verdict]


def test_an_allowed_divergence_becomes_the_range(tmp_path):
    write(tmp_path, SOUND + [state(step, scale=100) for step in (40, 50)])
    assert verdicts(tmp_path, allowances=[Allowance("diverged", tensor="*.1.*")]) == [""] * 5


def without_state(saved):
    return saved | {"optimizer": {"state": {}, "param_groups": [{}]}}


def with_plain_counts(saved):
    slot = saved["optimizer"]["state"][0]
    slot = slot | {"step": int(slot["step"])}
    return saved | {"optimizer": {"state": {0: slot}, "param_groups": [{}]}}


@pytest.mark.parametrize(
    "states",
    [
        [*SOUND, state(40, seed=1), state(50, seed=1)],
        [*SOUND, state(40, count=10), state(50, count=20)],
        [*SOUND, state(70, count=40), state(80, count=50)],
        [*SOUND, without_state(state(40)), state(50, count=10)],
        list(map(with_plain_counts, [*SOUND, state(40, count=10), state(50, count=20)])),
    ],
    ids=["weights", "count", "count has caught up", "empty state", "old torch"],
)
def test_a_run_goes_on_from_a_reset(tmp_path, states):
    write(tmp_path, states[:4])
    assert verdicts(tmp_path) == ["", "", "", "reset"]
    write(tmp_path, states)
    assert verdicts(tmp_path) == ["", "", "", "reset", ""]


def test_a_restart_at_another_scale_does_not_hold(tmp_path):
    write(tmp_path, SOUND + [state(step, seed=1, scale=50) for step in (40, 50, 60)])
    assert verdicts(tmp_path)[3:] == ["reset", "", ""]


def pruned(saved):
    keep = {key: torch.rand(w.shape) < 0.02 for key, w in saved["model"].items()}
    return saved | {"model": {key: w * keep[key] for key, w in saved["model"].items()}}


def unfrozen(saved):
    slots = dict.fromkeys(range(3), saved["optimizer"]["state"][0])
    return saved | {"optimizer": {"state": slots, "param_groups": [{}]}}


@pytest.mark.parametrize(
    "states",
    [
        [state(step, seed=step) for step in (10, 20, 30, 40)],
        [state(1), state(2), state(500, seed=1)],
        [*SOUND, state(5, seed=1)],
        [*SOUND, pruned(state(40))],
        [*SOUND, unfrozen(state(40, count=10))],
        [state(step, count=count) for step, count in ((10, 9), (20, 9), (30, 8))],
    ],
    ids=["never related", "a leap", "a new run", "pruned", "unfrozen", "an optimizer an epoch"],
)
def test_what_is_no_reset(tmp_path, states):
    write(tmp_path, states)
    assert set(verdicts(tmp_path)) == {""}


@pytest.mark.parametrize("keeps_times", [False, True])
def test_in_a_copied_tree_a_reset_is_a_note(tmp_path, keeps_times):
    paths = write(tmp_path, [*SOUND, state(40, seed=1)], 60 if keeps_times else 0)
    while keeps_times and paths[1].stat().st_ctime_ns <= paths[2].stat().st_ctime_ns:
        paths[1].chmod(0o644)  # as if the copy had come to it last
    last = json.loads(cli("check", "--json", tmp_path).stdout)[-1]
    (finding,) = last["findings"]
    assert (last["status"], finding["code"]) == ("valid", "reset") and "copied" in finding["hint"]


def mixture(step, shape, changed):
    """Twelve experts. `changed` has a factor for some of them."""
    values = torch.randn(12, *shape, generator=torch.Generator().manual_seed(0)) * 0.02
    sized = (w * changed.get(n, 1) * (1 + step / 1000) for n, w in enumerate(values))
    return {"step": step, "model": {f"experts.{n}.weight": w for n, w in enumerate(sized)}}


@pytest.mark.parametrize("at_full_cost", [0, 12])
@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([1, 1, 300, 300, 1], ["", "", "diverged", "diverged", ""]),
        ([1, 1, 6, 36], ["", "", "", "diverged"]),
        ([1e-5, 1e-5, 2], [""] * 3),
        ([0, 0, 10], [""] * 3),
        ([50, 50, 60], [""] * 3),
    ],
    ids=["blows up", "creeps", "wakes up", "starts at zero", "was always large"],
)
def test_a_matrix_whose_sample_is_not_kept_is_judged_like_any(
    tmp_path, monkeypatch, at_full_cost, sizes, expected
):
    monkeypatch.setattr(sketch, "_MOST_TENSORS", 4)
    monkeypatch.setattr(sketch, "_MOST_AT_FULL_COST", at_full_cost)
    states = [mixture(100 + n, (160, 128), {UNKEPT: size}) for n, size in enumerate(sizes)]
    first, *_ = write(tmp_path, states)
    kept = Sketch.decode(Checker().judge(str(first), measured=True).sketch)
    assert kept.rms.keys() - kept.tensors.keys() >= {f"model/experts.{UNKEPT}.weight [160, 128]"}
    assert verdicts(tmp_path) == expected


def test_each_of_many_matrices_is_held_against_saves_that_are_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(sketch, "_MOST_TENSORS", 4)
    checker, entries = Checker(), []
    for path in write(tmp_path, [mixture(step, (8, 8), {}) for step in (100, 110)]):
        outcome, stamp = checker.judge(str(path), measured=True), Stamp.of(path.stat())
        rank = Rank(stamp.mtime_ns, (), stamp.mtime_ns, path.name)
        entries.append(Entry(rank, stamp, outcome.report, sketch=outcome.sketch))
        path.unlink()
    for n in range(12):
        path = save(mixture(120, (8, 8), {n: 300}), tmp_path / "step-120.pt")
        found = checker.judge(str(path), earlier=entries).report.findings
        assert [(f.code, f.tensor) for f in found] == [("diverged", f"model/experts.{n}.weight")]
