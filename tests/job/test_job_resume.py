"""Which save a job resumes from, and the copy that it gets of a mirror."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from saves import cut, save, weights

from ckptd.job.command import with_latest
from ckptd.job.resume import Resume
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError
from ckptd.verify.offline import Checker


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ("t --a --resume={latest} --b", "t --a --b"),
        ("t --resume {latest} --b", "t --b"),
        ("t -r {latest}", "t"),
        ("t --fast ckpt_path={latest}/model.pt", "t --fast"),
        ("t --lr=3 {latest}", "t --lr=3"),
        ("t --gpus -1 {latest}", "t --gpus -1"),
        ("t -- {latest}", "t --"),
        ("t out {latest}", "t out"),
        ("t --a --b {latest} {latest} {other}", "t --a {other}"),
    ],
)
def test_latest_is_filled_in_or_left_out(given, left):
    assert with_latest(given.split(), None) == left.split()
    filled = [word.replace("{latest}", "/a b/{c}") for word in given.split()]
    assert with_latest(given.split(), "/a b/{c}") == filled


@pytest.fixture(params=["by its store", "by its server"])
def finder(request, run, tmp_path):
    """Makes a `Resume` that knows the daemon in one of two ways, and a function to ask it."""
    by_store = request.param == "by its store"
    with Checker() as checker:
        store = run.daemon.store if by_store else tmp_path / "store"

        def new():
            resume = Resume(str(run.path), store, checker, print)
            return resume, lambda: resume.find(None if by_store else run.client)

        yield new
        shutil.rmtree(store / "resume", ignore_errors=True)


def saved(run, *steps):
    """Each has contents of its own, since a rejection follows them into other runs."""
    paths = [save({**weights(n), "run": run.name}, run / f"step-{n}.pt") for n in steps]
    assert all(run.client.wait(path).mirrored for path in paths)
    return paths


def test_a_rejected_save_is_not_resumed_from(run, finder):
    _, find = finder()
    assert find() is None
    first, second = saved(run, 1, 2)
    assert find() == str(second)
    run.client.reject(f"{run.name}/step-2.pt")
    assert find() == str(first)
    run.client.reject(f"{run.name}/step-1.pt")
    with pytest.raises(BadCheckpoint):
        find()


@pytest.mark.parametrize("harm", [os.remove, cut])
def test_a_lost_source_gives_a_writable_copy_that_lasts_as_long_as_its_job(run, finder, harm):
    (resume, find), (other_job, _) = finder(), finder()
    harm(saved(run, 3, 4)[1])
    if harm is cut:
        run.client.wait(run / "step-4.pt")
    copy = Path(find())
    assert copy.name == "step-4.pt" and not copy.is_relative_to(run.daemon.runs)
    assert copy.stat().st_mode & 0o200 and copy.stat().st_nlink == 1
    assert torch.equal(torch.load(copy)["fc.bias"], weights(4)["fc.bias"])
    other_job.clean_up()
    assert copy.exists()
    resume.clean_up()
    assert not copy.exists()


def test_a_directorys_copy_has_its_name_and_saves_beside_it_are_kept(run, finder):
    resume, find = finder()
    save(weights(5), run / "checkpoint-5/model.safetensors", "safetensors")
    (run / "checkpoint-5/config.json").write_text("{}")
    assert run.client.wait(run / "checkpoint-5").mirrored
    shutil.rmtree(run / "checkpoint-5")
    copy = Path(find())
    assert copy.name == "checkpoint-5"
    assert sorted(os.listdir(copy)) == ["config.json", "model.safetensors"]
    later = save(weights(6), copy.with_name("step-6.pt"))
    os.utime(later, (later.stat().st_mtime + 1,) * 2)
    resume.clean_up()
    assert later.exists()


def test_no_copy_is_made_under_the_watched_directory(run):
    os.remove(*saved(run, 7))
    with Checker() as checker, pytest.raises(CkptdError, match="Choose another --store"):
        Resume(str(run.path), run / "store", checker, print).find(run.client)
    assert os.listdir(run.path) == []


def test_a_directory_that_is_not_there_yet_is_no_glob(tmp_path):
    save(weights(), tmp_path / "out1/step-1.pt")
    with Checker() as checker:
        assert Resume(f"{tmp_path}/out[1]", tmp_path / "s", checker, print).find(None) is None


def test_two_experiments_are_refused_with_advice_that_works_for_a_job(tmp_path):
    for seed, name in enumerate("ab"):
        save(weights(seed), tmp_path / f"out/{name}/step-1.pt")
    with Checker() as checker, pytest.raises(AmbiguousRef, match="takes no glob"):
        Resume(f"{tmp_path}/out", tmp_path / "s", checker, print).find(None)
