"""`ckptd demo --stay`."""

import http.client
import os
import re
import subprocess
from contextlib import closing

import pytest
from daemons import CKPTD


@pytest.mark.slow
def test_the_demo_stays_with_runs_to_explore_and_leaves_nothing_behind(tmp_path):
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"TMPDIR": str(tmp_path)},
    }
    with subprocess.Popen([*CKPTD, "demo", "--stay"], **options) as demo:
        try:
            address = next(m[1] for line in demo.stdout if (m := re.search("http://(.*)/", line)))
            next(line for line in demo.stdout if "Ctrl-C" in line)
            with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
                connection.request("GET", "/")
                page = connection.getresponse().read().decode()
        finally:
            demo.terminate()
            demo.communicate()
    assert "3 of 5 runs have an alarm" in page and "5 bad saves since" in page
    assert demo.returncode == 0 and not list(tmp_path.glob("ckptd-demo-*"))
