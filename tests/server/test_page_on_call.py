"""The page as someone on call uses it, in a real browser.

`SHOTS` may name a folder for screenshots.
"""

import os
import re
import shlex
import shutil
import time
from urllib.parse import quote

import pytest
import torch
from browsers import PHONE, tab
from daemons import Daemon, cli, following, until
from playwright.sync_api import expect
from saves import cut, diverged, save, weights

DESKTOP = {"width": 1280, "height": 800}

# Each piece of text that is hidden, or passes the edge of the screen or of a box that clips it.
UNREADABLE = """() => [...document.querySelectorAll("main *")].filter((each) => {
  if (each.closest("svg, thead, .heads, #plots, .heat, details")) return;
  if (!each.textContent.trim()) return;
  const { left, right, width } = each.getBoundingClientRect();
  const isCut = each.clientWidth && each.scrollWidth > each.clientWidth + 1;
  return !width || left < 0 || right > innerWidth || isCut;
}).map((each) => each.outerHTML.slice(0, 100))"""

# The status and the name in the row that has the focus.
FOCUSED_ROW = """() => [...document.querySelectorAll("tr:focus-within :is(.status, a)")]
  .map((each) => each.textContent)"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    (top := tmp_path_factory.mktemp("on-call")).joinpath("runs").mkdir()
    with Daemon(top) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def page(browser, daemon):
    with tab(browser, f"http://{daemon.http}/", viewport=DESKTOP) as page:
        yield page


def land(run, leaf, value, *, is_cut=False, age_seconds=0):
    staged = save(value, run.daemon.runs.with_name("staged"))
    if age_seconds:
        os.utime(staged, (time.time() - age_seconds,) * 2)
    run.path.mkdir(exist_ok=True)
    return run.client.wait((cut(staged) if is_cut else staged).rename(run / leaf))


def is_readable(page, name):
    """Look at the view at both widths."""
    page.wait_for_load_state()  # after a click, its text may come before its style and its script
    for size, suffix in ((PHONE, "phone"), (DESKTOP, "desktop")):
        page.set_viewport_size(size)
        if folder := os.environ.get("SHOTS"):
            page.screenshot(path=f"{folder}/{name}-{suffix}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert size is DESKTOP or page.evaluate(UNREADABLE) == []
    return True


def listed(run):
    """The run's status and remarks in `ls --runs`."""
    row = cli("ls", "--runs", run.name, "--server", run.daemon.grpc).stdout.splitlines()[1]
    cells = re.split(" {2,}", row)
    return cells[1], "".join(cells[6:])


def test_the_worst_alarm_comes_first_and_the_rest_are_counted(daemon, page):
    run = daemon.run("three")
    for series in ("model", "ema", "critic"):
        land(run, f"{series}-1.pt", weights(1))
        is_cut = series == "model"
        land(run, f"{series}-2.pt", weights(2) if is_cut else diverged(2), is_cut=is_cut)
    page.goto("./?q=three")
    expect(page.locator(".run-row .status")).to_have_text("invalid")
    expect(page.locator(".first-bad .name")).to_have_text(["model-2.pt", "critic-2.pt"])
    expect(page.locator(".more-alarms")).to_contain_text("1 more alarm: ema-2.pt non_finite")
    expect(page.locator(".offer").first).to_contain_text("Fetch model-1.pt, the last good save")
    expect(page.locator("#marks .status")).to_contain_text(["valid", "suspect", "invalid"])
    assert listed(run) == ("invalid", "truncated, non_finite")
    assert "The file ends in" in cli("status", run.name, "--server", daemon.grpc).stdout
    assert is_readable(page, "overview-three-alarms")
    for words, count in {"ema-2": 1, "tensor 'fc.weight':": 1, "ema-1": 0}.items():
        assert daemon.get(f"/?q=three+{quote(words)}")[1].count("<article") == count, words

    land(run, "ema-3.pt", weights(3), is_cut=True)
    land(run, "ema-4.pt", diverged(4))  # the cut one is in the midst of a streak
    page.goto(f"./?run={run.name}")
    expect(page.locator("h1 .status")).to_have_text("invalid")
    firsts = ["ema-2.pt", "model-2.pt", "critic-2.pt"]
    expect(page.locator(".first-bad .name")).to_have_text(firsts)
    expect(page.locator(".cause").first).to_contain_text("Worse, in ema-3.pt: truncated")
    assert is_readable(page, "run-three-alarms")


@pytest.mark.slow
def test_saves_from_before_the_store_are_listed_with_a_command_to_judge_one(browser, serve, runs):
    first = save({"w": torch.ones(4)}, runs / "old/step-1.pt")
    for step in range(2, 601):
        shutil.copy(first, first.with_name(f"step-{step}.pt"))
    daemon = serve("--scan-interval", 60)
    daemon.run("old").becomes("step-600.pt", "valid")
    with tab(browser, f"http://{daemon.http}/", viewport=DESKTOP) as page:
        page.goto("./?q=not judged")
        expect(page.locator(".run")).to_contain_text("599 older saves not judged")
        page.get_by_role("link", name="runs/old").click()
        expect(page.locator(".top")).to_contain_text("1 save · 599 older saves not judged")
        expect(page.locator("#older .command")).to_contain_text("ckptd wait runs/old/step-599.pt")
        assert is_readable(page, "run-older")
        page.get_by_role("searchbox").fill("350")
        expect(page.locator("#saves tbody .status")).to_have_text(["not judged"])
        page.get_by_role("link", name="step-350.pt").click()
        expect(page.locator("h1")).to_have_text("step-350.pt not judged")
        assert is_readable(page, "save-older")
        _, *arguments = shlex.split(page.locator(".command code").text_content())
        assert cli(*arguments).returncode == 0
        expect(page.locator("h1")).to_have_text("step-350.pt valid")
        page.goto("./?run=runs/old")
        expect(page.locator(".top")).to_contain_text("2 saves · 598 older saves not judged")
        page.locator("#saves").get_by_role("link", name="step-598.pt").focus()
        daemon.client.wait(runs / "old/step-598.pt")  # it may be in both lists for a moment
        expect(page.locator(".top")).to_contain_text("3 saves · 597 older saves not judged")
        assert page.evaluate(FOCUSED_ROW) == ["valid", "step-598.pt"]


@pytest.mark.slow
def test_a_search_finds_what_is_shown_and_nothing_else(daemon, page):
    fine, broken = daemon.run("find-fine"), daemon.run("find-broken")
    tagged = land(fine, "a.pt", weights(5) | {"step": 1200})
    fine.client.tag(tagged.name, "prod")
    land(broken, "a.pt", weights(6) | {"step": 1100})
    good = land(broken, "b.pt", weights(7) | {"step": 1200})
    land(broken, "c-1.pt", weights(8), is_cut=True)
    broken.client.tag(good.name, "nightly")

    def found(view, words, names):
        page.goto(f"./?{view}q={words}")
        return sorted(page.locator(names).all_text_contents())

    for words, runs in {
        "invalid": [broken],
        "valid": [fine],
        "truncated": [broken],
        "@prod": [fine],
        "night": [broken],
        "1200": [fine],  # the other's row does not show that save
        "step 1,200": [fine],
        tagged.version[:12]: [],
    }.items():
        assert found("", f"find- {words}", ".run h2") == [run.name for run in runs], words
    for words, saves in {
        "invalid": ["c-1.pt"],
        "valid": ["a.pt", "b.pt"],
        "trunc": ["c-1.pt"],
        "@nightly": ["b.pt"],
        "1200": ["b.pt"],
        "1,100 VALID": ["a.pt"],
        good.version[3:9]: [],
    }.items():
        assert found(f"run={broken.name}&", words, "#saves td.name a") == saves, words

    page.goto("./?q=find-")
    page.locator(".run", has_text=fine.name).get_by_role("link", name="@prod").click()
    expect(page.locator("h1")).to_have_text("a.pt valid @prod")


@pytest.mark.slow
def test_a_search_finds_a_size_or_an_age_only_with_its_unit(daemon, page):
    def shows(view, words, names, expected):
        page.goto(f"./?{view}q={words}")
        assert sorted(page.locator(names).all_text_contents()) == expected, words

    run, other = daemon.run("units-x"), daemon.run("units-y")
    land(run, "a.pt", weights(60, rows=128), age_seconds=35.5 * 86400)
    land(run, "b.pt", weights(61) | {"step": 35}, age_seconds=5.5 * 86400)
    land(other, "a.pt", weights(62, rows=16), age_seconds=9.5 * 3600)
    land(other, "a-2.pt", diverged(63), age_seconds=7.5 * 3600)
    view, saves = f"run={run.name}&", "#saves td.name a"
    page.goto(f"./?{view}")
    expect(page.locator("#saves .age")).to_have_text(["5 d ago", "35 d ago"])
    small, large = page.locator("#saves td:nth-child(6)").all_inner_texts()
    for words, expected in {
        large: ["a.pt"],
        f"valid {small.replace(' ', '').upper()}": ["b.pt"],
        large[1:]: [],
        large[:2]: [],
        "35 d ago": ["a.pt"],
        "5 d": ["b.pt"],
        "35": ["b.pt"],  # its step
        "35 s": [],  # nor the start of "source"
        "5d": [],  # as in a name
    }.items():
        shows(view, words, saves, expected)

    page.goto(f"./?q={run.name}")
    room = page.locator(".room").inner_text()
    page.goto(f"./?q={other.name}")
    bad = page.locator(".first-bad .dotted span").inner_text()
    for words, runs in {room: [run], bad: [other], "5 d": [run], "7 h": [other], "7": []}.items():
        shows("", f"units- {words}", ".run h2", [each.name for each in runs])
    shows("", "units- 35 d", ".run h2", [])  # its row does not show that save

    page.goto(f"save?name={run.name}/b.pt&q=32.0 KiB")
    expect(page.locator("#tensors td code")).to_have_text(["weight"])

    land(run, "c.pt", weights(64), age_seconds=3 * 3600 - 3)
    page.goto(f"./?{view}q=3 h")
    expect(page.locator(saves)).to_have_text(["c.pt"])  # as soon as it is that old


@pytest.mark.slow
def test_a_phone_shows_a_followers_error_the_step_and_who_acted(daemon, page, tmp_path):
    run = daemon.run("a-run-with-a-long-name-lr3e-4-warmup2000-batch4096-seed17")
    report = land(run, "checkpoint_with_a_long_name.pt", weights(9) | {"step": 123456})
    run.client.tag(report.name, "candidate-for-the-next-release")
    hook = "echo the-engine-refused-these-weights-because-they-do-not-fit >&2; exit 3"
    with following(daemon.grpc, run.name, tmp_path / "live", "--exec", hook):
        page.goto("./?q=seed17")
        expect(page.locator("#followers .error")).to_be_visible()
        assert is_readable(page, "overview-follower")
    page.goto(f"./?run={run.name}")
    assert is_readable(page, "run-log")
    page.set_viewport_size(PHONE)
    expect(page.locator("#saves").get_by_text("123,456")).to_be_visible()
    (event,) = run.client.log(run.name)
    expect(page.locator("#log").get_by_text(event.by)).to_be_visible()
    page.goto(f"save?name={report.name}")
    assert is_readable(page, "save")


def test_the_focus_and_a_selection_stay_when_a_save_lands(daemon, page):
    def select(locator):
        locator.evaluate("each => getSelection().selectAllChildren(each)")
        return selected()

    def selected():
        return page.evaluate("getSelection().toString()")

    one, two = daemon.run("stay-one"), daemon.run("stay-two")
    land(one, "step-1.pt", weights(11))
    land(two, "step-1.pt", weights(12))
    page.goto("./?q=stay-")
    for step, (held, saving) in enumerate([(two, one), (two, two)], 2):  # it sinks, and it rises
        (link := page.get_by_role("link", name=held.name)).focus()
        select(link)
        land(saving, f"step-{step}.pt", weights(12 + step))
        expect(page.locator(".run h2").first).to_have_text(saving.name)
        assert (page.locator(":focus").text_content(), selected()) == (held.name, held.name)

    page.goto(f"./?run={one.name}")
    page.locator("#saves").get_by_role("link", name="step-2.pt").focus()
    command = select(page.locator(".command code"))
    land(one, "step-3.pt", weights(16))
    expect(page.locator("#saves .valid.status")).to_have_count(3)
    expect(page.locator(".held")).to_contain_text("Fetch step-2.pt")
    assert (page.locator(":focus").text_content(), selected()) == ("step-2.pt", command)
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator(".command code")).to_contain_text("step-3.pt")

    # A new name, and then a save over it, whose rows for both saves have that name.
    rows = page.locator("#saves tbody tr")
    for count in (4, 5):
        data = save(weights(13 + count), daemon.runs.with_name("staged")).read_bytes()
        with (one / "step-4.pt").open("wb", buffering=0) as file:
            file.write(data[:1000])
            (link := rows.filter(has_text="writing").get_by_role("link")).focus()
            select(link)
            file.write(data[1000:])
        expect(rows.locator(".status")).to_have_text(["valid"] * count)
        assert (page.evaluate(FOCUSED_ROW), selected()) == (["valid", "step-4.pt"], "step-4.pt")
        assert one.newest("step-4.pt").version in page.locator(":focus").get_attribute("href")


def test_a_tagged_file_of_a_step_is_not_counted_or_offered_as_a_save(daemon, page, tmp_path):
    for seed, leaf in enumerate(("model.pt", "ema.pt"), 30):
        save(weights(seed), tmp_path / "step-1" / leaf)
    (run := daemon.run("parts")).path.mkdir()
    run.client.wait((tmp_path / "step-1").rename(run / "step-1"))
    run.client.tag(f"{run.name}/step-1/ema.pt", "prod")
    page.goto(f"./?run={run.name}")
    expect(page.locator("#saves .tag")).to_have_text("@prod")
    expect(page.locator("#incidents .command")).to_contain_text(f"fetch {run.name}/step-1@")
    assert [len(run.client.log(f"{run.name}@{tag}")) for tag in ("prod", "other")] == [1, 0]
    expect(page.locator(".top p")).to_have_text(re.compile("^1 save ·"))
    page.goto(f"./?q={run.name}")
    expect(page.locator(".run .tag")).to_have_text("@prod")
    expect(page.locator(".strip a")).to_have_count(1)


@pytest.mark.slow
def test_the_plots_and_the_focus_stay_on_a_series_when_another_saves(daemon, page):
    def lands(*leaves):
        for leaf in leaves:
            land(run, f"{leaf}.pt", weights(50 + len(run.ls())))
        expect(page.locator("#saves tbody .valid.status")).to_have_count(len(run.ls()))

    run, series = daemon.run("turns"), page.get_by_label("Series")
    page.goto(f"./?run={run.name}")
    lands("model-1", "ema-1")
    expect(series.locator("[aria-current]")).to_have_text("model-*.pt")
    page.locator(".plot a").first.click()
    expect(page.locator("#pointed a")).to_have_text("model-1.pt")
    series.get_by_role("link", name="model").focus()
    lands("ema-2")
    expect(page.locator("#pointed a")).to_have_text("model-1.pt")
    expect(page.locator(":focus")).to_have_text("model-*.pt")


@pytest.mark.slow
def test_a_search_finds_the_fault_that_a_streak_began_with(daemon, page):
    run = daemon.run("began")
    land(run, "step-1.pt", weights(40), is_cut=True)
    for step in range(2, 15):
        (run / f"step-{step - 1}.pt").unlink()
        land(run, f"step-{step}.pt", diverged(40 + step))
    until(lambda: not run.newest("step-1.pt"))
    page.goto("./?q=began truncated")
    expect(page.locator(".cause")).to_contain_text("It began with truncated. In step-14.pt")


def test_a_save_stays_accepted_and_a_run_with_only_rejected_saves_says_so(daemon, page):
    run = daemon.run("ruled")
    land(run, "step-1.pt", diverged(21))
    for step in range(2, 8):
        land(run, f"step-{step}.pt", weights(20 + step))
    run.client.accept(f"{run.name}/step-1.pt")
    for step in range(1, 5):
        (run / f"step-{step}.pt").unlink()
    until(lambda: len(run.ls()) == 3)
    page.goto(f"./?run={run.name}&q=accepted")
    expect(page.locator("#saves tbody tr")).to_have_text(
        [re.compile(r"valid\s+step-1.pt accepted")]
    )
    assert run.client.history(run.name)[0].status == "valid"

    for report in run.ls():
        run.client.reject(report.name)
    page.goto("./?q=ruled")
    expect(page.locator(".run-row .status")).to_have_text("rejected")
    expect(page.locator(".good-age")).to_contain_text("none")
    assert listed(run) == ("rejected", "") and run.client.runs(run.name)[0].status == "rejected"


@pytest.mark.slow
def test_runs_that_have_lost_every_mirror_say_so_even_offline(browser, serve, runs):
    size_bytes = save(weights(), runs.with_name("sample.pt")).stat().st_size
    daemon = serve("--max-store-size", int(10.9 * size_bytes))
    for number in range(14):
        land(daemon.run(f"sweep-{number:02}"), "step-1.pt", weights(number))
    until(lambda: sum(not run.mirrors for run in daemon.client.runs()) == 4)
    bare = [f"runs/sweep-{number:02}" for number in (3, 2, 1, 0)]
    with tab(browser, f"http://{daemon.http}/", viewport=DESKTOP) as page:
        page.goto(f"./?run={bare[0]}")
        expect(page.locator(".trouble", has_text="4 runs have no mirror")).to_contain_text(
            "--max-store-size"
        )
        expect(page.locator(".top")).to_contain_text("no mirror")
        page.goto("./")
        expect(page.locator("h1")).to_have_text("No alarm in 14 runs, but 4 lack a mirror")
        expect(page.locator(".run", has_text="no mirror").locator("h2")).to_have_text(bare)
        assert is_readable(page, "overview-no-mirror")
        page.get_by_role("searchbox").fill("no mirror")
        expect(page.locator(".run h2")).to_have_text(bare)

        daemon.kill()
        expect(page.locator("#offline")).to_be_visible()
        expect(page.locator("main")).to_have_css("opacity", "1")
        assert is_readable(page, "overview-offline")
