"""The ways in which trainers write, as a daemon sees them."""

import os
import shutil
import threading

import pytest
import safetensors.torch
import torch
from daemons import until
from loaders import assert_same
from saves import FORMATS, codes, cut, diverged, flip, save, weights

import ckptd


def aged(path, seconds):
    os.utime(path, (0, path.stat().st_mtime - seconds))
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_a_closed_or_renamed_file_does_not_wait_to_settle(serve, runs, tmp_path, format):
    run = serve("--settle", 1000, "--scan-interval", 1000).run("a")
    run.path.mkdir()
    with (run / "1.pt").open("wb") as file:
        run.becomes("1.pt", "writing")
        file.write(save(weights(1), tmp_path / "outside", format).read_bytes())
    run.becomes("1.pt", "valid")
    save(weights(2), run / "2.pt.tmp", format).rename(run / "2.pt")
    run.becomes("2.pt", "valid")
    save(weights(3), tmp_path / "outside", format).rename(run / "3.pt")
    run.becomes("3.pt", "valid")
    shutil.copy2(aged(save(weights(4), tmp_path / "outside", format), 50), run / "4.pt")
    run.becomes("4.pt", "valid")
    assert len(run.ls()) == 4


def test_the_safetensors_writer(run):
    safetensors.torch.save_file(weights(), run / "model-7.safetensors")
    assert run.becomes("model-7.safetensors", "valid").step == 7
    assert len(run.ls()) == 1


def test_what_is_not_a_checkpoint_is_left_alone(run):
    for leaf in (
        ".hidden.pt",
        "a.pt.tmp",
        "a.pt.part",
        "tmp-checkpoint-5/a.pt",
        "train.bin",
        "log.txt",
    ):
        (run / leaf).parent.mkdir(exist_ok=True)
        (run / leaf).write_bytes(b"\1\2 not a checkpoint")
    os.mkfifo(run / "pipe.pt")
    save(weights(), run / "no-extension")
    run.becomes("no-extension", "valid")
    assert len(run.ls()) == 1 and run.failures() == {}


def test_new_subdirectories(run, tmp_path):
    save(weights(), run / "a/b/c/step-1.pt")
    save(weights(), tmp_path / "moved/deep/step-1.pt")
    (tmp_path / "moved").rename(run / "moved")
    run.becomes("a/b/c/step-1.pt", "valid")
    run.becomes("moved/deep/step-1.pt", "valid")
    save(weights(), run / "moved/deep/step-2.pt")
    run.becomes("moved/deep/step-2.pt", "valid")


def test_one_name_overwritten_again_and_again(run, tmp_path):
    saves = [save(weights(seed, rows=500), tmp_path / "source").read_bytes() for seed in range(12)]
    run.client.wait(save(weights(0, rows=500), run / "best.pth"))
    first_half_written, fetched = threading.Event(), threading.Event()

    def overwrite():
        for data in saves[1:]:
            with (run / "best.pth").open("wb", buffering=0) as file:
                file.write(data[: len(data) // 2])
                fetched.clear()
                first_half_written.set()
                fetched.wait(60)
                file.write(data[len(data) // 2 :])

    (writer := threading.Thread(target=overwrite)).start()
    while writer.is_alive():
        assert run.client.fetch(run.name, tmp_path / "got").read_bytes() in saves
        fetched.set()
    until(lambda: run.client.fetch(run.name, tmp_path / "got").read_bytes() == saves[-1])
    assert run.failures() == {}
    assert run.metric("skipped_total") > 0


def test_a_save_that_is_deleted_before_its_verdict_is_skipped(run, tmp_path):
    with (run / "step-1.pt").open("wb", buffering=0) as file:
        file.write(b"PK\3\4")
        run.becomes("step-1.pt", "writing")
        (run / "step-1.pt").unlink()
    until(lambda: run.metric("skipped_total") == 1)
    assert run.ls() == [] and run.failures() == {}


def test_neither_chmod_nor_touch_nor_a_rename_is_a_new_save(run):
    path = save(diverged(), run / "step-1.pt")
    run.becomes("step-1.pt", "suspect")
    for change in (lambda: path.chmod(0o600), path.touch):
        change()
        assert run.client.wait(path).status == "suspect"
    assert run.client.wait(path.rename(run / "step-01.pt")).status == "suspect"
    assert run.failures() == {"non_finite": 1}


def test_a_change_that_keeps_size_and_mtime_reopens_the_verdict(run, tmp_path):
    path = save(weights(), run / "step-1.pt")
    run.becomes("step-1.pt", "valid")
    before = path.stat()
    os.utime(flip(path, 5000), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert codes(run.becomes("step-1.pt", "invalid")) == {"checksum_mismatch"}
    assert_same(torch.load(run.client.fetch(run.name, tmp_path / "got")), weights())


def test_the_alarm_clears_when_the_bad_save_is_deleted(run):
    run.client.wait(save(weights(), run / "G_1.pt"))
    run.client.wait(cut(save(weights(), run / "G_2.pt")))
    run.client.wait(save(weights(), run / "D_2.pt"))
    assert run.metric("latest_checkpoint_valid") == 0
    (run / "G_2.pt").unlink()
    until(lambda: run.metric("latest_checkpoint_valid") == 1)


def test_an_infinity_is_compared_with_the_mirror_of_the_last_good_save(run):
    run.client.wait(save({"w": torch.ones(4)}, run / "last.pt"))
    for _ in range(2):
        state = {"w": torch.rand(4) * torch.tensor([1, 1, 1, float("inf")])}
        assert run.client.wait(save(state, run / "last.pt")).status == "suspect"


def test_a_rollback_is_followed(run, tmp_path):
    for step in (9000, 10000, 500):
        run.client.wait(save({"step": step}, run / f"step_{step}.pt"))
        assert torch.load(run.client.fetch(run.name, tmp_path / "got")) == {"step": step}


def test_polling_gives_a_stalled_file_its_time_and_reopens_the_verdict(serve, runs, tmp_path):
    run = serve("--poll", "--scan-interval", 0.1, "--stall-timeout", 2).run("a")
    data = save(weights(), tmp_path / "whole").read_bytes()
    cut(save(weights(), run / "step-1.pt"), 0.5)
    run.becomes("step-1.pt", "writing")
    run.becomes("step-1.pt", "invalid")
    with (run / "step-1.pt").open("ab") as file:
        file.write(data[file.tell() :])
    run.becomes("step-1.pt", "valid")
    assert len(run.ls()) == 1 and run.failures() == {"truncated": 1}
    assert run.metric("latest_checkpoint_valid") == 1
    assert run.daemon.metric("watcher_events_up") == 0


def test_a_watched_directory_that_comes_late_goes_and_comes_again(serve, tmp_path):
    daemon = serve("--scan-interval", 1000)
    assert not daemon.runs.exists()
    run = daemon.run("a")
    for step in (1, 2, 3):
        save(weights(step), run / f"step-{step}.pt")
        run.becomes(f"step-{step}.pt", "valid")
        until(lambda: daemon.metric("watcher_events_up") == 1)
        if step == 2:
            daemon.runs.rename(tmp_path / "elsewhere")
        else:
            shutil.rmtree(daemon.runs)
        until(lambda: not any(report.source_exists for report in run.ls()))
    assert_same(torch.load(daemon.client.fetch("runs", tmp_path / "got")), weights(3))


def test_a_first_start_judges_history_only_until_a_save_is_valid(serve, runs, tmp_path):
    for step in (10000, 7, 8, 9000):  # as a copy would write them
        save({"step": step}, runs / f"a/step_{step}.pt")
    flip(runs / "a/step_10000.pt", 70)
    run = serve().run("a")
    run.becomes("step_9000.pt", "valid")
    assert [(r.step, r.status) for r in run.ls()] == [(10000, "invalid"), (9000, "valid")]
    assert run.metric("checkpoints_total") == 0 and run.metric("latest_checkpoint_valid") == 0
    assert torch.load(run.client.fetch("runs/a/step_7.pt", tmp_path / "got")) == {"step": 7}


def test_saves_made_while_the_daemon_was_down_are_judged_and_counted(serve, runs):
    first = serve()
    first.client.wait(save(diverged(), runs / "a/step-1.pt"))
    first.stop()
    save(weights(), runs / "a/step-2.pt")
    cut(save(weights(), runs / "a/step-3.pt"))
    run = serve("--stall-timeout", 1).run("a")
    run.becomes("step-2.pt", "valid")
    run.becomes("step-3.pt", "invalid")
    assert run.metric("checkpoints_total") == 2 and run.failures() == {"truncated": 1}


def test_names_links_and_globs(serve, runs, tmp_path):
    (tmp_path / "link").symlink_to(runs)
    flags = ["--include", "*.weights", "--exclude", "scratch", "--allow", "non_finite:exp/ok:fc.*"]
    client = serve(*flags, watch=[f"exp={tmp_path / 'link'}"]).client
    (runs / "model.weights").write_bytes(b"")
    save(weights(), runs / "scratch/a.pt")
    assert client.wait(save(diverged(), runs / "ok/a.pt")).status == "valid"
    assert client.wait(save(diverged(), runs / "other/a.pt")).status == "suspect"
    (runs / "ok/last.pt").symlink_to("a.pt")
    (runs / "outside.pt").symlink_to(save(weights(), tmp_path / "outside.pt"))
    assert client.wait("exp/ok/last.pt").name == "exp/ok/a.pt"
    assert (
        client.fetch("exp/ok/last.pt", tmp_path / "got").read_bytes()
        == (runs / "ok/a.pt").read_bytes()
    )
    assert {r.name for r in client.ls()} == {"exp/model.weights", "exp/ok/a.pt", "exp/other/a.pt"}
    for name in ("exp/outside.pt", "exp/scratch/a.pt", "exp/../outside.pt"):
        with pytest.raises(ckptd.NoMatch):
            client.wait(name)


def test_a_long_series_is_a_data_set(run, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(1001):
        (tmp_path / f"data/sample_{number}.pt").write_bytes(b"PK")
    (tmp_path / "data").rename(run / "data")
    until(lambda: any("look like a data set" in line["message"] for line in run.daemon.log()))
    assert run.ls() == []


def test_odd_file_names_break_neither_a_listing_nor_a_scrape(run, tmp_path):
    odd = [
        "two words",
        "line\nbreak",
        os.fsdecode(b"caf\xe9"),
        'q"uote\\xe9',
        "[a]*?",
        "a@ff",
        "日本",
    ]
    for text in odd:
        name = f"{run.name}/{text}/{text}.pt"
        report = run.client.wait(
            save({text: torch.full((2,), torch.nan)}, run / f"{text}/{text}.pt")
        )
        assert (report.name, report.findings[0].tensor) == (name, text)
        assert run.client.wait(save({text: torch.ones(2)}, run / f"{text}/{text}.pt")).name == name
        assert list(torch.load(run.client.fetch(name, tmp_path / "got"))) == [text]
    assert len(run.ls()) == 2 * len(odd)
    assert run.daemon.metric("failures_total", run=f"{run.name}/caf\\xe9") == 1
    assert all("\n" not in line["message"] for line in run.daemon.log())


def test_a_sample_that_is_waited_for_is_judged_and_stays_listed(run, tmp_path):
    for number in range(40):
        save({"image": torch.rand(4)}, tmp_path / f"data/{number}.pt")
    (tmp_path / "data").rename(run / "data")
    for number in (3, 4):
        assert run.client.wait(run / f"data/{number}.pt").status == "valid"
    assert [report.source_exists for report in run.ls()] == [True, True]


def test_a_link_is_not_called_unchecked_if_its_target_is_watched(serve, runs, tmp_path):
    for name in ("watched", "other"):
        (tmp_path / name).mkdir()
        (runs / name).symlink_to(tmp_path / name)
    daemon = serve(watch=[runs, tmp_path / "watched"])
    (told,) = until(lambda: [x["message"] for x in daemon.log() if "not followed" in x["message"]])
    assert told.startswith(str(runs / "other"))
