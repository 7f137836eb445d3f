"""What is stored for evaluators does not grow without end."""

import asyncio
import contextlib
import random
import time

import pytest
from daemons import until
from evaluators import SCRIPT, begun, evaluating, saved, scores, trained
from saves import save

from ckptd.cluster.bucket import Bucket
from ckptd.daemon.interests import LINGER_SECONDS, Interests
from ckptd.store import ledger as ledgers
from ckptd.store.disk import Disk
from ckptd.store.marks import SCORING, Mark, Result
from ckptd.store.retention import Policy, Rule


@contextlib.contextmanager
def ledger_of(daemon):
    async def has_source(record):
        return False

    with contextlib.closing(Disk(daemon.store)) as disk:
        yield ledgers.Ledger(disk, Policy(Rule(keep_last=1)), has_source)


def test_a_backlog_outlasts_a_restart_but_not_its_evaluator_for_long(serve, tmp_path):
    daemon = serve("--keep-last", 1)
    (tmp_path / "hold").touch()
    saved(daemon, 1, rotate=True)
    with evaluating(tmp_path, daemon):
        until(lambda: begun(tmp_path))
    for step in (2, 3):
        saved(daemon, step, rotate=True)
    daemon.stop()

    async def mirrors_after(seconds):
        with ledger_of(daemon) as ledger:
            Interests(ledger, None).end_lapsed(time.monotonic() + seconds)
            await ledger.tidy()
            return sorted(record.report.step for record in ledger.catalog.mirrored())

    assert asyncio.run(mirrors_after(LINGER_SECONDS - 10)) == [1, 2, 3]
    assert asyncio.run(mirrors_after(LINGER_SECONDS + 1)) == [3]


def test_old_scores_go_unless_their_save_is_still_there(serve, monkeypatch):
    monkeypatch.setattr(ledgers, "MOST_SCORINGS", 3)
    daemon = serve()
    daemon.client.score(saved(daemon, 1).name, accuracy=1)
    daemon.stop()

    async def score_others():
        with ledger_of(daemon) as ledger:
            for step in range(2, 9):
                result = Result("runs/a/step-*.pt", time.time_ns(), "e", (("accuracy", step),))
                name = f"runs/a/step-{step}.pt"
                await ledger.set_mark(Mark(time.time_ns(), name, "0" * 40, SCORING, result=result))

    asyncio.run(score_others())
    with ledger_of(daemon) as ledger:
        (scorings,) = ledger.catalog.scorings.values()
    assert [dict(mark.result.scores)["accuracy"] for mark in scorings] == [1, 6, 7, 8]


@pytest.mark.slow
def test_old_scores_leave_the_bucket_and_etcd_but_not_that_of_a_kept_save(etcd, node, tmp_path):
    def marks():
        return len(list((tmp_path / "far/.ckptd/marks").glob("*.json")))

    remote = ("--remote", url := f"file://{tmp_path}/far")
    first = node("a", *remote)
    first.client.score(saved(first, 1).name, accuracy=1)
    until(lambda: marks() and list((tmp_path / "far/.ckptd/manifests").glob("*.json")))
    first.stop()
    bucket = Bucket(url)
    for step in range(2, ledgers.MOST_SCORINGS + 5):
        result = Result("runs/a/step-*.pt", time.time_ns(), "e", (("accuracy", 0.5),))
        name = f"runs/a/step-{step}.pt"
        bucket.put_mark(Mark(time.time_ns(), name, "0" * 40, SCORING, result=result))

    fresh = node("b", *remote, *etcd.flags, watch=[])
    until(lambda: fresh.client.ls(), 120)
    assert fresh.client.load("runs/a@max:accuracy", select="step") == 1
    fresh.client.score("runs/a", loss=1)
    until(lambda: marks() == ledgers.MOST_SCORINGS + 2)
    keys = ("get", "--prefix", "", "--keys-only")
    until(lambda: etcd.control(*keys).stdout.count("/marks/") == ledgers.MOST_SCORINGS + 2)


@pytest.mark.slow
def test_a_long_backlog_stays_within_the_cap_and_what_is_lost_is_counted(serve, tmp_path):
    size = save(trained(1), tmp_path / "step-1.pt").stat().st_size
    daemon = serve("--keep-last", 1, "--max-store-size", cap := int(size * 4.9))
    (tmp_path / "hold").touch()
    saved(daemon, 1, rotate=True)
    with evaluating(tmp_path, daemon, "--backlog", 100):
        until(lambda: begun(tmp_path))
        for step in range(2, 13):
            assert saved(daemon, step, rotate=True).mirrored
            until(lambda: sum(r.bytes for r in daemon.client.ls() if r.mirrored) <= cap, 10)
        until(lambda: not any(report.source_exists for report in daemon.client.ls()))
        (tmp_path / "hold").unlink()
        until(lambda: 12 in scores(daemon))
        assert list(scores(daemon)) == begun(tmp_path)
        assert begun(tmp_path)[-3:] == [10, 11, 12]
        until(lambda: daemon.metric("evaluations_skipped_total") == 12 - len(begun(tmp_path)), 10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_every_save_gets_its_score_whoever_is_killed_when(serve, tmp_path, seed):
    def start():
        return stack.enter_context(evaluating(tmp_path, daemon, script=f"sleep 0.3 {SCRIPT}"))

    chance, daemon = random.Random(seed), serve("--keep-last", 1)
    with contextlib.ExitStack() as stack:
        evaluators = [start(), start()]
        saved(daemon, 1, rotate=True)
        until(lambda: scores(daemon))
        for step in range(2, 16):
            saved(daemon, step, rotate=True)
            time.sleep(chance.random() / 2)
            if (victim := chance.randrange(3)) < 2:
                evaluators[victim].kill()
                evaluators[victim] = start()
            else:
                daemon.kill()
                daemon = serve("--keep-last", 1, grpc=daemon.grpc)
        until(lambda: scores(daemon) == {step: step for step in range(1, 16)})
    assert not any(row.failures for row in daemon.client.history("runs/a"))
