"""What `deploy/client` installs: every other library is hidden from the command."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import safetensors.torch
from daemons import until
from directories import pretrained
from saves import save, weights
from torch.testing import assert_close

TOP = Path(__file__).parents[2]


def dependencies(directory):
    return set(tomllib.loads((directory / "pyproject.toml").read_text())["project"]["dependencies"])


@pytest.fixture(scope="module")
def command():
    whole, client = dependencies(TOP), dependencies(TOP / "deploy/client")
    assert client < whole
    absent = {re.split("[<>=]", line)[0] for line in whole - client} | {"transformers", "peft"}
    hidden = [
        module
        for module, owners in packages_distributions().items()
        if {owner.lower().replace("_", "-") for owner in owners} <= absent
    ]
    assert "torch" in hidden
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import ckptd.__main__"
    return [sys.executable, "-c", script]


def test_fetch_and_follow_run_and_what_needs_torch_says_so(run, tmp_path, command):
    def fetch(leaf, dest, *flags):
        arguments = [*command, "fetch", f"{run.name}/{leaf}", tmp_path / dest, *server, *flags]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
        return done.returncode, done.stderr

    server = ["--server", run.daemon.grpc, "--no-local"]
    state = {"model.fc.weight": weights()["fc.weight"], "lm_head.weight": weights(1)["fc.weight"]}
    run.client.wait(top := pretrained(run / "a", state=state))
    (top.parent / "b").mkdir()
    run.client.wait(save(state, run / "b/state.pt"))
    assert fetch("a", "model", "--to", "pretrained")[0] == 0
    (shard,) = (tmp_path / "model").glob("*.safetensors")
    assert_close(safetensors.torch.load_file(shard), state)
    status, error = fetch("a", "part.pt", "--select", "model")
    assert status == 2 and "leaves lm_head.weight behind" in error
    assert fetch("a", "part.pt", "--select", "model.")[0] == 0
    for flags in (["--dtype", "bf16"], ["--to", "pretrained", "--base", top]):
        status, error = fetch("b", "new", *flags)
        assert status == 2 and "needs torch, which is not installed" in error
    with subprocess.Popen(
        [*command, "follow", f"{run.name}/b", tmp_path / "link", *server]
    ) as child:
        try:
            until(lambda: child.poll() is not None or (tmp_path / "link").exists())
            assert child.poll() is None
        finally:
            child.terminate()
