"""`ckptd run` from start to end, with real daemons."""

import fcntl
import json
import os
import socket
from dataclasses import replace

import certificates
import pytest
from daemons import CKPTD, cli, until
from jobs import Job, is_alive, plan_for
from saves import cut, diverged, save, weights

from ckptd.job.verdicts import JobVerdicts
from ckptd.verify.offline import Checker

ROLLS_BACK = """
out = pathlib.Path(sys.argv[1])
out.mkdir(exist_ok=True)
with open("starts", "a") as starts:
    start = starts.tell()
    starts.write("x")
say("from", latest and os.path.basename(latest))
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
def save(source, name):
    shutil.copyfile(source, out / name)
if start == 0:
    save("good.pt", "step-1.pt")
if start < 2:  # the same bytes under the same name, twice
    save("nan.pt", "step-2.pt")
    time.sleep(100)
import ckptd
with ckptd.Client() as client:
    say("old save:", client.wait(out / "step-1.pt").status, *os.listdir(out))
save("good.pt", "step-3.pt")
"""


@pytest.fixture(autouse=True)
def sources(tmp_path):
    save(weights(), tmp_path / "good.pt")
    save(diverged(), tmp_path / "nan.pt")


def assert_rolled_back(job):
    assert job.status() == 0
    assert job.lines()[:3] == ["from None", "from step-1.pt", "from step-1.pt"]
    assert job.lines()[3:] == ["old save: valid step-1.pt"]
    assert "ckptd: 4 saves judged: 2 valid, 2 suspect, with 2 restarts" in job.errors()
    assert all(line.startswith("ckptd: ") for line in job.errors().splitlines())


def test_a_run_that_goes_to_nan_rolls_back_and_a_requeued_job_finds_its_mirrors(start, tmp_path):
    out = tmp_path / "lr=0.1"  # it does not exist yet, and is no NAME=DIR
    (tmp_path / "job.toml").write_text("stop_on_bad = true\nkeep_last = 1\nwatch = ['other']")
    flags = ["--config", "job.toml", "--poll", "--scan-interval=0.2", "--settle", 0.2]
    flags += ["--exclude", "a", "--exclude", "b", "--log-format", "json", "--job", 7]
    job = start(out.name, ROLLS_BACK, *flags, arguments=[out], env={"CKPTD_RESTARTS": "5"})
    assert_rolled_back(job)
    assert sorted(os.listdir(out)) == ["step-1.pt", "step-3.pt"]
    store = tmp_path / "lr=0.1.ckptd"
    assert len(list(store.glob("set-aside/*/files/step-2.pt"))) == 2
    log = [json.loads(line) for line in (store / "job.log").read_text().splitlines()]
    assert log[-1]["message"] == "Stopped."
    assert not list(store.glob("mirrors/*/files/step-1.pt"))  # as the config file says

    for path in out.iterdir():
        path.unlink()
    script = (
        "say(os.path.basename(latest), open(latest, 'r+b').read() == open('good.pt', 'rb').read())"
    )
    job = start(out, script, "--job", 7)
    assert job.status() == 0 and job.lines() == ["step-3.pt True"]
    assert os.listdir(out) == ["step-3.pt"]


def test_it_rolls_back_by_a_servers_verdicts_too(served, run):
    assert_rolled_back(served(ROLLS_BACK, "--stop-on-bad", "--restarts", 5, arguments=[run.path]))


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--stop-on-bad"], 1)])
def test_the_last_verdict_is_waited_for(served, run, tmp_path, flags, status):
    cut(tmp_path / "good.pt")
    job = served("shutil.copyfile('good.pt', sys.argv[1])", *flags, arguments=[run / "step-1.pt"])
    assert job.status() == status
    assert "truncated" in job.errors() and "1 save judged: 1 invalid." in job.errors()


def test_the_count_is_a_lower_bound_once_saves_come_and_go_between_polls(run, tmp_path):
    plan = replace(plan_for(run.path, tmp_path / "store"), server=run.daemon.grpc)
    verdicts = JobVerdicts(plan, lambda: run.client, Checker(), pytest.fail)
    verdicts.poll(is_before_the_job=True)
    for path in [save(weights(), run / f"step-{step}.pt") for step in (1, 2)]:
        run.client.wait(path)
    verdicts.poll()
    assert len(verdicts.saves()) == 2 and not verdicts.may_lack_some()
    (run / "step-1.pt").unlink()
    until(lambda: verdicts.poll() or verdicts.may_lack_some())


def test_it_does_not_train_over_saves_that_are_all_bad(served, run):
    cut(save(weights(), run / "step-1.pt"))
    job = served("say('training')")
    assert job.status() == 1 and job.lines() == [] and "No checkpoint" in job.errors()


@pytest.mark.parametrize("is_made_by_the_command", [False, True])
def test_stop_on_bad_judges_what_the_daemon_does_not(served, run, tmp_path, is_made_by_the_command):
    """These saves lie behind a link, which the daemon does not follow."""
    (tmp_path / "scratch").mkdir()
    script = "shutil.copyfile('nan.pt', sys.argv[1] + '/step-1.pt')"
    if is_made_by_the_command:
        script = f"os.symlink(sys.argv[2], sys.argv[1]), {script}"
    else:
        (run / "mine").symlink_to(tmp_path / "scratch")
    job = served(script, "--stop-on-bad", arguments=[run / "mine", tmp_path / "scratch"])
    assert job.status() == 1 and "non_finite" in job.errors()


def test_a_second_job_is_refused_and_so_is_one_beside_a_command_that_lives_on(served, run):
    first = served("say('training'), hold()")
    first.says("training")
    again = ["run", run.path, "--server", run.daemon.grpc, "--", "echo", "started"]
    done = cli(*again)
    assert (done.returncode, done.stdout) == (2, "") and "same --job" in done.stderr
    first.family()
    first.process.kill()
    first.process.wait()
    done = cli(*again)
    assert (done.returncode, done.stdout) == (2, "") and "has outlived" in done.stderr


ASKS_TWICE = """
import ckptd
for step in (1, 2):
    say("waiting")
    hold()
    shutil.copyfile("good.pt", f"runs/step-{step}.pt")
    with ckptd.Client() as client:
        say(client.wait(f"runs/step-{step}.pt").status)
hold()
"""


def test_training_outlives_the_daemon_and_no_daemon_outlives_the_job(start, runs, tmp_path):
    keys = certificates.issue(tmp_path)
    flags = ["--tls-cert", "server.pem", "--tls-key", "server.key", "--token-file", "reader"]
    job = start(runs, ASKS_TWICE, "--store", "store", *flags)
    job.says("waiting")
    job.daemon().terminate()  # as scancel does, before the trainer's last save
    job.release()
    job.says("waiting", 2)
    assert "has died" not in job.errors() and "s3cret" not in " ".join(job.daemon().cmdline())
    job.daemon().kill()
    until(lambda: "daemon is running" in job.errors())
    job.release()
    job.says("valid", 2)

    daemon = job.daemon()
    (trainer,) = [p for p in job.family() if is_alive(p) and ASKS_TWICE in p.cmdline()[-1]]
    job.process.kill()
    until(lambda: not is_alive(daemon))
    with (keys / "store/lock").open() as lock:
        until(lambda: can_lock(lock))
    assert is_alive(trainer)


def can_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@pytest.mark.slow
def test_jobs_on_one_directory_share_a_daemon_and_others_do_not(start, runs, tmp_path):
    script = "say(os.environ['CKPTD_SERVER']), say('training'), time.sleep(100)"
    nodes = [start(runs, script, "--stop-on-bad", "--job", 1, label=f"node{n}") for n in range(2)]
    other = start(tmp_path / "elsewhere/runs", script, "--stop-on-bad", label="other")
    for job in (*nodes, other):
        job.says("training")
    assert nodes[0].lines() == nodes[1].lines() != other.lines()
    assert sum("Another ckptd has the store" in job.errors() for job in nodes) == 1
    save(diverged(), runs / "step-1.pt")
    assert [job.status() for job in nodes] == [1, 1]
    assert other.process.poll() is None


@pytest.mark.slow
def test_training_goes_on_if_the_daemon_cannot_start_or_does_not_watch(start, runs, run):
    path = save(weights(), runs / "step-1.pt")
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for flags, why in [
            (["--grpc", address], "Cannot listen"),
            (["--server", run.daemon.grpc, "--keep-last", 1], "does not watch"),
        ]:
            job = start(runs, "say(latest), sys.exit(7)", *flags)
            assert job.status() == 7 and job.lines() == [str(path)] and why in job.errors()
    assert "ignores --keep-last" in job.errors()


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("runs touch began", "then `--`"),
        ("runs -- {latest}", "first word"),
        ("good.pt -- touch began", "not a directory"),
        ("runs --token-file absent -- touch began", "token file"),
        ("runs --remote bucket/x -- touch began", "s3://bucket/prefix"),
        ("runs --store runs/store -- touch began", "inside the watched directory"),
        ("runs --server 127.0.0.1:1 -- touch began", "may be out of reach"),
        ("runs --from 5 --fresh -- touch began", "excludes --fresh"),
        ("runs --name a/b -- touch began", "--name takes"),
    ],
)
def test_a_wrong_setting_is_refused_before_training(runs, tmp_path, words, why):
    done = cli("run", *words.split(), cwd=tmp_path, env={"XDG_STATE_HOME": str(tmp_path)})
    assert done.returncode == 2 and why in done.stderr
    assert not (tmp_path / "began").exists() and not os.listdir(runs)


def test_a_command_that_does_not_exist_is_not_restarted(run, tmp_path):
    flags = ["--server", run.daemon.grpc, "--restarts", "2"]
    with Job(tmp_path, [*CKPTD, "run", run.path, *flags, "--", "./absent"]) as job:
        assert job.status() == 127 and job.errors().count("Cannot run ./absent") == 1


def test_a_shell_completes_its_options():
    words = {"_CKPTD_COMPLETE": "bash_complete", "COMP_WORDS": "ckptd run out --rest"}
    assert cli(env=words | {"COMP_CWORD": "3"}).stdout == "plain,--restarts\n"


@pytest.mark.slow
def test_a_former_run_is_tagged_where_the_daemon_has_tokens(start, tmp_path):
    for name in ("reader", "admin"):
        (tmp_path / name).write_text(name)
    (tmp_path / "out").mkdir()
    flags = "--token-file", "reader", "--admin-token-file", "admin"
    assert start("out", "shutil.copyfile('good.pt', 'out/step-1.pt')", *flags).status() == 0
    job = start("out", "", "--fresh", *flags)
    assert job.status() == 0 and "out/step-1.pt is tagged former-run-2" in job.errors()
