"""What `--hang-after` takes for a save."""

import itertools
import time
from dataclasses import replace

import pytest
from daemons import until
from jobs import plan_for
from saves import save, weights

import ckptd
from ckptd.job.hang import Hang

BINARY, TEXT = b"PK\3\4\0\0", b"\r\x1b[1m 10%|\xe2\x96\x88 loss 0.3\n"
SECONDS = 0.3


def hang_in(top, new_client=lambda: None, **plan):
    (top / "out").mkdir()
    plan = replace(plan_for(top / "out", top / "store"), hang_seconds=SECONDS, **plan)
    return Hang(plan, new_client)


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        file.write(data)
    time.sleep(0.01)


@pytest.mark.parametrize(
    "name", ["step-1.pt", ".tmpa8Xk2p", "tmp-checkpoint-5/optimizer", "7/ocdbt/d/0a", "link/x.bin"]
)
def test_a_save_that_takes_longer_than_the_limit_is_no_hang(tmp_path, name):
    hang = hang_in(tmp_path)
    (tmp_path / "scratch").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / "scratch")
    (tmp_path / "scratch/circle").symlink_to(tmp_path / "scratch")
    with hang.watching():
        done_at = time.monotonic() + 2 * SECONDS
        while (last_write := time.monotonic()) < done_at:
            append(tmp_path / "out" / name, BINARY)
        assert not hang.is_hung
        until(lambda: hang.is_hung)
        assert time.monotonic() - last_write > SECONDS * 0.9
    with hang.watching():
        assert not hang.is_hung


def test_logs_are_no_saves(tmp_path):
    hang = hang_in(tmp_path)
    logs = {"stdout": TEXT, "runs/events.out.tfevents.1.host": BINARY, "run-1.wandb": BINARY}
    writes = itertools.cycle(logs.items())

    def is_hung():
        name, data = next(writes)
        append(tmp_path / "out" / name, data)
        return hang.is_hung

    with hang.watching():
        until(is_hung, 20)


def test_a_node_is_not_hung_while_the_other_nodes_saves_are_unknown(tmp_path):
    hang = hang_in(tmp_path, is_node_local=True)
    with hang.watching():
        time.sleep(2 * SECONDS)
        assert not hang.is_hung


def test_a_node_is_not_hung_while_its_run_has_new_saves_elsewhere(tmp_path, run):
    flags = {"is_node_local": True, "name": run.name}
    hang = hang_in(tmp_path, lambda: ckptd.Client(run.daemon.grpc), **flags)
    before, _ = hang._look(None)
    assert hang._look(before) == (before, False)
    save(weights(), run / "step-1.pt")
    run.becomes("step-1.pt", "valid")
    assert hang._look(before)[1]
