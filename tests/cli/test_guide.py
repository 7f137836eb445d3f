"""Help, completion and `status`."""

import shlex

import click
import pytest
from click.testing import CliRunner
from daemons import cli
from directories import sharded
from saves import cut, save, weights

from ckptd.cli import ckptd, guide


def test_help_lists_each_command_under_its_job():
    text = CliRunner().invoke(ckptd, ["--help"]).output
    assert {name for names in guide.JOBS.values() for name in names} == set(ckptd.commands)
    assert all(f"{job}:" in text for job in guide.JOBS) and "..." not in text.partition("\n")[2]


@pytest.mark.parametrize("name", sorted(ckptd.commands))
def test_each_command_has_an_example_that_it_accepts(name):
    example = CliRunner().invoke(ckptd, [name, "--help"]).output.partition("Example:")[2]
    program, command, *arguments = shlex.split(example)
    assert (program, command) == ("ckptd", name)
    assert ckptd.commands[name].make_context(name, arguments, click.Context(ckptd)).args == []


def test_refs_are_completed_and_status_says_what_is_wrong(run):
    def complete(typed, server=run.daemon.grpc):
        words = {"COMP_WORDS": f"ckptd fetch --server {server} {typed}", "COMP_CWORD": "4"}
        lines = cli(env=words | {"_CKPTD_COMPLETE": "bash_complete"}).stdout.split()
        return [line.removeprefix("plain,") for line in lines]

    run.client.tag(run.client.wait(sharded(run / "step-1", 81)).name, "prod")
    run.client.wait(save(weights(), run / "$(id).pt"))
    assert run.name in complete("runs/r") and complete("runs/r", "127.0.0.1:1") == []
    assert complete(f"{run.name}/") == [f"{run.name}/step-1"]
    assert complete(f"{run.name}@p") == [f"{run.name}@prod"]
    run.client.score(f"{run.name}/step-1", loss=1)
    assert complete(f"{run.name}@m") == [f"{run.name}@max:loss", f"{run.name}@min:loss"]
    run.client.score(f"{run.name}/step-1", {"pass@1": 1})
    assert complete(f"{run.name}@max:pass@") == [f"{run.name}@max:pass@1"]

    assert cli("status", run.name, "--server", run.daemon.grpc).returncode == 0
    cut(shard := sharded(run / "step-2") / "model-00001-of-00003.safetensors")
    run.client.wait(run / "step-2")
    result = cli("status", run.name, "--server", run.daemon.grpc)
    assert result.returncode == 1 and f"truncated ({shard.name})" in result.stdout
