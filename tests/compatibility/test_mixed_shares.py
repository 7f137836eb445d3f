"""With --node-local, a release and today's code each hold a share of one save."""

import pytest
import torch
from released import TODAY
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
