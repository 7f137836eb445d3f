"""`ckptd evaluate` and `ckptd score`."""

import os
import re
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from ckptd.cli import output
from ckptd.cli.remote import answering, store_option, with_client, with_client_or_store
from ckptd.cli.tools import conversion
from ckptd.cli.values import Seconds
from ckptd.objects.options import Options
from ckptd.types.scores import LONGEST_BACKLOG, USUAL_BACKLOG, Expectation, require_evaluator
from ckptd.types.text import printable, shorten

if TYPE_CHECKING:
    from ckptd.client.client import Client


@click.command()
@click.argument("ref")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
@click.option("--name", help="Remember the work under this name. By default, the command gives it.")
@click.option(
    "--every",
    type=click.IntRange(1, 1 << 62),
    metavar="N",
    help="Only the steps that are multiples of N.",
)
@click.option("--once", is_flag=True, help="End when caught up, with 1 if any command failed.")
@click.option(
    "--expect",
    metavar="'NAME>=N'",
    multiple=True,
    help="Make a save suspect if its score fails this. May be repeated.",
)
@click.option(
    "--backlog",
    type=click.IntRange(1, LONGEST_BACKLOG),
    default=USUAL_BACKLOG,
    show_default=True,
    metavar="N",
    help="Keep so many waiting saves of each series.",
)
@click.option("--timeout", type=Seconds(), help="A command that takes longer has failed.")
@click.option("--retry-failed", is_flag=True, help="First take up the saves that have failed.")
@conversion()
@store_option
@with_client
def evaluate(
    client: "Client",
    ref: str,
    command: tuple[str, ...],
    name: str | None,
    expect: tuple[str, ...],
    timeout: float | None,
    options: Options,
    store: str | None,
    **asked: int,
) -> int:
    """Run COMMAND once for each valid save of REF, oldest first, on a copy at {path}.

    If the last line of its output is a JSON object, the numbers in it are the save's scores.
    It also gets $CKPTD_PATH, $CKPTD_NAME, $CKPTD_VERSION and $CKPTD_STEP. Evaluators with one
    --name share the work.
    """
    import logging
    import signal
    import sys

    from ckptd.cli.evaluator import Evaluator, await_store
    from ckptd.client.evaluation import Evaluation
    from ckptd.system import logs, optional
    from ckptd.v1.scores_pb2 import TakeRequest

    if not ref:
        raise click.UsageError("REF cannot be empty.")
    if options.dtype:
        optional.require("--dtype", "torch")
    expectations = list(map(Expectation.parse, expect))
    require_evaluator(name := _usual_name(command, options, expect) if name is None else name)
    request = TakeRequest(evaluator=name, has_expectations=bool(expect), **asked)  # type: ignore[arg-type]
    evaluation = Evaluation(
        command=command, options=options, expectations=expectations, seconds=timeout or None
    )
    logs.configure(as_json=False)
    logging.getLogger("ckptd.daemon").setLevel(logging.ERROR)  # its stand-in would say all twice
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number if request.once else 0))
    output.note(f"This evaluator is called {name}.")
    is_typed = (
        click.get_current_context().get_parameter_source("store") is ParameterSource.COMMANDLINE
    )
    if store and is_typed and not request.once:
        await_store(store)
    return Evaluator(lambda: answering(client, ref, store), request, evaluation).run()


def _usual_name(command: tuple[str, ...], options: Options, expect: tuple[str, ...]) -> str:
    """The same work gets the same name, and other work must not pass for it."""
    from blake3 import blake3

    script = next((word for word in command if word.endswith((".py", ".sh"))), command[0])
    label = re.sub(r"\W", "_", os.path.splitext(os.path.basename(script))[0], flags=re.ASCII)
    given = {key: value for key, value in vars(options).items() if value}
    return f"{label[:40] or 'job'}-{blake3(repr((command, given, expect)).encode()).hexdigest(3)}"


@click.command()
@click.argument("ref")
@click.argument("pairs", nargs=-1, required=True, metavar="NAME=VALUE...")
@with_client_or_store
def score(client: "Client", ref: str, pairs: tuple[str, ...]) -> None:
    """Attach scores to the save that REF gives. REF@max:NAME or REF@min:NAME gives the best."""
    scores = {}
    for pair in pairs:
        name, _, value = pair.rpartition("=")
        try:
            scores[name] = float(value if name else "")
        except ValueError:
            raise click.UsageError(
                f"A score is NAME=NUMBER, such as accuracy=0.81, not '{shorten(pair, 80)}'."
            ) from None
    report, words = client.score(ref, scores), ", ".join(pairs)
    click.echo(printable(f"{report.name}@{(report.version or '')[:12]} has scored {words}."))
