"""The commands that look into checkpoints and rewrite them."""

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

from ckptd.cli import output
from ckptd.objects import casting
from ckptd.objects.options import FORMATS, Options
from ckptd.types.report import Status
from ckptd.types.text import plural, printable

_select = click.option(
    "--select", metavar="KEY", help="Only this part, such as model or optimizer/state."
)
_base = click.option(
    "--base",
    metavar="DIR",
    help="With --to pretrained: the config and tokenizer, if the save lacks them.",
)
_merge = click.option(
    "--merge", is_flag=True, help="With --to pretrained: merge an adapter into the model at --base."
)
_dtype = click.option(
    "--dtype",
    metavar="DTYPE",
    callback=lambda context, param, text: casting.named(text),
    help="Cast floating-point tensors, as to bfloat16.",
)
_lossy = click.option(
    "--lossy", is_flag=True, help="Leave out what the result cannot hold, rather than fail."
)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_MOST_LISTED = 200
_Command = Callable[..., int | None]


@click.command()
@click.argument("path")
@_select
@_as_json
def inspect(path: str, select: str | None, as_json: bool) -> int:
    """Show the tensors and values that a checkpoint holds."""
    from ckptd.tools import inspection

    result = inspection.inspect(path, select)
    if as_json:
        output.print_json(result.to_dict())
    else:
        output.show(result.report)
        for line in inspection.lines(result):
            click.echo(line)
    return output.exit_status([result.report])


@click.command()
@click.argument("a")
@click.argument("b")
@_select
@_as_json
def diff(a: str, b: str, select: str | None, as_json: bool) -> None:
    """Show what changed from checkpoint A to checkpoint B, and by how much."""
    from ckptd.tools import diff

    result = diff.diff(a, b, select)
    if as_json:
        output.print_json(asdict(result))
    else:
        click.echo("\n".join(diff.lines(result)))


def conversion(*, only_pretrained: bool = False) -> Callable[[_Command], _Command]:
    """Add the options of a conversion to a command, and pass them to it as one `Options`."""
    directory = "a directory that from_pretrained and engines open"
    if only_pretrained:
        formats, help = ["pretrained"], f"Make of each version {directory}."
    else:
        formats, help = list(FORMATS), f"Write one file in this format, or {directory}."

    def decorate(command: _Command) -> _Command:
        @click.option("--to", type=click.Choice(formats), help=help)
        @_base
        @_merge
        @_select
        @_dtype
        @_lossy
        @functools.wraps(command)
        def converting(to: str | None, lossy: bool, **arguments: Any) -> int | None:
            given = {key: arguments.pop(key) for key in ("base", "merge", "select", "dtype")}
            for key in given if only_pretrained else ["base", "merge"]:
                if given[key] not in (None, False) and to != "pretrained":
                    raise click.UsageError(f"--{key} needs --to pretrained.")
            return command(options=Options(to=to, lossy=lossy, **given), **arguments)

        return converting

    return decorate


def show_remarks(left_out: dict[str, str], notes: list[str]) -> None:
    for note in notes:
        output.note(note)
    if left_out:
        output.note(f"Left out {plural(len(left_out), 'thing')} that the new file cannot hold:")
        _list(left_out, err=True, most=_MOST_LISTED)


@click.command()
@click.argument("src")
@click.argument("dst")
@conversion()
@click.option(
    "--byteorder", type=click.Choice(["little", "big"]), help="The source's, where it does not say."
)
def convert(src: str, dst: str, options: Options, byteorder: str | None) -> None:
    """Write a copy that loads without a GPU: by default the whole, in the same format."""
    from ckptd.tools import convert

    swap, left_out, notes = byteorder == "big", dict[str, str](), list[str]()
    options = options.between(src, dst)
    if options.is_pretrained:
        report, notes = convert.pretrained(src, dst, options, swap=swap)
    elif options.converts:
        report, left_out = convert.export(src, dst, options, swap=swap)
    else:
        report = convert.mirror(src, dst, swap=swap)
    if report.status is not Status.VALID or any(f.code == "cuda_in_code" for f in report.findings):
        output.show(report, err=True)
    show_remarks(left_out, notes)
    output.show_path(dst)


@click.command()
@click.argument("src")
@click.argument("dst")
@_lossy
@_as_json
def salvage(src: str, dst: str, lossy: bool, as_json: bool) -> None:
    """Write the tensors that survived in a damaged checkpoint, and list the lost ones."""
    from ckptd.tools.salvage import salvage

    result = salvage(src, dst, lossy=lossy)
    if as_json:
        output.print_json(asdict(result))
        return
    for item in result.findings[:3]:
        output.note(f"{item.file + ': ' if item.file else ''}{item.message}")
    if result.unverified:
        output.note(
            f"No checksum vouches for {plural(len(result.unverified), 'tensor')} of those kept."
        )
    lost = f"Lost {len(result.lost):,}{':' if result.lost else '.'}"
    click.echo(printable(f"Wrote {plural(len(result.kept), 'tensor')} to {dst}. {lost}"))
    _list(result.lost, err=False, most=len(result.lost))


def _list(items: dict[str, str], *, err: bool, most: int) -> None:
    for name, remark in list(items.items())[:most]:
        click.echo(printable(f"  {name or '(top)'}: {remark}"), err=err)
    if len(items) > most:
        click.echo(f"  and {len(items) - most:,} more", err=err)
