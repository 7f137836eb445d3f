"""What `--help` and a shell's completion say: commands by job, an example of each, and refs."""

import contextlib
import shlex
import threading
from typing import Any

import click
from click.shell_completion import CompletionItem
from click.types import StringParamType

from ckptd.cli.settings import CREDENTIALS
from ckptd.types.errors import CkptdError

JOBS = {
    "Protect a training run": {
        "run": "ckptd run out -- python train.py --resume={latest}",
        "serve": "ckptd serve runs --keep-last 5",
        "wait": "ckptd wait out/step-100.pt",
        "latest": "ckptd latest out",
        "demo": "ckptd demo --stay",
    },
    "See what is going on": {
        "status": "ckptd status",
        "jobs": "ckptd jobs",
        "ls": "ckptd ls runs/gpt --bad",
        "history": "ckptd history runs/gpt",
        "log": "ckptd log runs@prod",
        "du": "ckptd du runs/gpt",
        "followers": "ckptd followers",
        "nodes": "ckptd nodes",
    },
    "Rule on a save": {
        "evaluate": "ckptd evaluate runs/gpt --to pretrained -- python eval.py {path}",
        "score": "ckptd score runs/gpt/step-900.pt accuracy=0.81",
        "tag": "ckptd tag runs/gpt prod",
        "reject": "ckptd reject runs@prod",
        "accept": "ckptd accept runs/gpt/step-900.pt",
        "forget": "ckptd forget runs/old-sweep",
        "scrub": "ckptd scrub runs/gpt",
    },
    "Bring a model to an inference node": {
        "fetch": "ckptd fetch runs/gpt model --to pretrained",
        "follow": "ckptd follow runs@prod /models/prod --vllm http://127.0.0.1:8000",
    },
    "Work on files, with no daemon": {
        "check": "ckptd check out",
        "inspect": "ckptd inspect out/step-100.pt --select model",
        "diff": "ckptd diff out/step-100.pt out/step-200.pt",
        "convert": "ckptd convert out/step-100.pt model.safetensors --select model",
        "salvage": "ckptd salvage cut.pt rescued.pt",
    },
}
COMPLETION = 'For completion in bash: eval "$(_CKPTD_COMPLETE=bash_source ckptd)"'
_PATIENCE_SECONDS = 2  # for a daemon, while a user waits at a tab key


class Commands(click.Group):
    """Lists its commands by job, and gives each its example and the completion of refs."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        example = next(each[str(cmd.name)] for each in JOBS.values() if cmd.name in each)
        cmd.epilog = f"\b\nExample:\n  {example}"
        for param in cmd.params:
            if isinstance(param, click.Argument) and param.type is click.STRING:
                param.type = _Completed()
        super().add_command(cmd, name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            commands = (self.commands[name] for name in names if name in self.commands)
            with formatter.section(job):
                formatter.write_dl(
                    [(f"{c.name:{width}}", c.get_short_help_str(200)) for c in commands]
                )


class _Completed(StringParamType):
    """Text that a shell completes: as a ref, or else as a path."""

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        if param.name == "ref":
            return list(map(CompletionItem, _refs(ctx, incomplete)))
        return [CompletionItem(incomplete, type="file")]


def _refs(context: click.Context, typed: str) -> list[str]:
    """Return the refs that complete what has been typed, as far as the daemon tells in time.

    They are the runs, the names in a run that has been typed, or the tags and scores after an `@`.
    """
    from ckptd.client.client import Client
    from ckptd.store import refs

    found: set[str] = set()

    def ask() -> None:
        files: dict[str, Any] = {key: context.params.get(key) for key in CREDENTIALS}
        with (
            contextlib.suppress(CkptdError),
            Client(context.params.get("server"), **files) as client,
        ):
            runs = [run.name for run in client.runs()]
            found.update(runs)
            for run in (run for run in runs if typed.startswith(f"{run}/")):
                found.update(report.name or "" for report in client.ls(run))
            if (base := refs.split(typed)[0]) != typed:
                found.update(f"{base}@{tag}" for report in client.ls(base) for tag in report.tags)
                scores = {name for row in client.history(base) for name in row.scores}
                found.update(f"{base}@{end}:{name}" for name in scores for end in ("max", "min"))

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_PATIENCE_SECONDS)
    # A shell puts what it is given on the command line as it is.
    return sorted(ref for ref in list(found) if ref.startswith(typed) and shlex.quote(ref) == ref)
