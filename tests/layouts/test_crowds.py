"""Searching beside many other files."""

import itertools
import os

import pytest
import torch
from directories import pretrained

from ckptd.job import verdicts
from ckptd.layouts.candidates import Candidates
from ckptd.layouts.filesystem import Files
from ckptd.layouts.survey import Surveyor
from ckptd.resume import unread
from ckptd.resume.choose import UnreadSaves


class Counting(Files):
    opened = 0

    def open(self, path):
        self.opened += 1
        return super().open(path)


def crowd(directory, name="{}.png", data=b"no save"):
    directory.mkdir(parents=True, exist_ok=True)
    for number in range(100):
        (directory / name.format(number)).write_bytes(data)


def found(top, fs=None, **globs):
    listings = Surveyor(Candidates(**globs), fs=fs or Files()).walk(str(top))
    return [save for _, listing in listings for save in listing.checkpoints]


@pytest.mark.parametrize("name", ["epoch_{}.png", "{:032x}.json", "shard-{}.dat", "{}"])
def test_a_crowd_is_not_opened_and_hides_no_save(tmp_path, name):
    crowd(tmp_path, name)
    for leaf in ("step-5.pt", "weights.png", "run7.dat"):
        torch.save({"weight": torch.ones(2)}, tmp_path / leaf)
    saves = found(tmp_path, fs := Counting())
    assert {os.path.basename(s.path) for s in saves} == {"step-5.pt", "weights.png", "run7.dat"}
    assert fs.opened < 20


def test_many_saves_with_plain_names_are_no_crowd(tmp_path):
    for number in range(70):
        torch.save({"model": torch.ones(2)}, tmp_path / f"net-{number}.dat")
    assert len(found(tmp_path)) == 70


@pytest.mark.parametrize(
    ("others", "name", "numbers"),
    [
        ("slurm-{}.out", "model-{}.out", [5]),
        ("slurm-{}.out", "net{}.out", [5]),
        ("slurm-{}.out", "model-{}.out", range(20)),
        ("policy-{}.pkl", "policy-{}.pkl", [100]),
        ("{}.png", "{}.png", [100]),
    ],
)
def test_saves_with_the_suffix_of_a_crowd_are_found(tmp_path, others, name, numbers):
    crowd(tmp_path, others)
    for number in numbers:
        torch.save({"weight": torch.ones(2)}, tmp_path / name.format(number))
    leaves = {os.path.basename(save.path) for save in found(tmp_path)}
    assert leaves == set(map(name.format, numbers))


def test_pictures_that_are_each_named_differently_are_a_crowd(tmp_path):
    for words in itertools.product("ghijk", repeat=3):
        (tmp_path / f"1-{''.join(words)}.png").write_bytes(b"no save")
    assert not found(tmp_path, fs := Counting()) and fs.opened < 20


def test_an_included_file_is_found_in_a_crowd(tmp_path):
    crowd(tmp_path)
    assert len(found(tmp_path, include=("5?.png",))) == 10


def test_a_checkpoint_keeps_all_of_a_crowd_that_is_in_it(tmp_path):
    crowd(pretrained(tmp_path / "checkpoint-5"), "rng-{}.json", b"{}")
    (save,) = found(tmp_path)
    assert sum(file.path.startswith("rng-") for file in save.members) == 100


def test_many_saves_of_another_kind_still_stop_a_start_from_scratch(tmp_path):
    crowd(tmp_path / "checkpoints", "{}.msgpack", b"\0\xff")
    with pytest.raises(UnreadSaves):
        unread.require_none(str(tmp_path), Candidates())


def test_a_second_walk_for_mtimes_sees_what_was_restored(tmp_path):
    crowd(tmp_path / "a")
    first = verdicts._mtimes([str(tmp_path)], walked := {})
    assert verdicts._mtimes([str(tmp_path)], walked) == first
    (restored := tmp_path / "a/step-1.pt").touch()
    os.utime(restored, (5, 5))
    assert 5 in verdicts._mtimes([str(tmp_path)], walked)
