"""Each save knows the job and the attempt that wrote it."""

import html
import json
import os
import re
import time

import pytest
from daemons import cli
from saves import save, weights

from ckptd.store import attempts, disk
from ckptd.store.attempts import Attempt
from ckptd.types.errors import CkptdError

SAVES_AND_FAILS_ONCE = """
step = 2 if latest else 1
os.makedirs(sys.argv[1], exist_ok=True)
shutil.copy(f"made/step-{step}.pt", sys.argv[1])
sys.exit(2 - step)
"""


@pytest.fixture
def made(tmp_path):
    for step in (1, 2):
        save({"step": step, **weights(step)}, tmp_path / f"made/step-{step}.pt")


def written_at(daemon, step, at, run="a"):
    path = save(weights(step), daemon.runs.parent / f"step-{step}.pt")
    os.utime(path, (at, at))
    (daemon.runs / run).mkdir(exist_ok=True)
    report = daemon.client.wait(path.rename(daemon.runs / run / path.name))
    return report.job, report.attempt


def test_a_daemon_goes_by_the_attempts_in_its_store(node):
    daemon, now = node("one"), int(time.time())
    (folder := attempts.folder_of(daemon.store, str(daemon.runs / "a"))).mkdir(parents=True)
    for number, (began, ended) in enumerate([(90, 80), (60.5, None), (40, 30), (None, None)], 1):
        attempt = Attempt(number=number, directory=str(daemon.runs / "a"), job=f"j{number}")
        attempt.began, attempt.ended = began and now - began, ended and now - ended
        attempt.linked = [str(daemon.runs / "linked")]
        attempts.write(folder, attempt)
    nobody = None, None
    expected = {95: nobody, 85: ("j1", 1), 70: nobody, 61: ("j2", 2), 35: ("j3", 3), 9: nobody}
    for step, (age, author) in enumerate(expected.items()):
        assert written_at(daemon, step, now - age) == author
    assert written_at(daemon, 7, now - 35, "linked") == ("j3", 3)
    assert written_at(daemon, 8, now - 35, "ab") == nobody
    (touched := daemon.runs / "a/step-1.pt").touch()
    assert daemon.client.wait(touched).attempt == 1


def test_a_daemon_keeps_what_it_is_told_across_a_restart(node):
    daemon, now = node("one"), time.time()
    daemon.client._tell_attempt(str(daemon.runs / "a"), "<7>\udcff", 30, attempt=4, began=now - 9)
    for path, began in (("/elsewhere", now), ("runs", now), (str(daemon.runs), float("nan"))):
        with pytest.raises(CkptdError, match=r"not in a watched|An attempt needs"):
            daemon.client._tell_attempt(path, "8", 30, attempt=1, began=began)
    daemon.kill()
    daemon = node("one")
    assert written_at(daemon, 1, now) == ("<7>\udcff", 4)
    (link,) = set(re.findall(r'href="(save\?[^"#]+)', daemon.get("/?run=runs/a")[1]))
    assert "Written by<dd>job <code>&lt;7&gt;" in daemon.get(f"/{html.unescape(link)}")[1]


def test_a_job_tells_its_server_of_each_attempt(run, served, made):
    job = served(SAVES_AND_FAILS_ONCE, "--job", "nightly", "--restarts", 1, arguments=[run.path])
    assert job.status() == 0
    listed = json.loads(cli("ls", run.name, "--json", "--server", run.daemon.grpc).stdout)
    assert [(each["job"], each["attempt"]) for each in listed] == [("nightly", 2), ("nightly", 1)]


@pytest.mark.slow
def test_a_jobs_own_daemon_knows_each_attempt(tmp_path, start, made):
    job = start("out", SAVES_AND_FAILS_ONCE, "--job", "7", "--restarts", 1, arguments=["out"])
    assert job.status() == 0
    reports = (r.report for r in disk.read_catalog(tmp_path / "out.ckptd").catalog.mirrored())
    assert {(r.step, r.job, r.attempt) for r in reports} == {(1, "7", 1), (2, "7", 2)}
