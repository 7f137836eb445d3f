"""The status page, in a real browser. The module's daemon has TLS, tokens and a path prefix."""

import os
import re
import shlex
import socket
import subprocess

import pytest
import torch
from browsers import PHONE, tab
from certificates import issue
from daemons import CKPTD, Daemon, cli, following, until
from directories import sharded, sliced
from playwright.sync_api import expect
from saves import cut, diverged, save, weights
from servers import Receiver

ODD = "<script>document.title='x'<\\script>\"'><img src=x> $(touch marker)\n\udcff"
PUBLIC = "https://proxy.invalid/team/ckptd/"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    keys = issue(tmp_path_factory.mktemp("my keys"))
    (top := tmp_path_factory.mktemp("page")).joinpath("runs").mkdir()
    flags = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
    flags += ["--token-file", keys / "reader", "--admin-token-file", keys / "admin"]
    client = {"tls_ca": keys / "ca.pem", "token_file": keys / "admin"}
    with (
        Receiver() as hook,
        Daemon(top, *flags, "--external-url", PUBLIC, "--webhook", hook.url, client=client) as it,
    ):
        it.hook, it.top = hook, f"https://{it.http}/team/ckptd/"
        yield it


@pytest.fixture
def page(browser, daemon):
    login = {"username": "me", "password": "s3cret-reader"}
    with tab(browser, daemon.top, http_credentials=login) as page:
        yield page


def paste(command, directory):
    script = f'ckptd() {{ {shlex.join(CKPTD)} "$@"; }}\n{command}'
    done = subprocess.run(["bash", "-c", script], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fits_a_phone(page):
    page.wait_for_load_state()  # after a click, its text may come before its style
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_an_open_page_shows_where_a_run_went_bad_and_the_way_back(daemon, page, tmp_path):
    run = daemon.run("long")
    for step in (1, 2):
        run.client.wait(save(weights(step), run / f"step-{step}.pt"))
    run.client.tag(f"{run.name}/step-1.pt", "prod")
    page.goto("./")
    page.get_by_label("Filter runs").fill("LONG")
    expect(page).to_have_url(f"{daemon.top}?q=LONG")
    expect(page.locator(".run .status")).to_have_text(["valid"])

    for step in range(3, 19):  # the trainer rotates, so the first bad save's verdict goes too
        (run / f"step-{step - 1}.pt").unlink()
        run.client.wait(save(diverged(step), run / f"step-{step}.pt"))
    until(lambda: not run.newest("step-3.pt"))
    expect(page.locator(".first-bad")).to_contain_text(re.compile("step-3.pt.*15 bad saves since"))
    expect(page.locator(".last-good .name")).to_have_text("step-2.pt")
    expect(page.locator(".strip a")).to_have_count(18)
    expect(page.get_by_label("Filter runs")).to_be_focused()
    expect(page).to_have_title(re.compile(r"^\(\d+\) ckptd"))
    assert "s3cret" not in page.content()

    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="Copy").click()
    paste(until(lambda: page.evaluate("navigator.clipboard.readText()")), tmp_path)
    fetched = torch.load(tmp_path / "fetched.tmp/step-2.pt")
    assert torch.equal(fetched["fc.weight"], weights(2)["fc.weight"])
    assert fits_a_phone(page)

    page.get_by_role("link", name="runs/long").click()
    titles = ["Weight RMS", "Update ratio", "Size", "Save time"]
    expect(page.locator(".plot figcaption b")).to_have_text(titles)
    size = page.locator(".plot").nth(2)
    expect(size.locator("use.suspect")).to_have_count(16)
    expect(size.locator("text.flag")).to_have_text("@prod")
    expect(page.locator(".heat li")).to_have_text(["fc.bias", "fc.weight", "head.weight"])
    expect(page.locator(".cells .level-nan")).to_have_count(16)
    expect(page.locator("#began")).to_contain_text("step-3.pt has NaN or Inf in fc.weight.")
    expect(page.locator("#log tbody")).to_contain_text("tag @prod")
    assert fits_a_phone(page)

    def posts():
        return [each for each in daemon.hook.accepted() if run.name in each["report"]["name"]]

    post = until(posts)[0]
    assert post["url"].replace("&", "&amp;") in post["text"]
    page.goto(post["url"].removeprefix(PUBLIC))
    expect(page.locator("h1")).to_have_text("step-3.pt suspect")
    expect(page.locator("#findings")).to_contain_text("Training has probably diverged")


def test_names_stay_text_and_a_saves_commands_work_as_pasted(daemon, page, tmp_path):
    run = daemon.run(ODD)
    run.client.wait(save({"model": diverged(), ODD: weights(1)}, run / "a.pt", device="cuda:3"))
    page.goto("./?q=marker")
    for link in (".run h2 a", "#saves td.name a", ".branches a >> nth=1"):
        expect(page.locator(link)).to_have_count(1)  # the save may still have its "writing" row
        page.locator(link).click()
        page.wait_for_load_state()
        assert page.locator("script").count() == 1 and page.locator("img").count() == 0
    page.get_by_label("Search tensors").fill("bias")
    expect(page.locator("#tensors tbody td.form")).to_have_text(["float32 [64]"])
    expect(page.locator("#tensors .total")).to_contain_text("cuda:3")
    assert fits_a_phone(page)

    def command(title):
        return page.locator(".order", has=page.get_by_text(title, exact=True)).locator("code")

    expect(command("Resume")).to_have_count(0)
    paste(command("Accept").text_content(), tmp_path)
    expect(page.locator("h1 .status")).to_have_text("valid")
    assert paste(command("Resume").text_content() + '; echo "$resume"', tmp_path).endswith("a.pt\n")
    assert os.listdir(tmp_path / "fetched.tmp") == ["a.pt"]
    paste(command("Reject").text_content(), tmp_path)
    expect(page.locator("h1 .status")).to_have_text("rejected")
    expect(command("Restore")).to_contain_text("reject --undo")


def test_a_cut_shard_is_named_on_the_page_in_ls_and_in_the_log(daemon, page, tmp_path):
    shard = "model-00002-of-00003.safetensors"
    cut(sharded(staged := tmp_path / "checkpoint-5") / shard)
    (run := daemon.run("shards")).path.mkdir()
    report = run.client.wait(staged.rename(run / staged.name))
    page.goto(f"save?name={report.name}")
    expect(page.locator("#files tbody tr")).to_have_count(5)
    size_bytes = (run / staged.name / shard).stat().st_size
    expect(page.locator("#files .blamed td")).to_have_text([shard, "truncated", f"{size_bytes} B"])
    expect(page.locator("#findings")).to_contain_text(shard)
    expect(page.locator("#tensors td code")).to_have_text(["fc.bias", "fc.weight", "head.weight"])
    (line,) = (event for event in daemon.events("verdict") if event["name"] == report.name)
    assert shard in report.findings[0].message and shard in line["message"]


def test_tensors_are_whole_counted_once_and_all_within_reach(daemon, page, tmp_path):
    run, tied = daemon.run("sizes"), torch.full((64, 8), -2.0)
    many = {f"experts.{n // 10}.w{n % 10}": torch.ones(1) for n in range(256)}
    run.client.wait(save({"embed": tied / 2, "old": torch.ones(2)}, run / "step-1.pt"))
    run.client.wait(save({"embed": tied, "head": tied, **many}, run / "step-2.pt"))
    page.goto("save?name=runs/sizes/step-2.pt")
    rows = page.locator("#tensors tbody tr")
    expect(page.locator("#tensors .total")).to_contain_text("258 tensors, 3.0 KiB")
    cells = ["embed", "float32 [64, 8]", "2.0 KiB", "2", "-2", "-2", "0%", "1"]
    expect(rows.first.locator("td")).to_have_text(cells)
    expect(rows.nth(21).locator("code")).to_have_text("experts.2.w0")
    expect(page.locator("#changes li").first).to_have_text("old removed; it was float32 [2]")
    page.locator("#tensors").get_by_role("link", name="Last").click()
    expect(rows).to_have_count(58)
    expect(rows.last).to_contain_text("shares storage with embed")
    page.locator(".branches a").click()
    page.locator(".branches a", has_text="25.").click()
    expect(rows.locator("code")).to_have_text([f"w{n}" for n in range(6)])

    staged = sliced(tmp_path / "halves", weights(), 0)
    page.goto(f"save?name={run.client.wait(staged.rename(run / 'halves')).name}&q=fc.weight")
    expect(rows).to_contain_text(["float32 [64, 128] in 2 slices32.0 KiB"])


def test_it_needs_the_token_and_odd_queries_get_a_page(browser, daemon, page):
    daemon.client.wait(save(weights(), daemon.runs / "odd\t" / "a.pt"))
    run, name = "?run=runs/odd%5Ct", "save?name=runs/odd%09/a.pt"  # as an alert spells it
    found = ["?page=999", "?page=-1&q=%ff", f"{run}&upto=9999999999&heat=x&series=%00&page=x"]
    found += [f"{name}&under=%ff&page=7&files=3", "../ckptd", "/"]
    absent = ["?run=%ff", "save", "save?name=%00", f"{name}&version=zz", "x"]
    statuses = [page.request.get(route).status for route in (*found, *absent)]
    assert statuses == [200] * len(found) + [404] * len(absent)
    assert "unsafe" not in page.request.get(name).headers["content-security-policy"]

    def is_unchanged():  # a banner may come or go between the two requests
        etag = page.request.get(name).headers["etag"]
        return page.request.get(name, headers={"If-None-Match": etag}).status == 304

    until(is_unchanged)
    with tab(browser, daemon.top) as stranger:
        assert {stranger.request.get(route).status for route in ("./", name, "page.js")} == {401}


def test_the_daemons_own_trouble_and_its_absence_show(browser, serve, runs, tmp_path):
    (tmp_path / "far").write_text("not a directory")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags = ["--etcd", f"127.0.0.1:{closed.getsockname()[1]}", "--min-free", "1000TB"]
        daemon = serve(
            *flags, "--remote", f"file://{tmp_path}/far/x", watch=[runs, tmp_path / "no"]
        )
        with tab(browser, f"http://{daemon.http}/", color_scheme="dark") as page:
            page.goto("./")
            titles = [
                "store is full",
                "etcd is failing",
                "object store",
                "Saves in no may go unseen",
            ]
            expect(page.locator(".trouble b")).to_contain_text(titles)
            expect(page.locator("#pulse")).to_have_text("live")
            paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert max(map(int, re.findall(r"\d+", paper))) < 50
            daemon.kill()
            expect(page.locator("#offline")).to_contain_text("The daemon does not answer.")
            assert page.title().startswith("(offline)")


def test_followers_are_listed_and_ls_names_a_bad_shard(browser, run, tmp_path):
    run.client.wait(save(weights(), run / "a.pt"))
    cut(sharded(staged := tmp_path / "hf") / "model-00002-of-00003.safetensors")
    run.client.wait(staged.rename(run / "hf"))
    with (
        following(run.daemon.grpc, f"{run.name}/a.pt", tmp_path / "live"),
        tab(browser, f"http://{run.daemon.http}/") as page,
    ):
        listed = cli("ls", run.name, "--server", run.daemon.grpc).stdout
        assert "truncated (model-00002-of-00003.safetensors)" in listed
        page.goto("./")
        row = page.locator("#followers tr", has_text=f"{run.name}/a.pt")
        expect(row.locator(".status")).to_have_text("current")
