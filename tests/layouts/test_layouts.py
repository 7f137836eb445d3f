"""Names, series, order and timing: the decisions that need no files."""

import pytest

from ckptd.layouts import names
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.series.order import Sighting, place
from ckptd.types.stamp import Stamp
from ckptd.watch.timing import Completeness, Patience, Writer


@pytest.mark.parametrize(
    ("leaf", "series", "step"),
    [
        ("step-100.pt", "step-*.pt", 100),
        ("epoch=3-step=450.ckpt", "epoch=*-step=*.ckpt", 450),
        ("epoch=3-val_loss=0.25.ckpt", "epoch=*-val_loss=*.ckpt", None),
        ("ckpt_000700.pt", "ckpt_*.pt", 700),
        ("iter_5k.pth", "iter_*k.pth", 5000),
        ("rank3_step20.pt", "rank3_step*.pt", 20),
        ("fold_1_seed2_7.pt", "fold_1_seed2_*.pt", None),
        ("resnet50.pth", "resnet*.pth", None),
        ("12.t7", "*.t7", 12),
        ("a[b].pt", "a[[]b].pt", None),
    ],
)
def test_series_and_step(leaf, series, step):
    assert names.series_of(f"runs/v2/{leaf}") == f"runs/v2/{series}"
    assert names.step_of(f"runs/v2/{leaf}") == step


@pytest.mark.parametrize(
    ("leaf", "step", "epoch", "states_progress", "is_alias", "certainty"),
    [
        ("global_step50", 50, None, True, False, "SURE"),
        ("checkpoint-500", 500, None, False, False, "SURE"),
        ("resnet_epoch_50", None, 50, True, False, "WORDED"),
        ("500", 500, None, False, False, "NUMBER"),
        ("ep3-ba100", None, 3, False, False, "POSSIBLE"),
        ("2025-01-31_12-00", None, None, False, False, "POSSIBLE"),
        ("model_best.pt", None, None, False, True, "NONE"),
        ("resnet50", None, None, False, False, "NONE"),
    ],
)
def test_what_a_name_says(leaf, step, epoch, states_progress, is_alias, certainty):
    expected = step, epoch, states_progress, is_alias, names.Certainty[certainty]
    assert names.parse(leaf) == expected


@pytest.mark.parametrize(
    ("name", "barred"),
    [
        (".runs/a.pt", False),
        ("runs/.cache/a.pt", True),
        ("runs/a.tmp.pt", True),
        ("runs/.tmpAb12Cd", True),
        ("runs/tmp-checkpoint-5/a.pt", True),
        ("runs/template.pt", False),
        ("runs/a.temperature.pt", False),
    ],
)
def test_temporary_names(name, barred):
    assert Candidates().barred(name) is barred
    assert not Candidates(include=("*",)).barred(name)


def order(**mtimes):
    saves = [
        Sighting.of(Checkpoint(f"r/{leaf}.pt", "", Stamp(0, 1000, int(at * 1e9), 0)))
        for leaf, at in mtimes.items()
    ]
    return [rank.name[2:-3] for rank in sorted(place(saves).values())]


def test_in_a_copied_tree_the_step_decides():
    assert order(s_10000=5, s_9000=5) == ["s_9000", "s_10000"]
    assert order(s_10000=5.001, s_500=5.002, s_9000=5.003) == ["s_500", "s_9000", "s_10000"]


def test_a_later_save_of_an_earlier_step_is_newer():
    assert order(s_10000=5, s_9000=5, s_500=60) == ["s_9000", "s_10000", "s_500"]


def test_only_a_closed_file_is_given_up_on_before_the_stall_timeout():
    patience = Patience(settle_seconds=5, stall_seconds=300)
    waits = {writer: patience.quiet_seconds(writer, Completeness.INCOMPLETE) for writer in Writer}
    assert waits.pop(Writer.DONE) < 0.1 and waits.pop(Writer.CLOSED) == 5
    assert set(waits.values()) == {300}
