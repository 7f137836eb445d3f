"""A run's history: in the daemon, in its store, and from the command."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from courses import state, verdicts, write
from daemons import cli, until
from saves import codes, cut, save

import ckptd
from ckptd.series.order import Rank
from ckptd.store import history_table
from ckptd.store.history_table import HistoryTable, StoredRow
from ckptd.tools.history import rows_in
from ckptd.types.history import HistoryRow
from ckptd.types.stamp import Stamp
from ckptd.verify.offline import Checker

STORY = [state(10), state(20), state(30), *(state(n, scale=100) for n in range(40, 140, 10))]
STORY += [state(140), state(150, seed=1), state(160, seed=1)]
VERDICTS = [""] * 3 + ["diverged"] * 10 + ["", "reset", ""]


@pytest.mark.slow
def test_one_name_saved_over_and_over_with_one_mirror_and_a_restart(serve, runs):
    path, found = runs / "a/last.pt", []
    for states in (STORY[:6], STORY[6:]):
        with serve("--keep-last", 1) as daemon:
            found += [" ".join(codes(daemon.client.wait(save(each, path)))) for each in states]
            rows = daemon.client.history("runs/a")
            gauges = [daemon.metric(name, run="runs/a") for name in ("weight_rms", "update_ratio")]
            assert gauges == [rows[-1].weight_rms, rows[-1].update_ratio]
    assert found == [" ".join(row.codes) for row in rows] == VERDICTS
    assert [row.step for row in rows] == [each["step"] for each in STORY]
    assert rows[0].update_ratio is None and rows[1].update_ratio == pytest.approx(0.01, rel=0.2)
    assert rows[0].weight_rms == pytest.approx(0.02, rel=0.1)
    assert rows[3].layers[1].largest == pytest.approx(
        float(STORY[3]["model"]["layers.1.weight"].abs().max()), rel=1e-4
    )


def test_the_daemon_agrees_with_check_and_its_history_outlasts_the_files(run):
    paths = write(run / "backlog", [state(n, 2, 100 if n > 30 else 1) for n in range(10, 140, 10)])
    assert codes(run.client.wait(paths[-1])) == {"diverged"}
    for path in write(run / "aged", STORY):
        run.client.wait(path)
    rows = run.client.history(f"{run.name}/aged")
    assert [" ".join(row.codes) for row in rows] == verdicts(run / "aged") == VERDICTS
    offline = rows_in(str(run / "aged"), Checker(), print)
    assert [(r.version, r.layers) for r in rows] == [(r.version, r.layers) for r in offline]

    run.client.reject(rows[0].name)
    run.client.wait(cut(save(state(170), run / "aged/step-170.pt")))
    shutil.rmtree(run / "aged")
    until(lambda: not run.status("aged/step-20.pt"))
    server = ["--server", run.daemon.grpc]
    printed = json.loads(cli("history", f"{run.name}/aged", "--json", *server).stdout)
    assert printed[:-1] == [row.to_dict() for row in (replace(rows[0], rejected=True), *rows[1:])]
    assert (printed[-1]["status"], printed[-1]["weight_rms"]) == ("invalid", None)
    with pytest.raises(ckptd.NoMatch):
        run.client.history(f"{run.name}/nothing")


def test_later_saves_are_compared_with_an_accepted_one_and_forget_drops_the_rows(run):
    reports = [run.client.wait(save(each, run / "last.pt")) for each in STORY[:4]]
    run.client.accept(f"{run.name}/last.pt")
    assert run.client.wait(save(STORY[4], run / "last.pt")).status == "valid"
    assert [row.status for row in run.client.history(run.name)] == ["valid"] * 5
    run.client.forget(f"{run.name}@{reports[3].version}")
    assert [row.step for row in run.client.history(run.name)] == [10, 20, 30, 50]
    run.client.forget(run.name)
    with pytest.raises(ckptd.NoMatch):
        run.client.history(run.name)
    assert run.metric("weight_rms") is None


def test_the_command_on_a_directory(tmp_path):
    paths = write(tmp_path, STORY[:5])
    text = cli("history", tmp_path).stdout
    assert "weight RMS    ▁▁▁██" in text
    assert f"First bad save: {paths[3]} (diverged)\nLast good save: {paths[2]}\n" in text
    assert f"Moved most in {paths[3]}: model/layers.1.weight (99" in text
    (tmp_path / "empty").mkdir()
    assert cli("history", tmp_path / "empty").returncode == 1


def test_a_large_model_has_figures_by_block(tmp_path):
    model = {f"h.{n}.{m}.weight": torch.ones(8, 8) * n for n in range(256) for m in "abcdef"}
    save(model, tmp_path / "a.safetensors", "safetensors")
    (row,) = rows_in(str(tmp_path), Checker(), print)
    assert 100 < len(row.layers) <= 128 and row.layers[0].name == "h.0 and 1 more"
    assert [layer.rms for layer in row.layers] == sorted(layer.rms for layer in row.layers)


def entry(step, status="valid"):
    name = f"r/\udcff-{step}.pt"
    report = ckptd.Report(status=ckptd.Status(status), name=name, version=str(step), step=step)
    stamp = Stamp(step, 1, step, step)
    return StoredRow(
        HistoryRow.of(report, "r/*", None, {}), Rank(step, (), step, name), stamp, 0, b"sketch"
    )


def test_the_table_is_bounded_and_keeps_the_last_good_sketches(tmp_path, monkeypatch):
    monkeypatch.setattr(history_table, "MOST_ROWS", 12)
    table = HistoryTable(tmp_path)
    for step in range(1, 31):
        table.add("r", entry(step, "valid" if step <= 6 else "suspect"))
    assert sorted(e.row.step for e in table.sketched("r/*")) == [3, 4, 5, 6, 27, 28, 29, 30]
    assert len(table.names()) == 12
    table.drop(table.names(), "30")
    assert table.newest()["r"].row == entry(29, "suspect").row
    table.drop_run("r")
    assert table.names() == []


def test_a_damaged_table_is_set_aside(tmp_path):
    (tmp_path / "saves.sqlite").write_bytes(b"damage" * 1000)
    (table := HistoryTable(tmp_path)).add("r", entry(1))
    assert table.sketched("r/*") == [entry(1)] and (tmp_path / "damaged.sqlite").exists()
