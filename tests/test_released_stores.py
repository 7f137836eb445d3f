"""What each release has stored still opens. make_store_fixture.py wrote these."""

import shutil
from pathlib import Path

import pytest
from loaders import assert_same
from make_store_fixture import state

FIXTURES = sorted(Path(__file__).with_name("stores").iterdir())


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
@pytest.mark.parametrize("part", ["store", "remote"])
def test_everything_in_it_is_served(serve, runs, tmp_path, fixture, part):
    shutil.copytree(fixture / part, tmp_path / part)
    client = serve(*["--remote", f"file://{tmp_path}/remote"] * (part == "remote")).client
    for ref, step in {"runs/a": 2, "runs/a@prod": 1, "runs/b": 5}.items():
        assert_same(dict(client.load(ref)), state(step))
    reports = {report.step: report for report in client.ls()}
    assert reports[3].rejected and reports[2].devices == ["cuda:0"]
    assert part == "remote" or reports[4].findings[0].code == "truncated"
    assert [problem for _, problem in client.scrub()] == [""] * (4 if part == "store" else 3)
