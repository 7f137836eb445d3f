"""Today's `follow` against a release's daemon."""

from daemons import cli, following, until
from saves import save, weights


def test_follow_needs_nothing_new_except_for_a_group(released_code, tmp_path):
    with released_code.daemon(tmp_path) as daemon:
        run, link = daemon.new_run(), tmp_path / "model"
        with following(daemon.grpc, run.name, link, "--gate", "true") as (_, log):
            for step in (1, 2):
                run.client.wait(path := save(weights(step), run / f"step-{step}.pt"))
                until(lambda path=path: link.resolve().name == path.name)
        assert "WARNING" not in log.read_text()
        result = cli(
            "follow", run.name, tmp_path / "other", "--group", "g", "--server", daemon.grpc
        )
        assert result.returncode == 2 and "too old" in result.stderr
        assert not (tmp_path / "other").exists()
