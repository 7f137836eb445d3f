"""The references say what the code does."""

import re
from pathlib import Path

from saves import save, weights

import ckptd
from ckptd.cli import ckptd as command
from ckptd.types.findings import CODES

TOP = Path(__file__).parents[1]


def table_of(page):
    lines = (TOP / "docs" / page).read_text().splitlines()
    return [
        [cell.strip() for cell in line.split(" | ")] for line in lines if line.startswith("| `")
    ]


def test_each_setting_is_listed_with_its_default():
    rows = {
        re.search(r"--[\w-]+", row[0])[0]: row
        for row in table_of("configuration.md")
        if "--" in row[0]
    }
    every = (param for each in command.commands.values() for param in each.params)
    settings = {p.opts[0]: p for p in every if p.envvar and p.opts[0].startswith("--")}
    assert rows.keys() == settings.keys()
    for flag, param in settings.items():
        if type(param.default) in (int, str):
            assert rows[flag][1].strip("`") == str(param.default), flag


def test_each_metric_is_listed_with_its_labels(etcd, node, tmp_path):
    daemon = node("a", *etcd.flags, "--remote", f"file://{tmp_path}/far", "--max-store-size", "1GB")
    daemon.client.wait(save(weights() | {"loss": 1.0}, daemon.runs / "a.pt"))
    served = {
        re.sub(r"_(bucket|count|sum)$", "", sample.name): set(sample.labels) - {"le"}
        for sample in daemon.samples()
        if sample.name.startswith("ckptd_")
    }
    listed = {
        name: set(re.findall(r"`(\w+)`", row[1]))
        for row in table_of("metrics.md")
        for name in re.findall(r"ckptd_\w+", row[0])
    }
    assert listed == served


def test_each_finding_command_and_public_name_is_explained():
    assert {row[0].strip("| `") for row in table_of("findings.md")} >= CODES.keys()
    assert all(f"`{name}" in (TOP / "docs/commands.md").read_text() for name in command.commands)
    calls = [name for name in vars(ckptd.Client) if not name.startswith("_")]
    api = (TOP / "docs/api.md").read_text()
    assert [name for name in [*ckptd.__all__, *calls] if not re.search(rf"[`.]{name}\b", api)] == []
    assert all(hasattr(ckptd.AsyncClient, name) for name in calls)


def test_each_link_leads_somewhere():
    for page in (TOP / "README.md", *TOP.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page, anchor)
