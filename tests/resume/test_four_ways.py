"""One table of cases, put to a directory, a store, a daemon and a bucket. All four agree."""

import os
import time
import zlib
from typing import NamedTuple

import pytest
import torch
from courses import state
from daemons import Daemon, until
from saves import Reduces, cut, save

from ckptd.resume.known import KnownToDaemon, KnownToStore
from ckptd.resume.latest import find, latest
from ckptd.types.errors import AmbiguousRef, BadCheckpoint
from ckptd.verify.offline import Checker


class Case(NamedTuple):
    saves: str  # in the order of their making, each as PATH or PATH:WHAT
    chosen: object  # a path, None, or an error
    needs_verdicts: bool = False  # the files alone do not show it


CASES = {
    "none yet": Case("", None),
    "the newest": Case("step_9.pt step_10.pt", "step_10.pt"),
    "a rollback": Case("step_10.pt step_30.pt step_20.pt", "step_20.pt"),
    "cut short": Case("step_1.pt step_2.pt:cut", "step_1.pt"),
    "NaN": Case("step_1.pt step_2.pt:nan step_3.pt:nan", "step_1.pt"),
    "good again": Case("step_1.pt step_2.pt:nan step_3.pt", "step_3.pt"),
    "diverged": Case("step_100.pt step_200.pt step_300.pt:huge", "step_200.pt"),
    "all bad": Case("step_1.pt:cut step_2.pt:nan", BadCheckpoint),
    "an average with no optimizer": Case("step_800.pt ema_900.pt:weights", "step_800.pt"),
    "best is no place to resume": Case("step_5.pt best.pt:weights", "step_5.pt"),
    "last is": Case("step_5.pt last.pt", "last.pt"),
    "steps of several files": Case(
        "step_1/model.pt step_1/extra.pt step_2/model.pt step_2/extra.pt:cut", "step_1"
    ),
    "two experiments": Case("a/step_1.pt b/step_2.pt", AmbiguousRef),
    "two experiments in one folder": Case("base_step1.pt base_step2.pt new_step1.pt", AmbiguousRef),
    "two settings in one series": Case("lr=3_step1.pt lr=3_step2.pt lr=1_step2.pt", AmbiguousRef),
    "a new prefix": Case("base_step1.pt base_step2.pt new_step3.pt", "new_step3.pt"),
    "statistics alone": Case("norm.pt:statistics", None),
    "statistics and bad saves": Case("norm.pt:statistics step_1.pt:nan", BadCheckpoint),
    "only ever weights": Case("step_1.pt:weights step_2.pt:weights", "step_2.pt"),
    "a last step of weights": Case("step_1.pt step_2.pt step_3.pt:weights", "step_2.pt"),
    "a pair": Case("G_1.pt D_1.pt:critic G_2.pt D_2.pt:critic", "G_2.pt"),
    "half a pair": Case("G_1.pt D_1.pt:critic G_2.pt", "G_1.pt"),
    "rejected": Case("step_1.pt step_2.pt:rejected", "step_1.pt", True),
    "accepted": Case("step_100.pt step_200.pt step_300.pt:accepted", "step_300.pt", True),
    "the loader refuses it": Case("step_1.pt step_2.pt:unloadable", "step_1.pt", True),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (top := tmp_path_factory.mktemp("four")).joinpath("runs").mkdir()
    with Daemon(top, "--remote", f"file://{top}/bucket") as daemon:
        yield daemon


def make(run, saves):
    """Write and judge the saves in turn, with a minute between steps."""
    steps = {}
    for path, _, what in (word.partition(":") for word in saves.split()):
        top = path.partition("/")[0] if path.startswith("step") else path
        steps.setdefault(top, []).append((path, what))
    for index, (top, files) in enumerate(steps.items()):
        step = int("".join(filter(str.isdigit, top)) or 6)
        for path, what in files:
            write(run / path, what, step, seed=zlib.crc32(run.name.encode()))
            early = 50 * (what == "critic")  # it is written just after its fellow
            os.utime(run / path, (time.time() - 60 * (len(steps) - index) - early,) * 2)
        name = run.client.wait(run / top).name
        if what in ("rejected", "accepted"):
            (run.client.reject if what == "rejected" else run.client.accept)(name)
        until(lambda: not run.daemon.metric("upload_lag_seconds"))


def write(path, what, step, seed):
    scale = {"nan": float("nan"), "huge": 1000, "accepted": 1000}.get(what, 1)
    value = state(step, seed, scale)
    if what == "unloadable":
        value["counts"] = Reduces(torch._utils._rebuild_parameter, torch.arange(3), True, {})
    if what == "critic":
        value["model"] = {f"critic.{key}": tensor for key, tensor in value["model"].items()}
    if what == "statistics":
        value = {"mean": torch.rand(3) + seed % 100, "std": torch.rand(3)}
    save(value["model"] if what == "weights" else value, path)
    if what == "cut":
        cut(path)


def from_directory(run):
    path = latest(str(run.path), None, Checker(), print)
    return path and os.path.relpath(path, run.path)


def from_store(run):
    path = latest(str(run.path), str(run.daemon.store), Checker(), print)
    return path and os.path.relpath(path, run.path)


def from_daemon(run):
    known = KnownToDaemon(run.client, run.name, is_directory=False, to_resume=True)
    best = find(run.name, [known], Checker(), print, has_directory=False)
    return best and os.path.relpath(best.where, run.name)


def from_bucket(run):
    top = f"file://{run.daemon.store.parent}/bucket/{run.name}/"
    url = latest(top.rstrip("/"), None, Checker(), print)
    return url and url.removeprefix(top).partition("/")[0]


def as_a_job(run):
    """With the directory, the store and the daemon all at once."""
    where = str(run.path)
    known = [
        KnownToStore(run.daemon.store, where),
        KnownToDaemon(run.client, where, is_directory=True, to_resume=True),
    ]
    best = find(where, known, Checker(), print)
    return best and os.path.relpath(best.where, run.path)


def answer(way, run):
    try:
        return way(run)
    except (AmbiguousRef, BadCheckpoint) as error:
        return type(error)


@pytest.mark.parametrize("name", CASES)
def test_all_ways_agree(daemon, name):
    case, run = CASES[name], daemon.run(name.replace(" ", "-"))
    run.path.mkdir()
    make(run, case.saves)
    ways = [from_store, from_daemon, as_a_job] + [from_directory] * (not case.needs_verdicts)
    assert [answer(way, run) for way in ways] == [case.chosen] * len(ways)
    uploaded = None if case.chosen is BadCheckpoint else case.chosen  # no bad save is uploaded
    until(lambda: answer(from_bucket, run) == uploaded)

    for path in run.path.rglob("*.pt"):  # which makes no save new, and undoes no verdict
        os.chmod(path, 0o600)
    assert [answer(way, run) for way in (from_store, as_a_job)] == [case.chosen] * 2
