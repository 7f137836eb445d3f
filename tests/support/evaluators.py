"""`ckptd evaluate` in a real process, around a shell script."""

import contextlib
import os

import forks
import torch
from daemons import CKPTD, cli
from saves import save, weights

# It notes each save that it begins, waits while a file `hold` exists, and scores by the step.
SCRIPT = """
echo "$CKPTD_STEP" >> begun
while [ -e hold ] || [ -e "hold-$CKPTD_STEP" ]; do sleep 0.02; done
echo "{\\"accuracy\\": $(cat "accuracy-$CKPTD_STEP" 2>/dev/null || echo "$CKPTD_STEP")}"
"""


def trained(step, **more):
    """A save whose weights have moved a little at each step."""
    moves = weights(step + 1)
    model = {name: torch.add(w, moves[name], alpha=0.01) for name, w in weights().items()}
    return {"model": model, "step": step, **more}


def saved(daemon, step, run="a", *, rotate=False, **more):
    """With `rotate`, the trainer deletes it as soon as it has a verdict."""
    path = save(trained(step, **more), daemon.runs / run / f"step-{step}.pt")
    report = daemon.client.wait(path)
    assert report.status == "valid"
    if rotate:
        path.unlink()
    return report


def begun(top):
    return list(map(int, (top / "begun").read_text().split())) if (top / "begun").exists() else []


def scores(daemon, name="accuracy", ref="runs/a"):
    return {row.step: row.scores[name] for row in daemon.client.history(ref) if name in row.scores}


def _arguments(server, ref, flags, script):
    where = ["--server", server.grpc] if server else []
    return ["evaluate", ref, *where, *map(str, flags), "--", "sh", "-c", script]


def evaluate(top, server, *flags, ref="runs/a", script=SCRIPT):
    """Run with --once."""
    arguments = _arguments(server, ref, ["--once", *flags], script)
    return cli(*arguments, cwd=top, env={"TMPDIR": str(top)})


@contextlib.contextmanager
def evaluating(top, server, *flags, ref="runs/a", script=SCRIPT):
    command = [*CKPTD, *_arguments(server, ref, flags, script)]
    with (log := top / "evaluate.log").open("a") as file:
        variables = os.environ | {"TMPDIR": str(top)}
        process = forks.popen(command, stdout=file, stderr=file, cwd=top, env=variables)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        print(log.read_text())
