"""`{latest}`, `{step}` and `{name}` in a command."""

import shlex

import pytest

from ckptd.job.placeholders import filled, has_placeholder, require_usable
from ckptd.types.errors import CkptdError

VALUES = {"{latest}": "/a b/{step}", "{step}": 10, "{name}": "step_10"}


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ("t --a --resume={latest} --b", "t --a --b"),
        ("t --resume {latest} --b", "t --b"),
        ("t -r {latest}", "t"),
        ("t --resume {latest}/model.pt", "t"),
        ("t --fast ckpt_path={latest}/model.pt", "t --fast"),
        ("t --lr=3 {latest}", "t --lr=3"),
        ("t --gpus -1 {latest}", "t --gpus -1"),
        ("t -- {latest}", "t --"),
        ("t out {latest}", "t out"),
        ("t --a --b {latest} {latest} {other}", "t --a {other}"),
    ],
)
def test_latest_is_filled_in_or_left_out(given, left):
    assert filled(given.split(), None) == left.split()
    expected = [word.replace("{latest}", "/a b/{step}") for word in given.split()]
    assert filled(given.split(), VALUES) == expected


def test_step_and_name_stand_beside_it():
    command = ["t", "--ckpt-step", "{step}", "--tag={name}"]
    assert filled(command, VALUES) == ["t", "--ckpt-step", "10", "--tag=step_10"]
    assert filled(command, None) == ["t"]
    with pytest.raises(CkptdError, match="give a step"):
        filled(command, VALUES | {"{step}": None})


@pytest.mark.parametrize(
    "word", ["--filename={epoch}-{step}", "echo ${name}", "{step:04d}.pt", "print(f'{step}')"]
)
def test_the_trainers_and_the_shells_own_templates_are_left_alone(word):
    assert not has_placeholder(["t", word])
    assert filled(["t", word], VALUES) == filled(["t", word], None) == ["t", word]


def test_doubled_braces_give_the_word_itself():
    for values in (VALUES, None):
        assert filled(["t", "model-{{step}}.pt"], values) == ["t", "model-{step}.pt"]


@pytest.mark.parametrize("word", ["--set=lr=0.1,resume={latest}", "python t.py --resume {latest}"])
def test_other_settings_are_never_dropped_with_it(word):
    with pytest.raises(CkptdError, match="cannot be left out"):
        filled(["t", word], None)


@pytest.mark.parametrize("flag", ["--max-restarts 3", "--max_restarts=1"])
def test_torchruns_own_restarts_would_get_a_stale_save(flag):
    with pytest.raises(CkptdError, match="ckptd run --restarts"):
        require_usable(shlex.split(f"srun /env/bin/torchrun {flag} t.py --resume={{latest}}"))
    require_usable(shlex.split(f"torchrun {flag} t.py"))
    require_usable(shlex.split("torchrun --max-restarts 0 t.py --resume={latest}"))
