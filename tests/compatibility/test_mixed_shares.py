"""With --node-local, a release and today's code each hold a share of one save."""

import pytest
import torch
from released import TODAY, files_in
from saves import save


@pytest.mark.slow
def test_either_side_gathers_the_shares_of_both(released_code, etcd, tmp_path):
    flags = [*etcd.flags, "--node-local"]
    with (
        released_code.daemon(tmp_path / "released", *flags) as released,
        TODAY.daemon(tmp_path / "today", *flags) as today,
    ):
        pair = released, today
        for number in range(30):  # which side gathers depends on the run's name
            for rank, daemon in enumerate(pair):
                value = {"w": torch.full((9,), number + rank / 2), "world_size": 2}
                save(value, daemon.runs / f"run{number}/step-1/rank_{rank}.pt")
            for daemon in pair:
                daemon.run(f"run{number}").becomes("step-1", "valid")
                assert len(daemon.client.load(f"runs/run{number}")) == 2
            if all(daemon.metric("checkpoints_total", status="valid") for daemon in pair):
                break
        assert number < 29 and not any(daemon.metric("failures_total") for daemon in pair)


@pytest.mark.slow
def test_a_release_serves_and_fetches_a_save_that_no_node_has_whole(released_code, etcd, tmp_path):
    flags = [*etcd.flags, "--node-local"]
    with (
        released_code.daemon(tmp_path / "released", *etcd.flags, watch=[]) as released,
        TODAY.daemon(tmp_path / "a", *flags) as a,
        TODAY.daemon(tmp_path / "b", *flags) as b,
    ):
        saved = {}
        for rank, daemon in enumerate((a, b)):
            value = {"w": torch.full((2 << 20,), rank + 0.5), "world_size": 2}
            path = save(value, daemon.runs / f"run/step-1/rank_{rank}.pt")
            saved[path.name] = path.read_bytes()
        for number, daemon in enumerate((released, a, b)):
            daemon.run("run").becomes("step-1", "valid")
            fetch = ["fetch", "runs/run", "--server", daemon.grpc]
            released_code.module("ckptd", *fetch, got := tmp_path / f"got{number}")
            assert files_in(got) == saved
            one = tmp_path / f"one{number}.pt"
            released_code.module("ckptd", *fetch, one, "--select", "rank_1", "--to", "torch")
            assert torch.equal(torch.load(one)["w"], value["w"])
