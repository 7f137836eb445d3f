"""A job's own posts to the webhook."""

import socket
import time
from dataclasses import replace

import pytest
from jobs import plan_for
from saves import cut, save, weights
from servers import Receiver

from ckptd.job.posts import Posts
from ckptd.store import attempts
from ckptd.store.attempts import Attempt

CRASHES_THEN_HANGS = """
out = pathlib.Path(sys.argv[1])
with open("starts", "a") as starts:
    start = starts.tell()
    starts.write("x")
if start == 0:
    shutil.copyfile("good.pt", out / "step-1.pt")
    shutil.copyfile("cut.pt", out / "step-2.pt")
    os.kill(os.getpid(), signal.SIGKILL)
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
time.sleep(100)
"""


@pytest.mark.slow
def test_a_crash_a_rollback_and_a_hang_are_posted_in_order(run, served, tmp_path):
    save(weights(), tmp_path / "good.pt")
    cut(save(weights(1), tmp_path / "cut.pt"))
    with Receiver() as hook:
        flags = "--webhook", hook.url, "--restarts", 2, "--hang-after", 2, "--job", "<j>"
        job = served(CRASHES_THEN_HANGS, *flags, arguments=[run.path])
        assert job.status() == 124
    posts = hook.accepted()
    assert [(post["event"], post["attempt"], post["status"]) for post in posts] == [
        ("crash", 1, 137),
        ("restart", 1, 137),
        ("rollback", 2, None),
        ("crash", 2, 124),
        ("restart", 2, 124),
        ("crash", 3, 124),
        ("end", 3, 124),
    ]
    assert {(post["job"], post["directory"]) for post in posts} == {("<j>", str(run.path))}
    assert posts[2]["text"].startswith("ckptd: Job &lt;j&gt; in ")
    assert f"resumes from {run / 'step-1.pt'}. Moved {run / 'step-2.pt'}" in posts[2]["text"]
    assert "It is invalid: " in posts[2]["text"] and "It is invalid: " not in job.errors()
    assert "The command hung. This is restart 2 of 2." in job.errors()
    assert "ignores" not in job.errors()
    assert all(line.startswith("ckptd: ") for line in job.errors().splitlines())


def test_a_refusal_is_posted(run, served):
    cut(save(weights(), run / "step-1.pt"))
    with Receiver() as hook:
        job = served("", env={"CKPTD_WEBHOOK": hook.url})
        assert job.status() == 1
    assert all(line.startswith("ckptd: ") for line in job.errors().splitlines())
    (post,) = hook.accepted()
    assert (post["event"], post["status"]) == ("refusal", 1)
    assert post["text"].endswith(f"No checkpoint in {run.path} is valid.")


def test_nodes_that_share_an_attempt_post_the_same_news_once(tmp_path):
    plan = replace(plan_for(tmp_path / "out", tmp_path / "store"), grace_seconds=20)
    attempts.folder_of(plan.store, plan.directory).mkdir(parents=True)
    with Receiver() as hook:
        for status in (0, 0, 1, 137):
            (node := Posts(hook.url, plan, print)).tell("end", "", Attempt(number=1), status, None)
            node.close()
    assert [post["status"] for post in hook.accepted()] == [0, 1]


def test_a_webhook_that_hangs_delays_only_the_exit_and_that_briefly(tmp_path):
    notes = []
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/secret"
        posts = Posts(url, plan_for(tmp_path / "out", tmp_path / "store"), notes.append)
        began = time.monotonic()
        posts.tell("crash", "", None, 1, None)
        posts.tell("end", "", None, 1, None)
        posts.close()
        assert time.monotonic() - began < 10
    assert notes == ["The webhook has not taken 2 posts (it does not answer)."]
