"""Inputs with which `make fuzz` broke a parser. Each is named after its target."""

from pathlib import Path

import pytest
from fuzz_targets import TARGETS, Target

pytestmark = pytest.mark.filterwarnings("ignore")
FOUND = sorted(Path(__file__).with_name("fuzzed").iterdir())


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_valid(name, tmp_path):
    target = Target(name, tmp_path)
    assert target.run(target.seed).status == "valid"


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.name[:32])
def test_what_the_fuzzer_found_gets_a_verdict(path, tmp_path):
    report = Target(path.name.partition(".")[0], tmp_path).run(path.read_bytes())
    assert report.status == "valid" or report.findings
