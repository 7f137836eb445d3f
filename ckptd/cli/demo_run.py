"""The demo itself: a real daemon and a real training loop, in a temporary directory."""

import contextlib
import http.client
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import torch

from ckptd.cli import demo_stay, history, output
from ckptd.client.client import Client
from ckptd.job import daemon
from ckptd.types.errors import CkptdError
from ckptd.types.report import Status

_STEPS = (100, 200, 300)
_BUG = "The demo did not go as it should. This is a bug in ckptd."


def run(*, stay: bool) -> None:
    torch.set_num_threads(1)  # the models are too small to share out
    with tempfile.TemporaryDirectory(prefix="ckptd-demo-") as scratch:
        top = Path(scratch)
        (top / "runs/demo").mkdir(parents=True)
        _heading("1. Start a daemon:  ckptd serve runs")
        arguments = [str(top / "runs"), "--store", str(top / "store"), "--min-free", "0"]
        with _child_daemon(arguments) as (grpc, metrics), Client(grpc) as client:
            click.echo(f"gRPC on {grpc}, metrics on {metrics}")
            _heading(f"2. Train and save. Step {_STEPS[-1]} is cut short, as by a full disk.")
            torch.manual_seed(0)
            model, inputs = _new_model(), torch.randn(256, 16)
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(1, _STEPS[-1] + 1):
                _train(model, optimizer, inputs)
                if step in _STEPS:
                    path = top / f"runs/demo/step-{step}.pt"
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save({**state, "step": step}, path)
                    if step == _STEPS[-1]:
                        os.truncate(path, path.stat().st_size * 6 // 10)
                    else:
                        expected = model(inputs)
                    output.show(report := client.wait(path))

            _heading("3. The alarm, as Prometheus sees it at /metrics")
            for line in _scrape(metrics):
                if line.startswith("ckptd_latest") or (
                    line.startswith("ckptd_fail") and not line.endswith(" 0.0")
                ):
                    click.echo(line)

            _heading("4. Fetch the newest good save:  ckptd fetch runs/demo model.pt")
            fetched = torch.load(client.fetch("runs/demo", top / "model.pt", progress=False))
            model.load_state_dict(fetched["model"])
            if report.status is not Status.INVALID or not torch.equal(model(inputs), expected):
                raise CkptdError(_BUG)
            click.echo(f"torch.load gives step {fetched['step']}, with the same outputs as before.")
            _diverge_and_roll_back(client, top)
            if stay:
                _stay(client, top, grpc, metrics)
    _heading("Now watch your own run:  ckptd serve DIR")


@contextlib.contextmanager
def _child_daemon(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Run a daemon on free ports, with none of the user's settings. Yields its two addresses."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("CKPTD_")}
    ports = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with daemon.spawn([*arguments, *ports], variables) as process:
        line = ""
        for line in process.stderr or ():
            if (event := daemon.event_in(line)) and event.get("event") == "listening":
                # A pipe that nobody reads would fill up, and stop the daemon.
                threading.Thread(target=all, args=[process.stderr], daemon=True).start()
                assert process.stdin
                with process.stdin:  # closing it ends the daemon, and so frees the log's pipe
                    yield event["grpc"], event["http"]
                return
        raise CkptdError(f"The daemon did not start: {line.strip()}")


def _diverge_and_roll_back(client: Client, top: Path) -> None:
    _heading("5. Another run's learning rate jumps after step 300. Its save loads, and has no NaN.")
    (folder := top / "runs/spike").mkdir()
    model, inputs, held_out = _new_model(), torch.randn(256, 16), torch.randn(256, 16)
    optimizer = torch.optim.Adam(model.parameters())

    def train_and_save(step: int) -> Status:
        for _ in range(100):
            _train(model, optimizer, inputs)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, path := folder / f"step-{step}.pt")
        output.show(report := client.wait(path))
        client.score(path, val_loss=_loss(model, held_out).item())
        return report.status

    statuses = [train_and_save(step) for step in _STEPS]
    optimizer.param_groups[0]["lr"] = 10
    statuses.append(train_and_save(400))

    _heading("6. Roll back to the newest good save, and train on")
    saved = torch.load(client.fetch("runs/spike", top / "resume.pt", progress=False))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    click.echo(f"Resuming from step {saved['step']}.")
    statuses += [train_and_save(saved["step"] + more) for more in (100, 200)]

    _heading("7. The run's health, with the score that each save got:  ckptd history runs/spike")
    history.show(rows := client.history("runs/spike"))
    _heading("8. Fetch the save with the best score:  ckptd fetch runs/spike@min:val_loss best.pt")
    best = torch.load(client.fetch("runs/spike@min:val_loss", top / "best.pt", progress=False))
    click.echo(f"The best is step {best['step']}.")
    is_best = best["step"] == min(rows, key=lambda row: row.scores["val_loss"]).step
    if statuses != [*[Status.VALID] * 3, Status.SUSPECT, *[Status.VALID] * 2] or not is_best:
        raise CkptdError(_BUG)


def _stay(client: Client, top: Path, grpc: str, http: str) -> None:
    _heading(f"9. Explore the page:  http://{http}/")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        click.echo("It fills as three more runs train.")
        healthy = demo_stay.fill(client, top / "runs")
        click.echo(f"One goes on saving. For commands, use --server {grpc}. Ctrl-C ends the demo.")
        demo_stay.keep_training(healthy)


def _train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    optimizer.zero_grad()
    _loss(model, inputs).backward()
    optimizer.step()


def _loss(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(inputs), inputs.sin())


def _new_model() -> torch.nn.Sequential:
    return torch.nn.Sequential(torch.nn.Linear(16, 128), torch.nn.GELU(), torch.nn.Linear(128, 16))


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _scrape(address: str) -> list[str]:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()
