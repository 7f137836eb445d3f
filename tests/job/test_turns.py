"""One job at a time in a directory, and one choice for all of its nodes."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from daemons import until

from ckptd.job import turns
from ckptd.store import attempts
from ckptd.types.errors import CkptdError


@pytest.fixture(params=["on one host", "on several"])
def node(request, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "BEAT_SECONDS", 0.1)
    with contextlib.ExitStack() as stack:

        def new(job, notes=None):
            if request.param == "on several":
                monkeypatch.setattr(turns, "this_machine", lambda: str(time.monotonic_ns()))
            each = turns.Turns(
                tmp_path,
                [tmp_path / "running"],
                "out",
                job,
                ([] if notes is None else notes).append,
            )
            stack.callback(each.close)
            return each

        yield new


def lead(folder, attempt, save):
    assert not attempt.began
    attempts.write(folder, replace(attempt, job="1", began=1.0, resumed_from=save))


def test_another_job_is_refused_until_the_first_has_gone(node, tmp_path):
    first, second = node("1"), node("2")
    lead(tmp_path, first.take(), "a")
    with pytest.raises(CkptdError, match=r"Job 1 on .* is using out"):
        second.take()
    first.close()
    assert second.take() == attempts.Attempt(number=2)


def test_nodes_take_one_choice_which_waits_until_no_command_runs(node, tmp_path):
    notes = []
    fast, slow = node("1", notes), node("1")
    with ThreadPoolExecutor() as threads:
        first = fast.take()
        joining = threads.submit(slow.take)
        lead(tmp_path, first, "a")
        assert joining.result().resumed_from == "a"
        fast.ended()
        restarting = threads.submit(fast.take)
        until(lambda: notes)
        assert not restarting.done()
        slow.ended()
        lead(tmp_path, restarting.result(), "b")
        fast.close()
        assert slow.take().resumed_from == "b"


def test_a_host_that_has_died_holds_no_job_up_and_leaves_no_stale_choice(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(turns, "this_machine", lambda: str(time.monotonic_ns()))
    dead = turns.Turns(tmp_path, [tmp_path / "running"], "out", "1", print)
    lead(tmp_path, dead.take(), "a")
    dead._closed.set()  # its file stays
    with contextlib.closing(
        turns.Turns(tmp_path, [tmp_path / "running"], "out", "1", print)
    ) as requeued:
        assert requeued.take() == attempts.Attempt(number=2)
