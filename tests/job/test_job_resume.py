"""Which save a job resumes from, and what its directory holds when the command starts."""

import errno
import os
import random
import shutil
import time
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from courses import state
from daemons import until
from directories import by_hand, pretrained, trainer
from jobs import plan_for
from saves import cut, save

from ckptd import Client
from ckptd.job.attempts import Attempts
from ckptd.job.links import links_in
from ckptd.resume.known import KnownToDaemon, KnownToStore
from ckptd.resume.sources import as_glob
from ckptd.store import set_aside
from ckptd.store.attempts import folder_of, read_attempts
from ckptd.types.errors import AmbiguousRef, BadCheckpoint, CkptdError
from ckptd.verify.offline import Checker

NAN = float("nan")


class Jobs:
    """Jobs in one directory, without their commands: a test plays the trainer."""

    def __init__(self, directory, store, known=lambda: [], server=None):
        self.new_client = lambda: server and Client(server)
        self.out, self.store, self.known = directory, store, known
        self.attempts, self.notes, self.count = None, [], 0
        self.plan = replace(plan_for(directory, store), usual_store=store.with_name("usual"))

    def start(self, **changes):
        """A new `ckptd run`, of a new job unless `job` is given. Returns what it resumes from."""
        self.kill()
        self.count += 1
        plan = replace(self.plan, **{"job": f"job{self.count}"} | changes)
        self.attempts = Attempts(plan, self.new_client, Checker(), self.notes.append)
        return self.restart()

    def restart(self):
        self.attempt = self.attempts.begin(self.attempts.next(), self.known)
        path = self.attempt.resumed_from
        return path and os.path.relpath(path, self.out)

    def end(self, status=0, bad_since=None, good_saves=0):
        self.attempts.end(self.attempt, status, bad_since, good_saves)

    def kill(self):
        if self.attempts:
            self.attempts.turns.close()

    def listing(self):
        return sorted(os.listdir(self.out))

    def aside(self):
        return sorted(aside.path.name for aside in set_aside.read_set_aside(self.store))


@pytest.fixture
def alone(tmp_path):
    """With no daemon, and so with no mirrors."""
    yield (jobs := Jobs(tmp_path / "out", tmp_path / "store"))
    jobs.kill()


@pytest.fixture(params=["by its store", "by its server"])
def jobs(request, run, tmp_path):
    def known():
        if request.param == "by its store":
            return [KnownToStore(run.daemon.store, as_glob(str(run.path)))]
        return [KnownToDaemon(run.client, str(run.path), is_directory=True, to_resume=True)]

    yield (jobs := Jobs(run.path, tmp_path / "store", known, run.daemon.grpc))
    jobs.kill()


def saved(run, *steps, scale=1.0):
    """Each has contents of its own, since a rejection follows them into other runs."""
    seed = zlib.crc32(str(run.path).encode())
    paths = [run / f"step-{step}.pt" for step in steps]
    for step, path in zip(steps, paths, strict=True):
        aged(save(state(step, seed, scale), path.with_suffix(".tmp"))).rename(path)
        run.client.wait(path)
    return paths


def aged(path):
    """Out of the minute in which a file may still be written, and still in the order of making."""
    for each in (path, *path.rglob("*")):
        os.utime(each, (time.time() - 300,) * 2)
    return path


def step_directory(out, step, is_bad=False):
    by_hand(path := out / f"step_{step}", step)
    if is_bad:
        cut(path / "model.pt")
    return aged(path)


@pytest.mark.parametrize("harm", [os.remove, cut])
def test_a_model_at_the_top_is_restored_among_its_other_files(run, jobs, harm):
    jobs.start()
    pretrained(run.path, zlib.crc32(str(run.path).encode()))
    save(state(1), run / "step-1.pt")
    (run / "train.log").write_text("loss")
    weights = run / "model.safetensors"
    whole, before = weights.read_bytes(), jobs.listing()
    assert run.client.wait(f"{run.path}/.").status == "valid"
    harm(weights)
    aged(run.path)
    jobs.end(1)
    assert jobs.start(start=".", job="job1", requeues=0) == "."
    assert weights.read_bytes() == whole and jobs.listing() == before


def test_a_save_is_restored_from_a_store_on_another_file_system(run, jobs, monkeypatch):
    def within_one(source, target):
        if ("set-aside" in Path(source).parts) != ("set-aside" in Path(target).parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.rename(source, target)

    jobs.start()
    whole = (path := saved(run, 1)[0]).read_bytes()
    aged(cut(path))
    monkeypatch.setattr(os, "replace", within_one)
    assert jobs.restart() == "step-1.pt" and path.read_bytes() == whole


def test_a_private_save_is_restored_as_private(run, jobs):
    jobs.start()
    (path,) = saved(run, 1)
    aged(cut(path)).chmod(0o600)
    assert jobs.restart() == "step-1.pt" and path.stat().st_mode & 0o777 == 0o600


def test_a_finding_is_said_once_and_is_kept_with_the_save(alone):
    step_directory(alone.out, 1)
    step_directory(alone.out, 2, is_bad=True)
    assert alone.start() == "step_1"
    (aside,) = set_aside.read_set_aside(alone.store)
    assert aside.why.startswith("invalid: ") and "".join(alone.notes).count(aside.why) == 1
    assert aside.why in alone.attempts.resume.rollback.changes[0]


def test_from_takes_a_path_with_an_at_sign_and_a_version_in_capitals(run, jobs, tmp_path):
    first, second, _ = saved(run, 1, 2, 3)
    (home := tmp_path / "ann@lab").symlink_to(run.path)
    version = run.client.wait(first).version
    assert jobs.start(start=str(home / second.name)) == "step-2.pt"
    assert jobs.start(start=f"{run.name}@{version.upper()}") == "step-1.pt"


def test_a_rejected_save_is_set_aside(run, jobs):
    assert jobs.start() is None
    saved(run, 1, 2)
    assert jobs.start() == "step-2.pt"
    run.client.reject(f"{run.name}/step-2.pt")
    assert jobs.start() == "step-1.pt" and jobs.listing() == ["step-1.pt"]
    run.client.reject(f"{run.name}/step-1.pt")
    with pytest.raises(BadCheckpoint):
        jobs.start()
    assert jobs.listing() == ["step-1.pt"] and jobs.aside() == ["step-2.pt"]


@pytest.mark.parametrize("harm", [os.remove, cut])
def test_what_the_trainer_lost_is_restored_in_place(run, jobs, harm):
    jobs.start()
    _, path = saved(run, 3, 4)
    whole = path.read_bytes()
    if harm(path):
        aged(path)
    jobs.end(1)
    assert jobs.start() == "step-4.pt" and path.read_bytes() == whole
    assert path.stat().st_mode & 0o200 and path.stat().st_nlink == 1
    assert jobs.listing() == ["step-3.pt", "step-4.pt"]
    assert jobs.aside() == (["step-4.pt"] if harm is cut else [])


def test_a_steps_only_file_is_restored_with_its_state(run, jobs):
    jobs.start()
    path = save(state(random.randrange(10**6)), run / "step_5/model.pt")
    (beside := path.with_name("dataloader_state.jsonl")).write_text("5")
    assert run.client.wait(path).mirrored
    shutil.rmtree(path.parent)
    jobs.end(1)
    assert jobs.restart() == "step_5/model.pt" and beside.read_text() == "5"


def test_a_directory_is_restored_whole(run, jobs):
    jobs.start()
    assert run.client.wait(by_hand(run / "step_5", random.randrange(10**6))).mirrored
    shutil.rmtree(run / "step_5")
    jobs.end(1)
    assert jobs.restart() == "step_5" and jobs.listing() == ["step_5"]
    assert sorted(os.listdir(run / "step_5")) == ["model.pt", "optim.pt"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_what_the_user_deleted_between_jobs_is_restored_only_when_asked_for(run, jobs, is_killed):
    jobs.start()
    *_, second, third = saved(run, 1, 2, 3)
    jobs.kill() if is_killed else jobs.end()
    second.unlink(), third.unlink()
    assert jobs.start() == "step-1.pt" and "add --from 3" in " ".join(jobs.notes)
    jobs.end(1)
    assert jobs.restart() == "step-1.pt"
    assert jobs.start(start="2") == "step-2.pt"


def test_an_emptied_directory_starts_anew_unless_it_is_the_same_job(run, jobs):
    jobs.start(job="7")
    saved(run, 1, 2)
    jobs.end()
    shutil.rmtree(run.path)
    assert jobs.start(job="7") == "step-2.pt"
    jobs.end()
    shutil.rmtree(run.path)
    assert jobs.start() is None
    jobs.end(1)
    assert jobs.restart() is None


def test_a_new_run_is_not_compared_with_the_old_whose_last_good_save_stays(run, jobs):
    jobs.start()
    saved(run, 1, 2, 3)
    jobs.end()
    shutil.rmtree(run.path)
    assert jobs.start() is None
    saved(run, 100, 200, 300, 400, scale=1000)
    assert {report.status for report in run.ls()} == {"valid"}
    until(lambda: sorted(run.mirrored()) == [f"step-{n}.pt" for n in (200, 3, 300, 400)])
    assert jobs.start(start=f"{run.name}@former-run-2") == "step-3.pt"


def test_it_does_not_guess_why_a_directory_is_empty(run, jobs):
    os.remove(*saved(run, 7))
    with pytest.raises(CkptdError, match=r"add --from 7\. .* add --fresh"):
        jobs.start()
    assert jobs.start(name="gpt", has_peers=True) == "step-7.pt"


def test_slurms_job_id_is_the_same_job_only_after_a_requeue(alone):
    aged(save(state(1), alone.out / "step-1.pt"))
    assert alone.start(job="9", requeues=0, is_fresh=True) is None
    aged(save(state(2), alone.out / "step-2.pt"))
    assert alone.start(job="9", requeues=1, is_fresh=True) == "step-2.pt"
    assert alone.start(job="9", requeues=1, is_fresh=True) is None  # typed again, in one allocation


def test_from_goes_back_and_forth_and_a_restart_goes_on(alone):
    for step in (10, 20, 30):
        step_directory(alone.out, step)
    assert alone.start(start="20") == "step_20" and alone.listing() == ["step_10", "step_20"]
    assert (alone.attempt.step, alone.attempt.save) == (20, "step_20")
    step_directory(alone.out, 25)
    alone.end(1)
    assert alone.restart() == "step_25"
    assert alone.start(start="step_30") == "step_30"
    with pytest.raises(CkptdError, match="fits --from 40"):
        alone.start(start="40")


def test_fresh_sets_aside_the_saves_and_their_pointers_and_nothing_else(alone):
    step_directory(alone.out, 10)
    save({"ids": torch.arange(5)}, alone.out / "vocab.pt")
    (alone.out / "latest").write_text("step_10")
    assert alone.start(is_fresh=True) is None
    assert alone.listing() == ["vocab.pt"] and alone.aside() == ["latest", "step_10"]


def test_pointers_go_to_the_chosen_save(alone):
    out = alone.out
    step_directory(out, 10), step_directory(out, 20, is_bad=True)
    (out / "latest").write_text("step_20\n")
    (out / "latest_checkpointed_iteration.txt").write_text("20")
    (out / "last.pt").symlink_to(out / "step_20/model.pt")
    (out / "last_checkpoint").write_text(str(out / "step_20"))
    (out / "best").symlink_to("step_20")
    (out / "data").symlink_to("step_10")
    assert alone.start() == "step_10"
    assert (out / "latest").read_text() == "step_10"
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "10"
    assert os.readlink(out / "last.pt") == str(out / "step_10/model.pt")
    assert not os.path.lexists(out / "best") and os.readlink(out / "data") == "step_10"
    kept = {aside.path.name: aside.path for aside in set_aside.read_set_aside(alone.store)}
    assert kept["latest"].read_text() == "step_20\n" and len(kept) == 6
    assert (out / "last_checkpoint").read_text() == str(out / "step_10")


def test_a_bad_file_that_is_no_save_stays(alone):
    aged(save(state(1), alone.out / "step-1.pt"))
    save({"mean": torch.full((64, 64), NAN)}, alone.out / "statistics.pt")
    assert alone.start() == "step-1.pt" and alone.aside() == []


@pytest.mark.parametrize("order", [{"is_fresh": True}, {"start": "1"}], ids=str)
def test_an_order_moves_no_base_model_data_or_other_runs_save(alone, tmp_path, order):
    for step in (1, 2):
        aged(save(state(step), alone.out / f"gpt_step{step}.pt"))
    others = ["base_model/model.pt", "teacher_model.pt", "latents_0001.pt", "samples_epoch3.pt"]
    for name in others:
        save(state(9)["model"], alone.out / name)
    (alone.out / "other").symlink_to(save(state(5), tmp_path / "other/step-5.pt").parent)
    alone.start(**order)
    assert alone.aside() == ["gpt_step1.pt", "gpt_step2.pt"]["start" in order :]
    alone.end(1)
    assert alone.restart() == ("gpt_step1.pt" if "start" in order else None)


def test_nothing_is_moved_from_behind_a_link_to_another_run(alone, tmp_path):
    step_directory(tmp_path / "other", 1), step_directory(tmp_path / "other", 2, is_bad=True)
    alone.out.mkdir()
    (alone.out / "teacher").symlink_to(tmp_path / "other")
    alone.start()
    assert alone.start(is_fresh=True) is None and alone.aside() == []


def test_a_linked_folder_of_saves_is_the_runs_own(alone, tmp_path):
    for step in (1, 2):
        aged(save(state(step, scale=NAN if step == 2 else 1), tmp_path / f"scratch/step-{step}.pt"))
    save(state(1)["model"], alone.out / "best.pt")
    (alone.out / "checkpoints").symlink_to(tmp_path / "scratch")
    assert alone.start(linked=links_in(str(alone.out), alone.store)) == "checkpoints/step-1.pt"
    assert os.listdir(tmp_path / "scratch") == ["step-1.pt"]


def test_a_link_that_a_job_found_empty_stays_the_runs_own(alone, tmp_path):
    alone.out.mkdir()
    for name in ("mine", "data", "llama"):
        (tmp_path / name).mkdir()
        (alone.out / name).symlink_to(tmp_path / name)
    save(state(1)["model"], tmp_path / "llama/model.pt")
    linked = links_in(str(alone.out), alone.store)
    assert linked == [str(alone.out / "mine")]
    alone.start(linked=linked)
    save(state(1), tmp_path / "mine/step-1.pt")
    alone.end()
    assert links_in(str(alone.out), alone.store) == linked
    (tmp_path / "mine/step-1.pt").unlink()
    alone.start(linked=linked)
    alone.end()
    save(state(1), tmp_path / "mine/step-1.pt")  # by someone else
    assert links_in(str(alone.out), alone.store) == []


def test_a_folder_that_the_command_linked_is_rolled_back_too(alone, tmp_path):
    alone.start()
    step_directory(tmp_path / "scratch", 1), step_directory(tmp_path / "scratch", 2, is_bad=True)
    alone.out.mkdir()
    (alone.out / "checkpoints").symlink_to(tmp_path / "scratch")
    alone.end(1)
    assert alone.restart() == "checkpoints/step_1" and alone.aside() == ["step_2"]


def test_two_directories_that_link_to_one_folder_have_one_job(tmp_path):
    (tmp_path / "scratch").mkdir()
    pair = [Jobs(tmp_path / name / "out", tmp_path / name / "store") for name in "ab"]
    for each in pair:
        each.out.mkdir(parents=True)
        (link := each.out / "checkpoints").symlink_to(tmp_path / "scratch")
        each.plan = replace(each.plan, linked=[str(link)])
    pair[0].start(job="first")
    with pytest.raises(CkptdError, match="Job first"):
        pair[1].start()
    for each in pair:
        each.kill()
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "scratch"]


def test_a_fresh_start_sets_a_trainers_save_aside_with_all_its_files(alone):
    aged(trainer(alone.out / "checkpoint-8"))
    assert alone.start(is_fresh=True) is None and alone.aside() == ["checkpoint-8"]


@pytest.mark.parametrize("is_the_base", [False, True])
def test_a_fresh_start_sets_aside_a_model_at_the_top_that_a_job_made(run, jobs, is_the_base):
    if not is_the_base:
        run.client._tell_attempt(str(run.path), "job", 5, attempt=1, began=time.time() - 1)
    pretrained(run.path, zlib.crc32(str(run.path).encode()))
    save(state(1), run / "step-1.pt")
    (run / "train.log").write_text("loss")
    assert run.client.wait(f"{run.path}/.").status == "valid"
    assert jobs.start(is_fresh=True) is None
    assert ("model.safetensors" in jobs.listing(), "train.log" in jobs.listing()) == (
        is_the_base,
        True,
    )


def test_a_bad_model_at_the_top_gives_way_to_the_one_before(run, jobs):
    jobs.start()
    run.client._tell_attempt(str(run.path), "job", 5, attempt=1, began=time.time() - 1)
    pretrained(run.path, zlib.crc32(str(run.path).encode()))
    save(state(1), run / "step-1.pt")
    assert run.client.wait(f"{run.path}/.").status == "valid"
    whole = (weights := run / "model.safetensors").read_bytes()
    cut(weights)
    bad = run.client.wait(f"{run.path}/.")
    jobs.end(1)
    assert jobs.start(start=".") == "." and weights.read_bytes() == whole and bad.attempt


def test_a_name_does_not_bring_back_what_was_deleted_beside_its_store(run, tmp_path):
    def known():
        return [KnownToDaemon(run.client, str(run.path), is_directory=True, to_resume=True)]

    jobs = Jobs(run.path, Path(f"{run.path}.ckptd"), known, run.daemon.grpc)
    jobs.start()
    (path,) = saved(run, 1)
    jobs.end()
    path.unlink()
    assert jobs.start(name="gpt", has_peers=True) is None
    jobs.kill()


@pytest.mark.parametrize(
    "made",
    ["epoch_1.pt !last.pt", "!last.pt epoch_1.pt", "!step-2.pt step-1.pt", "!step-2.pt best.pt"],
)
def test_a_bad_save_that_a_trainer_would_take_leaves_though_its_time_is_earlier(alone, made):
    for age, name in enumerate(reversed(made.split()), 1):
        value = state(1, scale=NAN if name.startswith("!") else 1)
        del value["step"]
        os.utime(save(value, alone.out / name.lstrip("!")), (time.time() - 600 * age,) * 2)
    (good,) = (name for name in made.split() if not name.startswith("!"))
    assert alone.start() == good and alone.listing() == [good]


def test_a_step_with_nothing_in_it_leaves(alone):
    step_directory(alone.out, 1)
    (alone.out / "step_2").mkdir()
    assert alone.start() == "step_1" and alone.aside() == ["step_2"]


def test_both_files_of_an_incomplete_step_leave(alone):
    for step in (1, 2, 3):
        for letter in "GD":
            model = {f"{letter}.{key}": tensor for key, tensor in state(step)["model"].items()}
            path = save(state(step) | {"model": model}, alone.out / f"{letter}_{step}.pth")
            os.utime(
                cut(path) if path.name == "D_3.pth" else path, (time.time() - 900 + 100 * step,) * 2
            )
    assert alone.start().endswith("_2.pth") and alone.aside() == ["D_3.pth", "G_3.pth"]


def in_turn(out, files):
    """Write files a minute apart, and those of one step together."""
    for at, step in enumerate(files):
        for name, value in step.items():
            os.utime(save(value, out / name), (time.time() - 9000 + 60 * at,) * 2)


@pytest.mark.parametrize("start", ["2", "model_2.pt", "opt_2.pt"])
def test_from_takes_all_files_of_a_step(alone, start):
    parts = {"model": "model", "opt": "optimizer"}
    in_turn(
        alone.out, [{f"{p}_{n}.pt": state(n)[key] for p, key in parts.items()} for n in (1, 2, 3)]
    )
    assert alone.start(start=start) == "model_2.pt"
    alone.end(1)
    assert alone.restart() == "model_2.pt" and alone.aside() == ["model_3.pt", "opt_3.pt"]


@pytest.mark.parametrize("side", ["embeddings_{}.pt", "val_outputs_{}.pt", "optimizer_{}.pt"])
def test_a_whole_save_does_not_leave_for_want_of_a_side_file(alone, side):
    extra = {n: {side.format(n): {"y": torch.randn(50, 8)}} for n in (1, 2)}
    in_turn(alone.out, [{f"ckpt_{n}.pt": state(n), **extra.get(n, {})} for n in (1, 2, 3)])
    assert alone.start(command=["train"]) in ("ckpt_3.pt", None) and alone.aside() == []


@pytest.mark.parametrize(
    "names",
    [
        "ckpt_1_100.pt ckpt_1_200.pt ckpt_2_100.pt ckpt_2_200.pt",
        "ckpt_epoch1_batch100.pt ckpt_epoch1_batch200.pt ckpt_epoch2_batch100.pt",
        "ckpt_100_a3f9c2.pt ckpt_200_77b1e0.pt ckpt_300_0c4d1f.pt",
        "stage1_epoch1.pt stage1_epoch2.pt stage2_epoch1.pt",
        "epoch=1-step=20.ckpt epoch=1-val_mean_iou=0.50.ckpt epoch=2-step=30.ckpt",
    ],
)
def test_ordinary_names_of_one_run_are_no_two_experiments(alone, names):
    in_turn(alone.out, [{name: state(n)} for n, name in enumerate(names.split(), 1)])
    assert alone.start() == names.split()[-1] and alone.aside() == []


@pytest.mark.parametrize("name", ["gpt.pt", "vae.pth", "llama/gpt.pt"])
def test_a_cut_save_of_any_name_is_no_fresh_start(alone, name):
    aged(cut(save(state(1), alone.out / name)))
    with pytest.raises(BadCheckpoint):
        alone.start()


def test_a_damaged_save_of_any_name_is_restored_in_a_later_job(run, jobs):
    jobs.start()
    run.client.wait(path := save(state(1, random.randrange(10**6)), run / "gpt.pt"))
    aged(cut(path))
    jobs.end(1)
    assert jobs.start() == "gpt.pt" and torch.load(path)["step"] == 1


def test_a_last_save_that_was_stripped_at_the_end_stays(run, jobs):
    whole = state(1, random.randrange(10**6))
    run.client.wait(save(whole, run / "last.pt"))
    final = aged(save({"model": whole["model"]}, run / "last.pt")).read_bytes()
    assert jobs.start() == "last.pt" and (run / "last.pt").read_bytes() == final


@pytest.mark.parametrize("new", ["probe/ckpt_5.pt", "backup/ckpt_100.pt"])
def test_a_folder_that_does_not_go_on_from_the_resumed_save_is_another_run(alone, new):
    aged(save(state(100), alone.out / "ckpt_100.pt"))
    alone.start()
    aged(save(state(5, seed=3), alone.out / new))
    alone.end(1)
    with pytest.raises(AmbiguousRef):
        alone.restart()
    assert alone.aside() == []


def test_fresh_leaves_the_models_that_a_run_starts_from(alone):
    inputs = ["pretrained/sd.ckpt", "teacher/best.pt", "base_model/checkpoint-5/model.pt"]
    in_turn(alone.out, [{name: state(9, seed=5)} for name in inputs] + [{"step_1.pt": state(1)}])
    assert alone.start(is_fresh=True) is None and alone.aside() == ["step_1.pt"]


def test_the_directory_itself_is_never_set_aside(tmp_path):
    jobs = Jobs(pretrained(tmp_path / "checkpoint-5"), tmp_path / "store")
    assert jobs.start(is_fresh=True) is None and "model.safetensors" in jobs.listing()
    jobs.kill()


@pytest.mark.parametrize(("kinds", "chosen"), [("Wmm", 1), ("Wmmm", None), ("mmmWmmm", 4)])
def test_it_does_not_go_far_back_for_an_optimizer_that_is_no_longer_saved(alone, kinds, chosen):
    saves = [
        state(n) if kind == "W" else {"model": state(n)["model"]} for n, kind in enumerate(kinds, 1)
    ]
    in_turn(alone.out, [{f"step-{n}.pt": value} for n, value in enumerate(saves, 1)])
    assert alone.start(command=["train"]) == (chosen and f"step-{chosen}.pt")
    assert chosen or "have no optimizer" in alone.attempt.doubt


def test_a_from_that_is_refused_changes_nothing(alone):
    aged(save(state(1), alone.out / "step-1.pt"))
    aged(save(state(5, scale=NAN), alone.out / "last.pt"))
    assert alone.start() == "step-1.pt"
    good = aged(save(state(9), alone.out / "last.pt")).read_bytes()
    with pytest.raises(CkptdError, match="fits --from 5"):
        alone.start(start="5")
    assert (alone.out / "last.pt").read_bytes() == good and alone.aside() == ["last.pt"]


def test_an_order_is_not_given_again_to_a_job_that_comes_back_after_another(alone):
    alone.start(job="7", is_fresh=True)
    aged(save(state(1), alone.out / "step-1.pt"))
    alone.start(job="8")
    assert alone.start(job="7", is_fresh=True) == "step-1.pt"


def test_a_requeued_job_finds_its_attempts_under_another_mount_path(tmp_path):
    first = Jobs(tmp_path / "a/out", tmp_path / "a/out.ckptd")
    first.start(job="7", is_fresh=True)
    aged(save(state(1), first.out / "step-1.pt"))
    first.kill()
    (tmp_path / "a").rename(tmp_path / "b")
    again = Jobs(tmp_path / "b/out", tmp_path / "b/out.ckptd")
    assert again.start(job="7", is_fresh=True) == "step-1.pt"
    again.kill()


def test_the_experiment_that_from_chose_stays_chosen(alone):
    for name in "ab":
        aged(save(state(1), alone.out / f"{name}/step-1.pt"))
    assert alone.start(start="a/step-1.pt") == "a/step-1.pt"
    alone.end(1)
    assert alone.restart() == "a/step-1.pt" and alone.listing() == ["a", "b"]


def test_a_job_that_had_made_progress_never_starts_afresh(alone):
    path = aged(save(state(1000), alone.out / "last.pt"))
    alone.start()
    aged(save(state(1100, scale=NAN), path))
    alone.end(1, bad_since=path.stat().st_mtime_ns / 1e9)
    with pytest.raises(BadCheckpoint):
        alone.restart()


def test_good_saves_are_not_moved_off_a_volume_to_a_store_that_may_not_last(alone):
    step_directory(alone.out, 1)
    with pytest.raises(CkptdError, match="Give a --store"):
        alone.start(is_fresh=True, may_lose_store=True)
    assert alone.listing() == ["step_1"] and alone.start() == "step_1"


def test_a_job_with_another_store_is_refused_too(alone, tmp_path):
    alone.start()
    other = Jobs(alone.out, tmp_path / "another")
    with pytest.raises(CkptdError, match="is using"):
        other.start(job="other")
    other.kill()


def test_a_directory_that_was_replaced_does_not_go_back_to_the_old_run(run, jobs):
    jobs.start()
    os.remove(saved(run, 200, 300)[0])
    jobs.end()
    shutil.rmtree(run.path)
    os.utime(save(state(5), run / "step-5.pt"), (time.time() - 9000,) * 2)
    assert jobs.start() == "step-5.pt"


def test_what_is_still_being_written_is_not_moved(alone):
    aged(save(state(1), alone.out / "step-1.pt"))
    path = cut(save(state(2), alone.out / "step-2.pt"))
    with path.open("ab"), pytest.raises(CkptdError, match=f"process {os.getpid()} is writing it"):
        alone.start()
    assert alone.listing() == ["step-1.pt", "step-2.pt"]


def test_no_trainer_starts_if_the_bad_save_cannot_be_moved(alone):
    step_directory(alone.out, 1), step_directory(alone.out, 2, is_bad=True)
    alone.store.write_text("in the way")
    with pytest.raises(CkptdError, match="might load a wrong save"):
        alone.start()
    shutil.rmtree(alone.out / "step_2")
    assert alone.start() == "step_1" and "cannot be recorded" in " ".join(alone.notes)


@pytest.mark.parametrize("across_file_systems", [False, True])
def test_a_rollback_that_is_cut_at_any_point_loses_nothing(
    tmp_path, monkeypatch, across_file_systems
):
    class Killed(BaseException):
        pass

    def replace_or_die(source, target):
        if next(lives, None) is None:
            raise Killed
        if across_file_systems and ("store" in Path(source).parts) != (
            "store" in Path(target).parts
        ):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    real = os.replace
    monkeypatch.setattr(os, "replace", replace_or_die)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for count in range(100):
        jobs = Jobs(tmp_path / f"{count}/out", tmp_path / f"{count}/store")
        step_directory(jobs.out, 1)
        bad = (step_directory(jobs.out, 2, is_bad=True) / "model.pt").read_bytes()
        (jobs.out / "latest").write_text("step_2")
        lives = iter(range(count))
        try:
            jobs.start()
            break
        except Killed:
            assert (jobs.out / (jobs.out / "latest").read_text() / "optim.pt").exists()
            lives = iter(range(1000))
            assert jobs.start() == "step_1"
        finally:
            jobs.kill()
        assert jobs.listing() == ["latest", "step_1"]
        assert (jobs.out / "latest").read_text() == "step_1"
        assert bad in [p.read_bytes() for p in jobs.store.rglob("files/step_2/model.pt")]
    assert 5 < count < 99


def test_after_a_bad_save_the_job_goes_back_to_before_it(alone):
    alone.start()
    paths = [aged(save(state(step), alone.out / f"step-{step}.pt")) for step in (1, 2, 3)]
    alone.end(1, bad_since=paths[1].stat().st_mtime_ns / 1e9)
    assert alone.restart() == "step-1.pt" and alone.aside() == ["step-2.pt", "step-3.pt"]


def test_only_a_job_that_dies_in_its_own_first_save_starts_afresh(alone):
    alone.start()
    for _ in range(2):
        aged(cut(save(state(1), alone.out / "step-1.pt")))
        alone.end(1)
        assert alone.restart() is None and alone.listing() == []
    aged(cut(save(state(1), alone.out / "step-1.pt")))
    with pytest.raises(BadCheckpoint):
        alone.start()


def test_the_folders_that_a_jobs_attempts_made_are_one_run(alone):
    alone.start()
    for step, folder in enumerate(("monday/09-00", "monday/17-30", "tuesday/08-15"), 1):
        aged(save(state(step), alone.out / folder / "last.pt"))
        alone.end(1)
        assert alone.restart() == f"{folder}/last.pt"
    for fold in "ab":
        aged(save(state(9), alone.out / f"fold-{fold}/last.pt"))
    with pytest.raises(AmbiguousRef, match="takes no glob"):
        alone.start()
    assert alone.start(command=["train"]) is None and "several" in alone.attempt.doubt


def test_each_attempt_is_recorded(alone):
    path = aged(save(state(1), alone.out / "step-1.pt"))
    alone.start(job="41")
    alone.end(9)
    alone.restart()
    first, second = read_attempts(folder_of(alone.store, str(alone.out)))
    assert (first.job, first.status, first.resumed_from, first.left) == (
        "41",
        9,
        str(path),
        [path.name],
    )
    assert first.began <= first.ended <= second.began and second.ended is None
    assert first.host == os.uname().nodename


def test_a_directory_that_is_not_there_yet_is_no_glob(tmp_path):
    save(state(1), tmp_path / "out1/step-1.pt")
    jobs = Jobs(tmp_path / "out[1]", tmp_path / "store")
    assert jobs.start() is None
    jobs.kill()


@pytest.mark.parametrize("seed", range(3))
def test_whatever_befalls_a_run_it_resumes_from_its_newest_good_save(run, jobs, seed):
    """The model is the list of good steps that the user has not taken away."""
    choose, good, job = random.Random(seed), [1], "0"
    jobs.start(job=job)
    saved(run, step := 1)
    for _ in range(6):
        for event in choose.choices(["save", "save", "nan", "cut"], k=choose.randrange(3)):
            step += 1
            (path,) = saved(run, step, scale=NAN if event == "nan" else 1)
            if event == "cut":  # long after its verdict
                aged(cut(path))
            good += [step] * (event != "nan")
        jobs.kill() if (is_killed := choose.random() < 0.3) else jobs.end(1)
        order, event = {}, choose.choice(["requeue", "new job", "delete", "touch", "from"])
        newest = run / f"step-{good[-1]}.pt"
        if event == "delete" and len(good) > 1 and not is_killed and good[-2] == good[-1] - 1:
            newest.unlink()
            good.pop()
        elif event == "touch" and newest.exists():
            os.utime(run / "step-1.pt")
        elif event == "from" and len(good) > 1:
            good.pop()
            order = {"start": str(good[-1])}
        job = job if event == "requeue" else f"{job}0"
        assert jobs.start(job=job, **order) == f"step-{good[-1]}.pt", event
        steps = [int(name[5:-3]) for name in jobs.listing()]
        assert max(steps) == good[-1] == torch.load(run / f"step-{good[-1]}.pt")["step"]
