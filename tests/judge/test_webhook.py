"""Posts for teams that have no Prometheus."""

import threading

from courses import state
from daemons import cli, until
from saves import cut, diverged, save, weights
from servers import Receiver


def test_each_bad_save_and_each_recovery_is_posted_once_and_in_order(serve, runs):
    with Receiver() as hook:
        run = serve("--webhook", hook.url).run("<!channel> & co")
        for step, held in enumerate([weights(0), diverged(1), None, weights(3), weights(4), None]):
            path = save(held or weights(step), run / f"step-{step}.pt")
            run.client.wait(path if held else cut(path))
        until(lambda: len(hook.posts) == 4)
    posts = hook.accepted()
    assert [(post["event"], post["report"]["step"]) for post in posts] == [
        *(("bad_save", 1), ("bad_save", 2), ("recovered", 3), ("bad_save", 5))
    ]
    assert "non_finite" in posts[0]["text"] and "&lt;!channel&gt; &amp; co" in posts[0]["text"]


def test_a_run_that_lost_its_weights_recovers_only_when_it_goes_back(serve, runs):
    with Receiver() as hook:
        run = serve("--webhook", hook.url).run("a")
        for step, seed in ((10, 7), (20, 7), (30, 7), (40, 8), (50, 8), (35, 7)):
            run.client.wait(save(state(step, seed), run / f"step-{step}.pt"))
        until(lambda: len(hook.posts) > 1)
    events = [(post["event"], post["report"]["step"]) for post in hook.accepted()]
    assert events == [("bad_save", 40), ("recovered", 35)]


def test_going_back_is_no_recovery_if_a_later_save_is_bad_already(serve, runs):
    with Receiver() as hook:
        run = serve("--webhook", hook.url, "--poll", "--settle", 60).run("a")
        for step, seed in ((10, 7), (20, 7), (30, 7), (40, 8)):
            run.client.wait(save(state(step, seed), run / f"step-{step}.pt"))
        back = save(state(35, 7), run / "step-35.pt")
        run.client.wait(cut(save(state(45, 7), run / "step-45.pt")))
        assert run.client.wait(back).status == "valid" and run.metric("alarm") == 1
        run.client.wait(save(state(55, 7), run / "step-55.pt"))
        until(lambda: len(hook.posts) > 2)
    events = [(post["event"], post["report"]["step"]) for post in hook.accepted()]
    assert events == [("bad_save", 40), ("bad_save", 45), ("recovered", 55)]


def test_an_accepted_save_that_is_judged_again_is_not_posted_again(serve, runs):
    with Receiver() as hook:
        daemon = serve("--webhook", hook.url)
        daemon.client.wait(path := save(diverged(1), runs / "a/step-1.pt"))
        daemon.client.accept("runs/a")
        until(hook.accepted)
        path.touch()
        assert daemon.client.wait(path).accepted
        daemon.client.wait(cut(save(weights(), runs / "a/step-2.pt")))
        until(lambda: hook.accepted()[-1]["report"]["step"] == 2)
    assert [post["report"]["step"] for post in hook.accepted()] == [1, 2]


def test_posts_are_retried_across_a_restart_and_the_url_is_never_shown(serve, runs):
    with Receiver(lambda *_: (503, {})) as hook:
        daemon = serve("--webhook", f"{hook.url}/s3cret")
        daemon.client.wait(cut(save(weights(), runs / "a/step-1.pt")))
        until(lambda: len(hook.posts) >= 2)
        assert daemon.metric("webhook_backlog") == 1 and daemon.metric("webhook_failures_total")
        assert "s3cret" not in str(daemon.log()) + daemon.get("/")[1] + daemon.get("/metrics")[1]
        daemon.kill()
        hook.answer = lambda *_: (200, {})
        daemon = serve("--webhook", hook.url)
        until(lambda: hook.accepted() and not list((daemon.store / "outbox").iterdir()))
    assert len({body["id"] for _, body, _, _ in hook.posts}) == len(hook.accepted()) == 1


def test_a_receiver_that_hangs_delays_no_verdict(serve, runs):
    release = threading.Event()
    with Receiver(lambda *_: (release.wait() and 200, {})) as hook:
        daemon = serve("--webhook", hook.url)
        for step in range(3):
            path = cut(save(weights(), runs / f"a/step-{step}.pt"))
            assert daemon.client.wait(path).status == "invalid"
        assert not hook.posts
        release.set()
        until(lambda: len(hook.posts) == 3)


def test_a_bad_url_is_refused_without_being_shown(runs):
    result = cli("serve", runs, "--webhook", "hooks.invalid/s3cret")
    assert result.returncode == 2 and "http://" in result.stderr and "s3cret" not in result.stderr
