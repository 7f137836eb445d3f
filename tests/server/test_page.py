"""The status page, as a real browser shows it."""

import html
import re
import shutil
import subprocess

import pytest
from daemons import CKPTD
from saves import cut, diverged, save, weights

HOSTILE = "<script>document.title='owned'<\\script>\"'><img src=x> $(touch owned)\n\udcff"


def browse(daemon, route, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    command += ["--disable-background-networking", "--dump-dom", f"http://{daemon.http}/{route}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def test_the_page_shows_saves_findings_tensors_and_a_command_that_works(serve, runs, tmp_path):
    run = serve().run(HOSTILE)
    run.client.wait(
        save({"model": weights(), HOSTILE: weights(1)}, run / "step-1.pt", device="cuda:3")
    )
    run.client.wait(save({"model": diverged()}, run / "step-2.pt"))
    run.client.wait(cut(save(weights(), run / "step-3.pt")))

    page = browse(run.daemon, "", tmp_path)
    assert "<title>(1) ckptd</title>" in page and "2 mirrors" in page
    assert sorted(re.findall(r'<a class="(\w+)" style="left', page)) == [
        "invalid",
        "suspect",
        "valid",
    ]
    assert "truncated" in page and "resume from the previous save" in page
    text = re.sub(r'="[^"]*"', "", page)
    assert "<script" not in text and "<img" not in text and not re.search(r'="(https?:)?//', page)

    command = html.unescape(re.findall(r'class="command">ckptd(.*?)</code>', page)[-1])
    subprocess.run(["bash", "-c", f'"$@" {command}', "-", *CKPTD], cwd=tmp_path, check=True)
    assert (tmp_path / "step-1.pt").exists() and not (tmp_path / "owned").exists()

    link = html.unescape(re.findall(r'<a class="valid"[^>]*href="([^"]*)"', page)[0])
    page = browse(run.daemon, link, tmp_path)
    assert all(text in page for text in ("model/", "fc.weight", "float32 [64, 128]", "cuda:3"))
    assert "<script" not in page and "<img" not in page


def test_odd_queries_get_a_page_or_a_404(run):
    routes = ["/?page=999", "/?page=-1", "/?page=1111111x", "/?run=%ff", "/save?name=%00", "/x"]
    assert [run.daemon.get(route)[0] for route in routes] == [200, 200, 200, 200, 404, 404]
