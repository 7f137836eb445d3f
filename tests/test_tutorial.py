"""The tutorial's scripts and commands, taken from the page, print what the page shows."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path(__file__).parents[1]
VARYING = {
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "TIME",
    r"127\.0\.0\.1:\d+": "ADDRESS",
    r"ckptd \d+\.\d+\S*:": "ckptd RELEASE:",
    r"\b([0-9a-f]{40}|[0-9a-f]{12})\b": "VERSION",
    r"set-aside/[^/]+": "set-aside/FOLDER",
    r"\.ckptd \([\d.]+ KiB\)": ".ckptd (SIZE)",  # the store's files hold paths and times
}


def steady(output):
    for pattern, word in VARYING.items():
        output = re.sub(pattern, word, output)
    return output.splitlines()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (TOP / page).read_text(), re.M | re.S)


def commands(page):
    """Each command of a page, with the output that is shown below it."""
    text = "".join(blocks(page, "console"))
    return [each.split("\n", 1) for each in re.split(r"^\$ ", text, flags=re.M)[1:]]


class Shell:
    """Runs commands as typed. A daemon takes free ports, and later commands are led to it."""

    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        self._variables = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "CKPTD_GRPC": "127.0.0.1:0",
            "CKPTD_HTTP": "127.0.0.1:0",
        }

    def output_of(self, command):
        process = subprocess.Popen(
            ["bash", "-c", f"exec {command.removesuffix('&')}"],
            cwd=self._directory,
            env=self._variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        if command.endswith("&"):
            output = process.stdout.readline()
            listening = re.search(r"gRPC on (\S+),", output)
            assert listening, output
            self._variables["CKPTD_SERVER"] = listening[1]
        else:
            output = process.stdout.read()
            assert process.wait() == 0, output
        return output.replace(str(self._directory), "/srv/demo")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_tutorial_prints_what_it_shows(tmp_path):
    for script in blocks("docs/tutorial.md", "python"):
        (tmp_path / re.match(r"# (\S+)", script)[1]).write_text(script)
    with contextlib.ExitStack() as stack:
        shell = Shell(tmp_path, stack)
        for command, shown in commands("docs/tutorial.md"):
            assert steady(shell.output_of(command)) == steady(shown), command
    assert (tmp_path / "live").is_symlink()


def test_the_readme_shows_a_part_of_the_tutorial():
    ((command, shown),) = commands("README.md")
    whole = dict(commands("docs/tutorial.md"))[command]
    assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), whole, re.S)
