"""What the page shows of scores, of damaged saves and of large models, in a real browser."""

import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from browsers import PHONE, tab
from daemons import following, until
from directories import sharded, sliced
from evaluators import evaluate, saved
from playwright.sync_api import expect
from saves import TORCH_FORMATS, cut, save, weights
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

from ckptd.server.page import words
from ckptd.tools.history import rows_in
from ckptd.tools.inspection import inspect
from ckptd.tools.salvage import salvage
from ckptd.types.text import human_size
from ckptd.verify.offline import Checker

ODD = "<img src=x>\"'&@max:"


@pytest.fixture
def page(browser, run):
    with tab(browser, f"http://{run.daemon.http}/") as page:
        yield page


def plot(page, title):
    return page.locator(".plot", has=page.get_by_text(title, exact=True))


def heights(figure):
    """The line's distance from the top at each of its points, in percent."""
    return [float(y) for y in figure.locator(".line").get_attribute("d").split()[1::2]]


def test_scores_are_plotted_as_they_come_with_the_best_valid_save_marked(run, page, tmp_path):
    for step, loss in enumerate([0.9, -0.2, 0.4, 0.5, 0.6], 1):
        saved(run.daemon, step, run.path.name, rotate=step == 1, loss=loss)
    page.goto(f"./?run={run.name}")
    expect(page.locator(".plot b")).to_contain_text(["loss", "Weight RMS"])
    loss = plot(page, "loss")
    expect(loss.locator(".marked")).to_contain_text("Lowest: -0.2 in step-2.pt. Only valid")
    assert loss.locator(".best").get_attribute("cy") == f"{max(heights(loss))}%"

    for step, value in ((1, 0.9104), (3, 0.9102), (5, 0.9101)):
        run.client.score(f"{run.name}/step-{step}.pt", {ODD: value})
    odd = plot(page, ODD)
    expect(odd.locator("use")).to_have_count(3)
    expect(odd.locator(".marked")).to_contain_text("Highest: 0.9104 in step-1.pt")
    assert heights(odd) == sorted(set(heights(odd))) and not page.locator("img").count()

    run.client.reject(f"{run.name}/step-2.pt")
    expect(loss.locator(".marked")).to_contain_text("Lowest: 0.4 in step-3.pt")
    with following(run.daemon.grpc, f"{run.name}@min:{ODD}", tmp_path / "live"):
        expect(odd.locator(".marked")).to_contain_text(
            "Best: 0.9101 in step-5.pt. The lowest of the valid saves, as a follower asks."
        )
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.slow
def test_a_low_score_behind_the_newest_save_and_a_failed_evaluator_show(run, page, tmp_path):
    def score(*flags, **options):
        return evaluate(tmp_path, run.daemon, *flags, ref=run.name, **options)

    for step in (10, 20, 25):
        saved(run.daemon, step, run.path.name)
    page.goto(f"./?run={run.name}")
    (tmp_path / "accuracy-20").write_text("0.5")
    score("--every", 10, "--expect", "accuracy>=1", "--name", "gate")
    expect(page.locator("h1 .status")).to_have_text("suspect")
    expect(page.locator(".last-good .name")).to_have_text("step-10.pt")
    expect(page.locator(".cause")).to_contain_text("gate found that accuracy is 0.5")
    expect(page.locator(".since")).to_contain_text("step-25.pt. Later saves are valid until")
    expect(plot(page, "accuracy").locator("use.suspect")).to_have_count(1)
    saved(run.daemon, 30, run.path.name)
    expect(page.locator(".since a")).to_have_text("step-30.pt")
    score("--every", 10, "--expect", "accuracy>=1", "--name", "gate")
    expect(page.locator(".incident")).to_have_count(0)

    page.goto(f"save?name={run.name}/step-20.pt")
    expect(page.locator("#findings")).to_contain_text("low_score")
    expect(page.locator("#scores dl div")).to_have_text(["accuracy0.5"])
    page.goto(f"save?name={run.name}/step-30.pt")
    failing = "echo '<b>out of memory</b>' >&2; exit 3"
    assert score("--every", 30, "--name", "broken", script=failing).returncode == 1
    expect(page.locator("#scores .finding b")).to_have_text("The evaluator broken failed.")
    expect(page.locator("#scores .command")).to_contain_text("<b>out of memory</b>")


@pytest.mark.slow
def test_keep_best_says_which_end_is_best_and_scores_outlast_their_saves(browser, serve):
    daemon = serve("--keep-last", 1, "--keep-best", "1:z_loss:max")
    for step in range(1, 17):
        saved(daemon, step, rotate=True, z_loss=-abs(step - 8.5))
    until(lambda: not daemon.run("a").newest("step-1.pt"))
    with tab(browser, f"http://{daemon.http}/") as page:
        page.goto("./?run=runs/a")
        expect(page.locator(".marked")).to_contain_text(
            "Best: -0.5 in step-8.pt. The highest of the valid saves, as --keep-best asks."
        )
        daemon.client.score("runs/a/step-1.pt", dict.fromkeys("abcdefg", 1))
        expect(page.locator("#scores b")).to_have_text(["z_loss", *"abcde"])
        expect(plot(page, "a")).to_contain_text("1 in step-1.pt, which is gone")
        page.locator("#scores").get_by_role("link", name="Next").click()
        expect(page.locator("#scores b")).to_have_text(["f", "g"])


def in_halves(path, state, **options):
    """A DCP save with two shards, in which each matrix has two slices."""

    def halves(whole):
        if whole.ndim < 2:
            return whole
        parts = [part.contiguous() for part in whole.chunk(2, 1)]
        return LocalShardsWrapper(parts, [(0, 0), (0, parts[0].shape[1])])

    state = {"model": {name: halves(tensor) for name, tensor in state.items()}, "step": 1}
    writer = dcp.FileSystemWriter(path, thread_count=2, **options)
    dcp.save(state, storage_writer=writer, no_dist=True)
    return path


def damaged(kind, path):
    state = weights() | {f"layers.{n}.weight": torch.ones(16, 128) for n in range(4)}
    if kind == "dcp, cut":
        cut(in_halves(path, state) / "__0_0.distcp", 0.8)
    elif kind == "dcp, missing":
        (in_halves(path, state) / "__0_1.distcp").unlink()
    elif kind == "dcp of safetensors, cut":
        whole = {name: tensor.flatten() for name, tensor in state.items()}
        in_halves(path, whole, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
        cut(path / "__0_1.distcp")
    elif kind == "slices, cut":
        cut(sliced(path, state, 0) / "shard-00002-model-00001-of-00001.safetensors", 0.7)
    elif kind == "shard, cut":
        cut(save(state, sharded(path) / "model-00001-of-00003.safetensors", "safetensors"), 0.7)
    elif kind == "shard, missing":
        (sharded(path) / "model-00002-of-00003.safetensors").unlink()
    else:
        return cut(save(state, path.with_suffix(".pt"), kind), 0.7)
    return path


def tensor_rows(page):
    """Each tensor's form and size, and whether it is marked as lost, by its name."""
    rows = page.locator("#tensors tbody tr").evaluate_all(
        """rows => rows.map(row => [
            row.querySelector("code").title, row.cells[1].firstChild.data, row.cells[2].innerText,
            row.querySelector(".status")?.innerText === "lost"])"""
    )
    return {name: (form.strip(), size.strip(), is_lost) for name, form, size, is_lost in rows}


RARER = ["dcp, missing", "dcp of safetensors, cut", "slices, cut", "shard, missing", *TORCH_FORMATS]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "kind", ["dcp, cut", "shard, cut", *(pytest.param(k, marks=pytest.mark.slow) for k in RARER)]
)
def test_a_damaged_save_has_the_tensors_of_inspect_and_the_losses_of_salvage(
    run, page, tmp_path, kind
):
    staged = damaged(kind, tmp_path / "step-1")
    report = run.client.wait(path := staged.rename(run / staged.name))
    page.goto(f"save?name={report.name}")
    expect(page.locator("#tensors .total")).to_be_visible()
    shown, lost = tensor_rows(page), salvage(str(path), str(tmp_path / "rest.pt")).lost
    assert lost and {name for name, row in shown.items() if row[2]} == set(lost)
    listed = {
        each["name"]: (f"{each['dtype']} {each['shape']}", human_size(each["bytes"]))
        for each in inspect(str(path), None).entries
        if each.get("dtype", "unknown") != "unknown"
    }
    assert {name: row[:2] for name, row in shown.items() if row[0] != "unknown"} == listed
    page.get_by_role("link", name=f"{len(lost)} lost").click()
    expect(page.locator("#tensors tbody tr")).to_have_count(len(lost))


def test_of_two_tensors_with_one_name_only_that_of_the_cut_file_is_marked(run, page, tmp_path):
    cut(save(weights(1), tmp_path / "step-1/ema.safetensors", "safetensors"), 0.7)
    save(weights(2, rows=32), tmp_path / "step-1/model.safetensors", "safetensors")
    report = run.client.wait((tmp_path / "step-1").rename(run / "step-1"))
    page.goto(f"save?name={report.name}")
    forms = ["float32 [64, 128]", "float32 [8, 64]"]
    expect(page.locator("#tensors .blamed .form")).to_have_text(forms)
    expect(page.locator("#tensors .blamed .status")).to_have_text(["lost", "lost"])


def experts():
    """3,072 matrices in 32 layers."""
    names = [f"layers.{n // 96}.experts.{n % 96}.weight" for n in range(3072)]
    values = torch.randn(3072, 8, 8, generator=torch.Generator().manual_seed(0))
    return {name: 0.02 * each for name, each in zip(names, values, strict=True)}


# Of its layer, the last that a sketch would take.
GROWN = max(
    (f"layers.7.experts.{n}.weight" for n in range(96)),
    key=lambda name: zlib.crc32(ascii(f"{name} [8, 8]").encode()),
)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_layers_largest_value_is_of_every_tensor_and_slice(tmp_path):
    model = experts() | {"layers.9.norm.weight": torch.full((8,), 3.0)}
    model |= {"layers.9.attn.bias": torch.full((8, 8), -torch.inf)}  # a mask
    model[GROWN] *= 300
    save(model, tmp_path / "a/model.safetensors", "safetensors")
    (row,) = rows_in(str(tmp_path / "a"), Checker(), print)
    assert row.layers[7].largest == pytest.approx(float(model[GROWN].abs().max()), rel=1e-4)
    assert (row.layers[9].largest, round(row.layers[9].rms, 2)) == (3, 0.02)
    matrices = torch.stack([tensor for name, tensor in model.items() if "experts" in name])
    assert row.weight_rms == pytest.approx(float(matrices.square().mean().sqrt()), rel=0.02)

    (state := weights())["fc.weight"][-1, -1] = 50
    in_halves(tmp_path / "b/step-1", state)
    (row,) = rows_in(str(tmp_path / "b"), Checker(), print)
    assert {layer.name: layer.largest for layer in row.layers}["model/fc.weight"] == 50


@pytest.mark.slow
def test_one_matrix_of_3072_that_grows_shows_in_its_layer_and_in_the_plot(run, page):
    model = experts()
    for step in (1, 2, 3):
        model = {name: 1.001 * tensor for name, tensor in model.items()}
        model[GROWN] *= 300 if step == 3 else 1
        run.client.wait(save(model, run / f"step-{step}.safetensors", "safetensors"))
    page.goto(f"./?run={run.name}&heat=largest")
    rms = plot(page, "Weight RMS")
    assert heights(rms)[2] < 20 < 80 < heights(rms)[1]
    expect(rms.locator("figcaption")).to_contain_text("sampled")
    expect(page.locator("#heat")).to_contain_text("are from samples")
    expect(page.locator(".cells .level-8")).to_have_attribute("d", "M2 7h1v1h-1z")
    page.goto(f"save?name={run.name}/step-3.safetensors")
    largest = page.locator(".layers tr", has=page.get_by_text("layers.7", exact=True))
    expect(largest.locator("td").nth(3)).to_have_text(words.number(float(model[GROWN].abs().max())))


@pytest.mark.parametrize(
    ("count", "onset"), [(4, 3), pytest.param(600, 218, marks=pytest.mark.slow)]
)
@pytest.mark.timeout(900)
def test_a_click_on_a_plot_opens_the_heat_map_where_slow_growth_began(run, page, count, onset):
    model = weights(rows=4)
    for step in range(1, count + 1):
        model = {name: 1.0001 * tensor for name, tensor in model.items()}
        model["head.weight"] *= 1.01 if step >= onset else 1
        run.client.wait(path := save({"model": model, "step": step}, run / f"step-{step}.pt"))
        path.unlink()
    page.goto(f"./?run={run.name}")
    update = plot(page, "Update ratio")
    line = heights(update)  # the first save has no update
    assert len(line) == count - 1 and line[onset - 2] < line[onset - 3] - 20
    update.locator("a", has_text=f"step-{onset}.pt,").click()
    expect(page.locator("#pointed a")).to_have_text(f"step-{onset}.pt")
    expect(page.locator("#heat .chosen")).to_be_in_viewport()
    page.get_by_role("link", name="Largest value").click()
    page.wait_for_load_state()
    page.get_by_role("searchbox").fill("no such save")
    expect(page.locator("#saves .empty")).to_be_visible()
    column = page.locator(".cells a", has_text=f"step-{onset}.pt:")
    assert column.locator("rect").get_attribute("x") == page.locator(".chosen").get_attribute("x")
    column.click()
    expect(page.locator(".layers code").first).to_have_text("model/head.weight")
