"""The commands as a user types them."""

import contextlib
import json
import os
import pty
import socket
import subprocess
import sys

import forks
import pytest
import torch
from daemons import CKPTD, cli
from loaders import assert_same
from saves import cut, diverged, save, weights

import ckptd


def one_line_error(result, status=2):
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr.count("\n") == 1 and "bug" not in result.stderr
    return result.stderr


def test_check_exit_statuses(tmp_path):
    good, bad = save(weights(), tmp_path / "good.pt"), cut(save(weights(), tmp_path / "bad.pt"))
    suspect, other = save(diverged(), tmp_path / "nan.pt"), tmp_path / "notes.txt"
    other.write_text("hello")
    cases = [([good, other], 0), ([good, bad], 1), ([suspect], 1), ([bad, tmp_path / "gone.pt"], 2)]
    assert [cli("check", *paths).returncode for paths, _ in cases] == [
        status for _, status in cases
    ]


def test_check_searches_a_directory_and_prints_json(tmp_path):
    save(weights(), tmp_path / "a/step-100.pt", device="cuda:0")
    cut(save(weights(), tmp_path / os.fsdecode(b"b/\xff\n.pt")))
    (tmp_path / "a/train.bin").write_bytes(b"\1\2" * 100)
    good, bad = json.loads(cli("check", "--json", "--load", ".", cwd=tmp_path).stdout)
    assert good == {
        "path": "./a/step-100.pt",
        "status": "valid",
        "format": "torch-zip",
        "bytes": (tmp_path / "a/step-100.pt").stat().st_size,
        "tensors": 3,
        "devices": ["cuda:0"],
        "step": 100,
        "checks": ["structure", "crc", "values", "load"],
        "findings": [],
    }
    assert (tmp_path / bad["path"]).exists() and bad["findings"][0]["code"] == "truncated"
    assert "./b/\\xff\\n.pt: invalid" in cli("check", ".", cwd=tmp_path).stdout


def test_check_of_a_directory_with_no_checkpoint(tmp_path):
    assert "no checkpoint" in one_line_error(cli("check", tmp_path), 1)


def test_check_imports_neither_torch_nor_grpc(tmp_path):
    result = cli("check", save(weights(), tmp_path / "a.pt"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "grpc"}


def test_convert(tmp_path):
    source = save(weights(), tmp_path / "a.pt", device="cuda:0")
    assert cli("convert", source, tmp_path / "cpu.pt").returncode == 0
    assert "the source itself" in one_line_error(cli("convert", source, source))
    refused = cli("convert", cut(source), tmp_path / "cpu.pt")
    assert refused.returncode == 1 and "truncated" in refused.stderr
    assert_same(torch.load(tmp_path / "cpu.pt"), weights())
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "cpu.pt"]


def test_wait_ls_and_fetch(run, tmp_path):
    env = {"CKPTD_SERVER": run.daemon.grpc, "http_proxy": "http://127.0.0.1:1"}
    assert cli("wait", save(weights(), run / "step-1.pt"), env=env).returncode == 0
    bad = cli("wait", cut(save(weights(), run / "step-2.pt")), "--timeout", 60, env=env)
    assert bad.returncode == 1 and "truncated" in bad.stdout

    listed = json.loads(cli("ls", run.name, "--json", env=env).stdout)
    assert [(r["name"], r["status"]) for r in listed] == [
        (f"{run.name}/step-2.pt", "invalid"),
        (f"{run.name}/step-1.pt", "valid"),
    ]
    assert (
        listed[0]["version"] is None and len(listed[1]["version"]) == 40 and "path" not in listed[0]
    )
    assert listed[1]["version"][:12] in cli("ls", env=env).stdout

    fetched = cli("fetch", run.name, tmp_path / "got.pt", "--no-local", env=env)
    assert (fetched.stdout, fetched.stderr) == (f"{tmp_path / 'got.pt'}\n", "")
    assert_same(torch.load(tmp_path / "got.pt"), weights())
    assert "No checkpoint matches" in one_line_error(cli("fetch", "nothing", "x", env=env), 1)


def test_fetch_shows_a_progress_bar_on_a_terminal(run, tmp_path):
    run.client.wait(save(weights(), run / "[red]a.pt"))
    ours, theirs = pty.openpty()
    command = [*CKPTD, "fetch", run.name, tmp_path / "got", "--server", run.daemon.grpc]
    shown = b""
    with subprocess.Popen(
        command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert b"[red]a.pt" in shown and b"KiB" in shown


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_a_port_in_use(runs, tmp_path, taken, flag):
    free = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    error = one_line_error(cli("serve", runs, "--store", tmp_path / "store", *free, flag, taken))
    assert taken in error and "in use" in error and flag in error


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["runs", "--grpc", "0.0.0.0:0"], "--insecure"),
        (["runs", "--http", "7421"], "HOST:PORT"),
        (["runs", "--keep-last", "0"], "--keep-last"),
        (["runs", "--settle", "nan"], "number of seconds"),
        (["runs", "--min-free", "lots"], "not a size"),
        (["runs", "--allow", "truncated"], "non_finite"),
        (["runs", "--setle", "1"], "--settle"),
        (["a/runs", "b/runs"], "NAME=DIR"),
        (["runs", "runs/a"], "inside"),
        ([], "Name a directory"),
    ],
)
def test_bad_serve_arguments(tmp_path, arguments, why):
    assert why in one_line_error(cli("serve", "--store", "store", *arguments, cwd=tmp_path))
    assert os.listdir(tmp_path) == []


def test_flag_then_variable_then_file(tmp_path):
    with contextlib.ExitStack() as stack:
        unused = [stack.enter_context(socket.socket()) for _ in range(3)]
        for item in unused:
            item.bind(("127.0.0.1", 0))
        flag, variable, file = (f"127.0.0.1:{item.getsockname()[1]}" for item in unused)
        (tmp_path / "c.toml").write_text(f'server = "{file}"\nkeep-last = 2\n')
        env = {"CKPTD_CONFIG": str(tmp_path / "c.toml")}
        assert f"Cannot reach ckptd at {file}" in one_line_error(cli("ls", env=env))
        env["CKPTD_SERVER"] = variable
        assert variable in one_line_error(cli("ls", env=env))
        assert flag in one_line_error(cli("ls", "--server", flag, env=env))


def test_a_daemon_set_up_by_a_file_alone(tmp_path):
    lines = [
        'watch = ["exp=runs"]',
        'store = "kept"',
        'grpc = "127.0.0.1:0"',
        'http = "127.0.0.1:0"',
    ]
    text = "\r\n".join([*lines, "poll = true", "settle = 0", 'min_free = "1MB"'])
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig")
    cut(save(weights(), tmp_path / "runs/step-1.pt"))
    command = [*CKPTD, "serve", "--config", tmp_path / "c.toml"]
    env = os.environ | {"CKPTD_STALL_TIMEOUT": "0"}
    with forks.popen(command, stderr=subprocess.PIPE, text=True, env=env) as daemon:
        line = next(line for line in daemon.stderr if "step-1.pt" in line)
        daemon.terminate()
    assert "ERROR exp/step-1.pt is invalid: truncated: The file ends in tensor" in line
    assert "save again" in line and (tmp_path / "kept/format").exists()


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("keep_lats = 2", "Did you mean 'keep_last'?"),
        ("keep_last = 2.5", "'keep_last' in"),
        ("settle = [1]", "one value"),
        ("[serve]\nsettle = 1", "in no table"),
        ("settle = ", "not valid TOML"),
    ],
)
def test_a_bad_config_file(tmp_path, text, why):
    (tmp_path / "c.toml").write_text(text)
    assert why in one_line_error(cli("serve", "runs", "--config", "c.toml", cwd=tmp_path))


def test_a_misspelt_variable_is_pointed_out(tmp_path):
    result = cli("check", save(weights(), tmp_path / "a.pt"), env={"CKPTD_KEEP_LASTT": "1"})
    assert result.returncode == 0 and "Did you mean CKPTD_KEEP_LAST?" in result.stderr


def test_the_installed_command_runs_the_demo(tmp_path):
    command = os.path.join(os.path.dirname(sys.executable), "ckptd")
    result = subprocess.run(
        [command, "demo"], capture_output=True, text=True, cwd=tmp_path, check=True
    )
    assert "step-300.pt: invalid" in result.stdout and "torch.load gives step 200" in result.stdout
    assert "step-400.pt: suspect" in result.stdout and "Resuming from step 300" in result.stdout
    assert "val_loss" in result.stdout and "The best is step " in result.stdout
    assert cli("--version").stdout == f"ckptd {ckptd.__version__}\n"
