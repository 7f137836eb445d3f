"""`follow --gate` and `--group`, and `ckptd followers`."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from click.testing import CliRunner
from daemons import cli, following, until
from saves import save, weights

from ckptd.cli import ckptd as command
from ckptd.client.following.heartbeats import list_followers


def publish(run, step):
    return run.client.wait(save(weights(step), run / f"step-{step}.pt"))


def states(run):
    listed = list_followers(run.client._connections)
    return sorted(each.state for each in listed if each.ref == run.name)


def test_a_failed_gate_keeps_the_link_and_is_shown_until_a_good_version_comes(run, tmp_path):
    gate = 'test -f "$CKPTD_PATH" && echo "${CKPTD_NAME##*/} $(ls model)" >> seen; '
    gate += 'test "${CKPTD_NAME##*/}" != step-2.pt'
    link, first = tmp_path / "model", publish(run, 1)
    with following(run.daemon.grpc, run.name, link, "--gate", gate):
        until(lambda: states(run) == ["current"])
        second = publish(run, 2)
        until(lambda: states(run) == ["failed"])
        assert link.resolve().name == "step-1.pt"
        shown = json.loads(cli("followers", "--json", "--server", run.daemon.grpc).stdout)
        (row,) = (row for row in shown if row["ref"] == run.name)
        assert (row["version"], row["wanted"]) == (first.version, second.version)
        assert row["host"] and row["name"] == first.name and row["group"] is None
        assert "--gate command ended with status 1" in row["error"]
        table = CliRunner().invoke(command, ["followers", "--server", run.daemon.grpc]).output
        assert f"{first.version[:12]} -> {second.version[:12]}  {row['error']}" in table
        assert run.daemon.metric("followers_behind") and run.daemon.metric("followers_failing")
        assert run.name in [event["ref"] for event in run.daemon.events("follower_failed")]
        publish(run, 3)
        until(lambda: states(run) == ["current"] and link.resolve().name == "step-3.pt")
    assert states(run) == []
    seen = ["step-1.pt ", "step-2.pt model", "step-3.pt model"]
    assert (tmp_path / "seen").read_text().splitlines() == seen


def test_a_slow_gate_is_not_starved_by_new_saves_and_lets_no_rejected_one_through(run, tmp_path):
    def at_gate(step):
        until((tmp_path / f"step-{step}.pt.in").exists)

    def let_through(step):
        (tmp_path / f"step-{step}.pt.out").touch()

    gate = 's=${CKPTD_NAME##*/}; touch "$s.in"; until test -f "$s.out"; do sleep 0.05; done'
    link, first = tmp_path / "model", publish(run, 1)
    with following(run.daemon.grpc, run.name, link, "--gate", gate) as (_, log):
        at_gate(1)
        run.client.reject(first.name)
        let_through(1)
        until(lambda: "has been rejected" in log.read_text())
        assert not link.exists()
        publish(run, 2)
        for step in (2, 3):
            at_gate(step)
            publish(run, step + 1)
            let_through(step)
        at_gate(4)
        assert link.resolve().name in ("step-2.pt", "step-3.pt")  # it may skip one, not both


def test_a_group_takes_turns_through_a_daemons_restart_and_halts_on_a_failure(
    serve, runs, tmp_path
):
    def calls():
        return (tmp_path / "calls").read_text().split()

    script = 'step=${CKPTD_NAME##*/}; echo "$step" >> calls; mkdir turn || echo overlap >> calls; '
    script += 'until test -f go; do sleep 0.05; done; rmdir turn; test "$step" != step-2.pt'
    run, links = serve().run("a"), [tmp_path / "one", tmp_path / "other"]
    address = run.daemon.grpc
    with contextlib.ExitStack() as stack:
        for link in links:
            stack.enter_context(
                following(address, run.name, link, "--exec", script, "--group", "g")
            )
        publish(run, 1)
        until(lambda: states(run) == ["queued", "reloading"])
        run.daemon.kill()
        run = serve(grpc=address).run("a")
        until(lambda: (run.daemon.metric("grpc_requests_total", method="Heartbeat") or 0) > 4)
        assert calls() == ["step-1.pt"]
        (tmp_path / "go").touch()
        until(lambda: states(run) == ["current"] * 2)

        bad = publish(run, 2)
        until(lambda: states(run) == ["failed", "halted"])
        assert calls()[2:] == ["step-2.pt", "step-1.pt"]  # the one that failed has gone back
        assert [link.resolve().name for link in links] == ["step-1.pt"] * 2
        run.client.reject(bad.name)
        until(lambda: states(run) == ["current"] * 2)
        assert run.daemon.metric("followers_failing") == 0
        publish(run, 3)
        until(lambda: calls()[4:] == ["step-3.pt"] * 2 and states(run) == ["current"] * 2)


def test_a_daemon_that_lacks_a_call_is_named_as_too_old():
    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    result = CliRunner().invoke(command, ["followers", "--server", address])
    server.stop(0)
    assert "too old" in str(result.exception)


@pytest.mark.parametrize(
    "flags",
    [["--at-once", "2"], ["--group", ""], ["--group", "g" * 201], ["--gate", " "]],
    ids=["no group", "empty group", "long group", "empty gate"],
)
def test_flags_that_would_protect_nothing_are_refused(tmp_path, flags):
    arguments = ["follow", "runs", str(tmp_path / "model"), "--server", "127.0.0.1:1", *flags]
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == 2 and flags[0] in result.output
