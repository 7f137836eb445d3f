"""Real files, each with its right verdict. REFERENCE_CORPUS names the folder with index.json."""

import json
import os
from pathlib import Path

import pytest
from judge import assert_mirrors
from saves import codes

from ckptd.verify.offline import convert

CORPUS = Path(os.environ.get("REFERENCE_CORPUS", "/nonexistent"))
if CORPUS.name == "public":
    CORPUS = CORPUS.parent
if not (CORPUS / "index.json").exists():
    pytest.skip("REFERENCE_CORPUS does not name the reference corpus", allow_module_level=True)

OTHER_FORMATS = (
    "public/t7/",
    "public/tar/",
    "public/script/",
    "public/broken/farnn_cut",
    "public/broken/deepmask",
)
ENTRIES = [
    pytest.param(entry, id=entry["path"])
    for entry in json.loads((CORPUS / "index.json").read_text())
    if (CORPUS / entry["path"]).is_file()
    and not entry["path"].startswith(OTHER_FORMATS)
    and entry.get("code") != "byte_order"
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", ENTRIES)
def test_verdict_and_mirror(entry, checker, tmp_path):
    source = CORPUS / entry["path"]
    report = checker(source)
    assert report.status in entry["status"], report.findings
    assert "code" not in entry or entry["code"] in codes(report)
    assert report.devices == entry.get("devices", report.devices)
    if report.status == "valid":
        assert "load" in report.checks
        convert(str(source), str(tmp_path / "mirror"))
        assert_mirrors(tmp_path / "mirror", source)
