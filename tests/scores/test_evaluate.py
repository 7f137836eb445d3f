"""`ckptd evaluate` against real daemons."""

import contextlib
import json
import sys
import time

import psutil
import pytest
import safetensors.torch
import torch
from daemons import cli, following, until
from evaluators import SCRIPT, begun, evaluate, evaluating, saved, scores, trained
from jobs import is_alive
from saves import codes, diverged, save
from servers import Receiver

import ckptd
from ckptd.cli.by_path import StoreClient
from ckptd.cli.evaluator import Evaluator
from ckptd.client.evaluation import Evaluation
from ckptd.objects.options import Options
from ckptd.v1.scores_pb2 import TakeRequest


def mirrored(daemon):
    return sorted(report.step for report in daemon.client.ls("runs/a") if report.mirrored)


def test_each_valid_save_is_evaluated_once_and_in_order_across_restarts(serve, runs, tmp_path):
    for step in (1, 2, 3):  # older than the store, so only the last has a verdict unasked
        save(trained(step), runs / f"a/step-{step}.pt")
    daemon = serve()
    daemon.client.wait(save({"model": diverged(), "step": 4}, runs / "a/step-4.pt"))
    assert evaluate(tmp_path, daemon).returncode == 0
    assert begun(tmp_path) == [1, 2, 3]
    daemon.stop()
    daemon = serve()
    save(trained(5), runs / "a/step-5.pt")  # nothing waits for its verdict
    assert evaluate(tmp_path, daemon).returncode == 0
    assert begun(tmp_path) == [1, 2, 3, 5]
    assert scores(daemon) == {1: 1, 2: 2, 3: 3, 5: 5}

    export = evaluate(tmp_path, daemon, "--every", 2, script="cp {path} export-$CKPTD_STEP; echo 7")
    assert export.returncode == 0
    assert [path.name for path in tmp_path.glob("export-*")] == ["export-2"]
    assert (tmp_path / "export-2").read_bytes() == (runs / "a/step-2.pt").read_bytes()
    assert not list(tmp_path.glob("ckptd-evaluate-*"))


def test_the_copy_is_converted_and_its_name_means_nothing_to_a_shell(run, tmp_path):
    run.client.wait(save(trained(1), run / "it's $(touch odd) 1.pt"))
    for flags, name in (((), "whole.pt"), (("--select", "model", "--to", "safetensors"), "flat")):
        done = evaluate(tmp_path, run.daemon, *flags, ref=run.name, script=f"cp {{path}} {name}")
        assert done.returncode == 0, done.stderr
    assert torch.load(tmp_path / "whole.pt")["step"] == 1
    flat = safetensors.torch.load((tmp_path / "flat").read_bytes())
    assert torch.equal(flat["fc.weight"], trained(1)["model"]["fc.weight"])
    assert not (tmp_path / "odd").exists()


def test_a_failed_command_is_recorded_and_holds_up_no_other(run, tmp_path):
    for step in (1, 2):
        saved(run.daemon, step, run.path.name)
    script = "[ $CKPTD_STEP = 1 -a ! -e mended ] && { echo 1 >> tries; echo OOM >&2; exit 3; }"
    script += SCRIPT
    done = evaluate(tmp_path, run.daemon, "--name", "e", ref=run.name, script=script)
    assert done.returncode == 1
    assert (tmp_path / "tries").read_text().split() == ["1"] * 3
    first, second = run.client.history(run.name)
    assert first.failures == {"e": "The command ended with status 3. Its output ends: OOM"}
    assert (first.status, first.scores, second.scores) == ("valid", {}, {"accuracy": 2})

    (tmp_path / "mended").touch()
    for flags, steps in (((), [2]), (("--retry-failed",), [2, 1])):
        done = evaluate(tmp_path, run.daemon, "--name", "e", *flags, ref=run.name, script=script)
        assert (done.returncode, begun(tmp_path)) == (0, steps)
    assert [row.failures for row in run.client.history(run.name)] == [{}, {}]


def test_what_can_never_work_is_refused_and_not_recorded(run, tmp_path):
    saved(run.daemon, 1, run.path.name)
    server = ("--once", "--server", run.daemon.grpc)
    for arguments, status, words in (
        ((run.name, "--", "no-such-program"), 2, "Cannot run no-such-program"),
        ((run.name, "--expect", "accuracy", "--", "true"), 2, "Quote it for the shell"),
        ((run.name, "--name", "a b", "--", "true"), 2, "cannot name an evaluator"),
        (("runs/typo", "--", "true"), 1, "No checkpoint matches runs/typo"),
    ):
        done = cli("evaluate", *server, *arguments, cwd=tmp_path)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert run.client.history(run.name)[0].failures == {}


@pytest.mark.slow
def test_a_save_that_lacks_the_selection_fails_and_is_not_taken_for_ever(run, tmp_path):
    saved(run.daemon, 1, run.path.name)
    done = evaluate(tmp_path, run.daemon, "--name", "e", "--select", "ema", ref=run.name)
    assert done.returncode == 1
    assert "ema" in run.client.history(run.name)[0].failures["e"]


@pytest.mark.slow
def test_with_no_daemon_it_retries_and_names_the_saves_that_it_cannot_have(serve, runs, tmp_path):
    daemon = serve("--keep-last", 1)
    for step in (1, 2):
        saved(daemon, step)
    until(lambda: mirrored(daemon) == [2])
    daemon.client._score("runs/a/step-2.pt", {}, evaluator="e", failure="OOM")
    daemon.stop()
    flags = ("--store", daemon.store, "--name", "e", "--retry-failed")
    done = evaluate(tmp_path, None, *flags, ref=str(runs / "a"))
    assert (done.returncode, begun(tmp_path)) == (2, [2])
    assert "mirrors that runs/a/step-1.pt would need" in done.stderr


def test_with_no_daemon_an_unjudged_save_or_an_empty_ref_is_no_success(serve, runs, tmp_path):
    def outcome(*flags, ref=runs / "a"):
        done = evaluate(tmp_path, None, "--store", daemon.store, *flags, ref=str(ref))
        return done.returncode, done.stderr

    save(trained(1), runs / "a/step-1.pt")  # older than the store, so it gets no verdict unasked
    save(trained(2), runs / "a/step-2.pt")
    daemon = serve()
    until(lambda: mirrored(daemon) == [2])
    daemon.stop()
    save(trained(3), runs / "a/step-3.pt")
    status, errors = outcome()
    assert (status, begun(tmp_path)) == (2, [2])
    assert "mirrors that runs/a/step-1.pt, runs/a/step-3.pt would need" in errors.replace(
        " and", ","
    )
    assert outcome("--every", 2)[0] == 0
    status, errors = outcome(ref=runs / "typo")
    assert (status, "No checkpoint matches runs/typo" in errors) == (1, True)


@pytest.mark.slow
def test_it_may_start_before_its_store_and_its_run_and_idles_cheaply(serve, runs, tmp_path):
    def says(words):
        until(lambda: words in (tmp_path / "evaluate.log").read_text())

    with evaluating(tmp_path, None, "--store", tmp_path / "store", ref=str(runs / "a")) as process:
        says("is not a store of ckptd yet")
        daemon = serve()
        saved(daemon, 1)
        until(lambda: scores(daemon), 20)
        daemon.stop()
        says("No daemon is running")
        time.sleep(3)
        before = psutil.Process(process.pid).io_counters().read_count
        time.sleep(5)  # nothing is to happen, so there is no condition
        assert psutil.Process(process.pid).io_counters().read_count - before < 10
        saved(daemon := serve(), 2)
        until(lambda: len(scores(daemon)) == 2, 20)


def test_a_job_that_starts_later_is_found_though_another_daemon_answers(run, tmp_path):
    def find():
        return (StoreClient(tmp_path / "store", {}) if finds.pop() else run.client), "out"

    finds = [True, False]
    request = TakeRequest(evaluator="e")
    evaluator = Evaluator(find, request, Evaluation(command=["true"], options=Options()))
    with contextlib.ExitStack() as claims, pytest.raises(ckptd.Unavailable, match="got the store"):
        evaluator._take(claims)


def test_the_backlog_outlives_rotation_within_its_bound(serve, tmp_path):
    daemon = serve("--keep-last", 1)
    (tmp_path / "hold").touch()
    saved(daemon, 1, rotate=True)
    with evaluating(tmp_path, daemon, "--backlog", 3):
        until(lambda: begun(tmp_path))
        for step in range(2, 7):
            saved(daemon, step, rotate=True)
        until(lambda: mirrored(daemon) == [1, 4, 5, 6])
        until(lambda: daemon.metric("evaluations_skipped_total") == 2)
        daemon.stop()
        daemon = serve("--keep-last", 1, grpc=daemon.grpc)
        (tmp_path / "hold").unlink()
        until(lambda: mirrored(daemon) == [6] and 6 in scores(daemon))
    assert begun(tmp_path) == [1, 4, 5, 6]
    assert scores(daemon) == {1: 1, 4: 4, 5: 5, 6: 6}
    assert [s[1:3] for s in daemon.samples("score")] == [({"run": "runs/a", "name": "accuracy"}, 6)]


def test_evaluators_of_a_cluster_share_the_work_of_one_that_dies(etcd, node, tmp_path):
    a, b, c = (node(name, *etcd.flags, "--keep-last", 1) for name in "abc")
    (tmp_path / "hold").touch()
    script = f"echo $$ > pid-$CKPTD_STEP\n{SCRIPT}"
    saved(a, 1, rotate=True)
    with evaluating(tmp_path, b, script=script) as doomed:
        until(lambda: begun(tmp_path))
        command = psutil.Process(int((tmp_path / "pid-1").read_text()))
        with evaluating(tmp_path, c, script=script):
            for step in (2, 3, 4):
                saved(a, step, rotate=True)
            until(lambda: begun(tmp_path) == [1, 2])
            doomed.kill()
            until(lambda: not is_alive(command))
            (tmp_path / "hold").unlink()
            until(lambda: len(scores(a)) == 4)
    assert sorted(begun(tmp_path)) == [1, 1, 2, 3, 4]
    assert not list(tmp_path.glob("ckptd-evaluate-*"))


def test_a_low_score_raises_the_alarm_though_later_saves_have_no_score_yet(serve, tmp_path):
    def alarm():
        return daemon.metric("alarm", run="runs/a", status="suspect")

    def events():
        return [(body["event"], body["report"]["step"]) for _, body, *_ in hook.posts]

    (tmp_path / "accuracy-2").write_text("0.5")
    for step in (2, 3):
        (tmp_path / f"hold-{step}").touch()
    with Receiver() as hook:
        daemon = serve("--keep-last", 1, "--webhook", hook.url)
        saved(daemon, 1, rotate=True)
        with evaluating(tmp_path, daemon, "--name", "e", "--expect", "accuracy >= 0.7"):
            until(lambda: scores(daemon))
            saved(daemon, 2, rotate=True)
            watch = daemon.client.watch("runs/a")
            assert next(watch).step == 2
            (tmp_path / "hold-2").unlink()
            assert next(watch).step == 1  # which --keep-last alone would have dropped
            low = daemon.client.ls("runs/a/step-2.pt")[0]
            assert (low.status, codes(low)) == ("suspect", {"low_score"})
            assert "accuracy is 0.5, where >= 0.7 is expected" in low.findings[0].message

            saved(daemon, 3)
            assert (alarm(), daemon.metric("failures_total", reason="low_score")) == (1, 1)
            assert cli("status", "--server", daemon.grpc).returncode == 1
            assert daemon.client.accept("runs/a").step == 2
            assert alarm() == 0
            daemon.client.accept("runs/a", undo=True)
            assert (alarm(), until(events)) == (1, [("bad_save", 2)])

            (tmp_path / "hold-3").unlink()
            until(lambda: events() == [("bad_save", 2), ("recovered", 3)])
            assert alarm() == 0
    daemon.stop()
    assert [row.codes for row in serve().client.history("runs/a")] == [[], ["low_score"], []]


def test_a_follower_ends_on_the_best_which_is_kept_for_it(serve, tmp_path):
    daemon, link = serve("--keep-last", 1), tmp_path / "model"
    for step, accuracy in enumerate((0.3, 0.9, 0.5, 0.4), 1):
        (tmp_path / f"accuracy-{step}").write_text(str(accuracy))
    saved(daemon, 1, rotate=True)
    with evaluating(tmp_path, daemon), following(daemon.grpc, "runs/a@max:accuracy", link):
        until(link.exists)
        for step in (2, 3, 4):
            saved(daemon, step, rotate=True)
        until(lambda: len(scores(daemon)) == 4 and mirrored(daemon) == [2, 4])
        until(lambda: torch.load(link)["step"] == 2)


def test_with_no_daemon_it_goes_on_with_the_mirrors_of_a_runs_store(serve, runs, tmp_path):
    daemon, flags = serve(), ("--store", tmp_path / "store", "--select", "model")
    for step in (1, 2):
        saved(daemon, step, rotate=True)
    (tmp_path / "hold").touch()
    with evaluating(tmp_path, None, *flags, "--once", ref=str(runs / "a")) as evaluator:
        until(lambda: begun(tmp_path))
        daemon.stop()
        (tmp_path / "hold").unlink()
        assert evaluator.wait(60) == 0
    assert begun(tmp_path) == [1, 2]
    rows = json.loads(cli("history", runs / "a", "--json", *flags[:2]).stdout)
    assert [row["scores"] for row in rows] == [{"accuracy": 1}, {"accuracy": 2}]


def test_it_needs_no_torch(run, tmp_path):
    saved(run.daemon, 1, run.path.name)
    program = "import sys; sys.modules['torch'] = None; from ckptd.cli import main; main()"
    flags = ["--once", "--server", run.daemon.grpc, "--to", "safetensors", "--select", "model"]
    command = [sys.executable, "-c", program, "evaluate", run.name, *flags]
    assert psutil.Popen([*command, "--", "sh", "-c", SCRIPT], cwd=tmp_path).wait() == 0
    assert scores(run.daemon, ref=run.name) == {1: 1}


def test_scores_need_the_admin_token(serve, tmp_path):
    (tmp_path / "token").write_text("a-token-for-readers")
    daemon = serve("--token-file", tmp_path / "token", client={"token_file": tmp_path / "token"})
    saved(daemon, 1)
    with pytest.raises(ckptd.Denied, match="admin token"):
        daemon.client.score("runs/a", accuracy=1)
