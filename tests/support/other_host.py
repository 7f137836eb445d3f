"""A user on one host pastes the commands that the page of a daemon on another host offers.

It runs inside a network namespace of its own, which is the user's host. Argument: a directory.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from browsers import chromium, tab
from certificates import issue
from daemons import CKPTD, Daemon, until
from loaders import assert_same
from partitions import ip
from playwright.sync_api import expect
from saves import diverged, save, weights

import ckptd

TRAINER = "10.9.0.1"


def trainers_host(stack):
    """Make a second host, and return the prefix of a command that runs there."""
    holder = stack.enter_context(subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE))
    until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    there = ["nsenter", "-t", str(holder.pid), "-n"]
    ip(f"link add eth0 type veth peer name eth0 netns {holder.pid}")
    for address, prefix in (("10.9.0.2", ()), (TRAINER, there)):
        for words in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(words, prefix)
    return there


def main(top, stack):
    trainer, home = top / "trainer", top / "home"
    for directory in (trainer / "runs", trainer / "keys", home):
        directory.mkdir(parents=True)
    keys = issue(trainer / "keys", TRAINER)
    flags = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    flags += ["--token-file", keys / "reader", "--admin-token-file", keys / "admin"]
    flags += ["--http", "0.0.0.0:7421"]
    stack.enter_context(Daemon(trainer, *flags, grpc="0.0.0.0:7420", prefix=trainers_host(stack)))
    own = {"tls_ca": "ca.pem", "token_file": "reader", "admin_token_file": "admin"}
    own = {setting: shutil.copy(keys / file, home) for setting, file in own.items()}
    with ckptd.Client(f"{TRAINER}:7420", tls_ca=own["tls_ca"], token_file=own["token_file"]) as it:
        for step, state in ((1, weights(1)), (2, diverged(1))):
            save(state, trainer / f"runs/a/step-{step}.pt")
            it.wait(f"runs/a/step-{step}.pt")

    def paste(title, files):
        """Run a command where none of the trainer's files can be seen."""
        order = page.locator(".order", has=page.get_by_text(title, exact=True))
        script = f"mount -t tmpfs none {shlex.quote(str(trainer))} || exit 99\n"
        script += f'ckptd() {{ {shlex.join(CKPTD)} "$@"; }}\n{order.locator("code").text_content()}'
        variables = os.environ | {f"CKPTD_{name.upper()}": path for name, path in files.items()}
        options = {"cwd": home, "env": variables, "capture_output": True, "text": True}
        return subprocess.run(["unshare", "-m", "bash", "-c", script], **options)

    browser = stack.enter_context(chromium(TRAINER))
    login = {"username": "me", "password": "s3cret-reader"}
    page = stack.enter_context(tab(browser, f"https://{TRAINER}:7421/", http_credentials=login))
    page.goto("save?name=runs/a/step-2.pt")
    expect(page.locator("#commands")).to_contain_text("On another host, set the variables")
    refused = paste("Resume", {})
    assert refused.returncode == 2 and "Cannot read the CA file" in refused.stderr, refused
    assert (done := paste("Resume", own)).returncode == 0, done
    assert_same(torch.load(home / "fetched.tmp/step-1.pt"), weights(1))
    assert (done := paste("Reject", own)).returncode == 0, done
    expect(page.locator("h1 .status")).to_have_text("rejected")


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        main(Path(sys.argv[1]), stack)
