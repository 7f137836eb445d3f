"""`fetch --rank` and `latest --server`, on a daemon that has each save whole."""

import pytest
from click.testing import CliRunner
from daemons import cli
from directories import contents, megatron
from saves import flip, save, weights

from ckptd import CkptdError, Report, Status
from ckptd.cli import ckptd
from ckptd.resume.choose import UnreadSaves
from ckptd.resume.known import KnownToDaemon
from ckptd.resume.latest import find
from ckptd.series.order import Rank
from ckptd.store.record import Record
from ckptd.types.findings import finding
from ckptd.types.stamp import Stamp
from ckptd.verify.offline import Checker


def test_fetch_brings_some_ranks_files_in_place_of_others(run, tmp_path):
    run.client.wait(megatron(run / "iter_0000100"))
    fetch = ["fetch", run.name, got := tmp_path / "got", "--server", run.daemon.grpc]
    whole = run.client.fetch(run.name, tmp_path / "whole")
    for flags, folders in (("0", ["00_000"]), ("1 --rank 2", ["00_001", "01_000"])):
        assert cli(*fetch, "--rank", *flags.split()).returncode == 0
        assert sorted(path.name for path in got.iterdir()) == [f"mp_rank_{f}" for f in folders]
        assert all((got / f).read_bytes() == (whole / f).read_bytes() for f in contents(got))
    assert "The ranks go from 0 to 3" in cli(*fetch, "--rank", 4).stderr
    assert len(contents(got)) == 2
    assert cli(*fetch, "--share").returncode == 0 and contents(got) == contents(whole)


def test_latest_asks_a_daemon_and_keeps_its_exit_statuses(run):
    def latest():
        done = cli("latest", run.name, "--server", run.daemon.grpc)
        return done.returncode, done.stdout.strip()

    assert latest() == (3, "")
    run.client.wait(flip(save(weights(1), run / "step-1.pt"), 5000))
    assert latest() == (1, "")
    run.client.wait(save(weights(2), run / "step-2.pt"))
    assert latest() == (0, f"{run.name}/step-2.pt")


def test_a_save_that_the_daemon_cannot_judge_is_neither_bad_nor_absent(run):
    def refusal(*more):
        known = KnownToDaemon(run.client, run.name, is_directory=False, to_resume=True)
        known.paths |= {record: record.name for record in more}
        with pytest.raises(CkptdError) as caught:
            find(run.name, [known], Checker(), print, has_directory=False)
        assert caught.type in (CkptdError, UnreadSaves)  # exit status 2
        return str(caught.value)

    run.path.mkdir(exist_ok=True)
    (run / "step-1.ckpt").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(500))
    run.client.wait(run / "step-1.ckpt")
    assert "step-1.ckpt may be a checkpoint" in refusal()

    report = Report(status=Status.UNREADABLE, findings=[finding("io_error", "Permission denied.")])
    newer = Record(
        report, Rank(2**63, (), 0, f"{run.name}/step-3.pt"), Stamp(0, 0, 0, 0), "", False
    )
    assert "step-3.pt may be the newest" in refusal(newer)
    run.client.wait(save(weights(2), run / "step-2.pt"))
    assert "step-3.pt may be the newest" in refusal(newer)


def test_latest_takes_its_credentials_from_the_config_file(run, tmp_path):
    (config := tmp_path / "c.toml").write_text('token_file = "absent"')
    words = ["latest", run.name, "--server", run.daemon.grpc, "--config", str(config)]
    assert "token file" in str(CliRunner().invoke(ckptd, words).exception)


def test_a_daemon_that_cannot_read_its_bucket_sends_no_job_back_to_the_start(serve, tmp_path):
    (blocker := tmp_path / "file").touch()
    daemon = serve("--remote", f"file://{blocker}/bucket")
    done = cli("latest", "runs/a", "--server", daemon.grpc)
    assert done.returncode == 2 and "has yet to read file://" in done.stderr
    assert daemon.client.ls("runs/a") == []
