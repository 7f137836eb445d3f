"""Scores where saves, mirrors and evaluators are on different nodes."""

import pytest
from clusters import holds
from daemons import cli, until
from evaluators import SCRIPT, begun, evaluating, saved, scores, trained
from saves import codes, save
from servers import Receiver

pytestmark = pytest.mark.slow


def test_node_local_saves_are_kept_scored_and_reported_once(etcd, node, tmp_path):
    def write(step):
        for rank, each in enumerate(pair):
            state = trained(step, world_size=2, loss=1 / step)
            save(state, each.runs / f"a/step-{step}/rank_{rank}.pt")
        for each in pair:
            until(lambda d=each: step in [r.step for r in d.client.ls() if r.status == "valid"])
            (each.runs / f"a/step-{step}").rename(tmp_path / f"gone-{step}-{pair.index(each)}")

    (tmp_path / "hold").touch()
    (tmp_path / "accuracy-4").write_text("0.5")
    with Receiver() as hook:
        flags = (*etcd.flags, "--node-local", "--keep-last", 1, "--webhook", hook.url)
        pair = [node(name, *flags) for name in "ab"]
        write(1)
        script = "test -f {path}/rank_0.pt -a -f {path}/rank_1.pt || exit 1" + SCRIPT
        with evaluating(tmp_path, pair[1], "--expect", "accuracy>=0.7", script=script):
            until(lambda: begun(tmp_path))
            for step in (2, 3, 4, 5):
                write(step)
            (tmp_path / "hold").unlink()
            expected = {1: 1, 2: 2, 3: 3, 4: 0.5, 5: 5}
            until(lambda: scores(pair[0]) | scores(pair[1]) == expected, 30)
            for each in pair:
                until(lambda d=each: 4 in scores(d))
                assert "low_score" in codes(each.client.ls("runs/a/step-4")[0])
            until(lambda: len(hook.posts) >= 2, 10)
        for each in pair:
            each.stop()
        events = [(body["event"], body["report"]["step"]) for _, body, *_ in hook.posts]
    assert sorted(events) == [("bad_save", 4), ("recovered", 5)]


def test_the_best_is_mirrored_again_uploaded_and_pulled_whoever_hears_its_score(
    etcd, node, tmp_path
):
    def in_bucket(ref):
        return cli("latest", f"{url}/runs/a{ref}").stdout

    url = f"file://{tmp_path}/far"
    keep = ("--keep-last", 1, "--keep-best", "1:accuracy:max")
    a = node("a", *etcd.flags, *keep, "--remote", url, "--remote-keep-last", 1)
    b = node("b", *etcd.flags, "--keep-last", 1, "--pull", "runs/a@max:accuracy", watch=[])
    first, second, third = (saved(a, step) for step in (1, 2, 3))
    until(lambda: third.version in in_bucket("") and not holds(a, first) and not holds(a, second))
    b.client.score(third.name, accuracy=0.2)
    until(lambda: holds(b, third), 15)
    b.client.score(first.name, accuracy=0.9)
    until(lambda: holds(a, first), 15)
    (a.runs / "a/step-1.pt").unlink()
    until(lambda: holds(b, first), 15)
    until(lambda: first.version in in_bucket("@max:accuracy"), 15)
    assert third.version in in_bucket("@min:accuracy")
    fourth = saved(a, 4)
    until(lambda: fourth.version in in_bucket("") and not holds(a, third), 15)
    assert holds(a, first) and holds(b, first)
    assert first.version in in_bucket("@max:accuracy")


def test_a_backlog_is_kept_when_another_node_makes_the_later_saves(etcd, node, tmp_path):
    a, b = (node(name, *etcd.flags, "--keep-last", 2) for name in "ab")
    (tmp_path / "hold").touch()
    saved(a, 1, rotate=True)
    with evaluating(tmp_path, a):
        until(lambda: begun(tmp_path))
        for step, each in enumerate((a, a, b, b, b), 2):
            saved(each, step, rotate=True)
        until(lambda: a.client.ls()[0].step == 6)
        (tmp_path / "hold").unlink()
        until(lambda: 6 in scores(b))
    assert begun(tmp_path) == [1, 2, 3, 4, 5, 6]


def test_a_late_score_keeps_a_rotated_save_in_the_bucket(etcd, node, tmp_path):
    url = f"file://{tmp_path}/far"
    keep = ("--keep-last", 1, "--keep-best", "1:accuracy:max")
    a = node("a", *etcd.flags, *keep, "--remote", url, "--remote-keep-last", 1)
    b = node("b", *etcd.flags, watch=[])
    (tmp_path / "hold").touch()
    (tmp_path / "accuracy-2").write_text("9")
    saved(a, 1, rotate=True)
    with evaluating(tmp_path, b):
        until(lambda: begun(tmp_path))
        best, *_ = (saved(a, step, rotate=True) for step in range(2, 7))
        (tmp_path / "hold").unlink()
        until(lambda: len(scores(a)) == 6, 30)
    until(lambda: best.version in cli("latest", f"{url}/runs/a@max:accuracy").stdout, 15)
    until(lambda: len(list((tmp_path / "far/.ckptd/manifests").glob("*.json"))) == 2, 15)
