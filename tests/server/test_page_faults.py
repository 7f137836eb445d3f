"""The page of a daemon among real things: a bucket, a cluster, a full disk and another host."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
from browsers import tab
from clusters import judged
from daemons import until
from evaluators import saved
from playwright.sync_api import expect
from saves import diverged, save
from servers import Relay
from services import program

pytestmark = pytest.mark.slow


def test_a_bucket_that_is_down_has_a_banner_and_its_saves_outlast_the_node(browser, s3, node):
    flags = ["--remote", url := s3.new_url()]
    with Relay(s3.address) as relay:
        first = node("a", *flags, variables=s3.through(relay.address))
        with tab(browser, f"http://{first.http}/") as page:
            page.goto("./")
            relay.die_at = 1
            saved(first, 1, loss=0.5)
            expect(page.locator(".trouble b")).to_have_text([f"The object store {url} is failing"])
            assert page.title().startswith("(!)") and "Signature" not in page.content()
            relay.die_at = None
            expect(page.locator(".trouble")).to_have_count(0, timeout=90_000)
        saved(first, 2, loss=0.25)
        until(lambda: first.metric("upload_lag_seconds") == 0)
        first.kill()

    second = node("b", *flags, watch=[], variables=s3.environment)
    with tab(browser, f"http://{second.http}/") as page:
        page.goto("./")
        page.get_by_role("link", name="runs/a", exact=True).click()
        expect(page.locator("#saves td.name a")).to_have_text(["step-2.pt", "step-1.pt"])
        expect(page.locator(".marked")).to_contain_text("Lowest: 0.25 in step-2.pt.")
        expect(page.locator("#incidents .command")).to_contain_text("fetch runs/a/step-2.pt@")
        expect(page.locator(".trouble")).to_have_count(0)
        page.locator(".marked a").click()
        expect(page.locator("#facts")).to_contain_text("Kept asmirror")


def test_another_nodes_saves_scores_and_alarm_show(browser, etcd, node):
    first, second = (node(name, *etcd.flags, "--replicas", 1) for name in "ab")
    with tab(browser, f"http://{second.http}/") as page:
        page.goto("./?run=runs/a")
        judged(first, 1)
        first.client.score("runs/a/step-1.pt", accuracy=0.75)
        expect(page.locator(".marked")).to_contain_text("Highest: 0.75 in step-1.pt.")
        first.client.wait(save({"step": 2, **diverged(1)}, first.runs / "a/step-2.pt"))
        expect(page.locator(".first-bad .name")).to_have_text("step-2.pt")
        expect(page.locator("#heat")).to_contain_text("no figures on this node")
        page.locator(".last-good .name").click()
        expect(page.locator("#scores dd")).to_have_text("0.75")
        expect(page.locator("#commands")).to_contain_text(f"--server {second.grpc}")
        page.goto("./")
        expect(page.locator("#nodes tbody tr")).to_have_count(2)


def test_a_store_on_a_disk_that_is_really_full_has_a_banner(browser, serve, tmp_path):
    (store := tmp_path / "store").mkdir()
    prefix = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4m none "$0" && exec "$@"',
        store,
    ]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made")
    daemon = serve(prefix=prefix)
    filler = Path(f"/proc/{daemon.process.pid}/root{store}/filler")
    with tab(browser, f"http://{daemon.http}/") as page:
        judged(daemon, 1)
        page.goto("./?run=runs/a")
        expect(page.locator(".trouble")).to_have_count(0)
        with pytest.raises(OSError) as full:
            filler.write_bytes(bytes(5 << 20))
        assert full.value.errno == errno.ENOSPC
        expect(page.locator(".trouble b")).to_have_text(["The store is full"])
        save({"step": 2, **diverged(2)}, daemon.runs / "a/step-2.pt")
        expect(page.locator(".first-bad .name")).to_have_text("step-2.pt")
        expect(page.locator(".trouble b")).to_have_text(["The store is full"])
        filler.unlink()
        assert judged(daemon, 3).mirrored
        expect(page.locator(".trouble")).to_have_count(0)


def test_a_command_pasted_on_another_host_works_with_tls(tmp_path):
    program("chromium"), program("openssl")
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    probe = [*isolated, program("ip"), "link", "add", "name", "v0", "type", "veth"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    script = Path(__file__).parents[1] / "support/other_host.py"
    subprocess.run([*isolated, sys.executable, script, tmp_path], check=True)
