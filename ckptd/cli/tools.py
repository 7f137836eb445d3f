"""The commands that look into checkpoints and rewrite them."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import click

from ckptd.cli import output
from ckptd.objects import casting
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
_dtype = click.option(
    "--dtype",
    metavar="DTYPE",
    callback=lambda context, param, text: casting.named(text),
    help="Cast floating-point tensors, as to bfloat16.",
)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_MOST_LISTED = 200
_Command = TypeVar("_Command", bound=Callable[..., Any])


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
def diff(a: str, b: str, select: str | None, as_json: bool) -> int:
    """Show what changed from checkpoint A to checkpoint B, and by how much."""
    from ckptd.tools import diff

    result = diff.diff(a, b, select)
    if as_json:
        output.print_json(asdict(result))
    else:
        click.echo("\n".join(diff.lines(result)))
    return output.FINE


def conversion(command: _Command) -> _Command:
    """Add the options that `convert` and `fetch` share."""
    to = click.option(
        "--to",
        type=click.Choice(["torch", "safetensors", "pretrained"]),
        help="Write one file in this format, or a directory that from_pretrained and engines open.",
    )
    return to(_base(_select(_dtype(command))))


def only_pretrained(command: _Command) -> _Command:
    """Add the options of conversion to `follow`, whose only `--to` is `pretrained`."""
    to = click.option(
        "--to",
        type=click.Choice(["pretrained"]),
        help="Make of each version a directory that from_pretrained and engines open.",
    )
    return to(_base(_select(_dtype(command))))


def require_pretrained(to: str | None, **options: str | None) -> None:
    given = [name for name, value in options.items() if value is not None]
    if given and to != "pretrained":
        raise click.UsageError(f"--{given[0]} needs --to pretrained.")


def show_remarks(left_out: dict[str, str], notes: list[str]) -> None:
    for note in notes:
        output.note(note)
    if left_out:
        output.note(f"Left out {plural(len(left_out), 'thing')} that the new file cannot hold:")
        _list(left_out, err=True, most=_MOST_LISTED)


@click.command()
@click.argument("src")
@click.argument("dst")
@conversion
@click.option(
    "--byteorder", type=click.Choice(["little", "big"]), help="The source's, where it does not say."
)
def convert(
    src: str,
    dst: str,
    to: str | None,
    base: str | None,
    select: str | None,
    dtype: str | None,
    byteorder: str | None,
) -> int:
    """Write a copy that loads without a GPU: by default the whole, in the same format."""
    from ckptd.models.directory import Options
    from ckptd.tools import convert

    swap, left_out, notes = byteorder == "big", dict[str, str](), list[str]()
    require_pretrained(to, base=base)
    if dst.endswith(".safetensors") and not src.endswith(".safetensors"):
        to = to or "safetensors"
    if to == "pretrained":
        report, notes = convert.pretrained(src, dst, Options(base, select, dtype), swap=swap)
    elif to or dtype or select is not None:
        report, left_out = convert.export(
            src, dst, to=to, select=select, dtype=dtype, swap=swap, note=notes.append
        )
    else:
        report = convert.mirror(src, dst, swap=swap)
    if report.status is not Status.VALID or any(f.code == "cuda_in_code" for f in report.findings):
        output.show(report, err=True)
    show_remarks(left_out, notes)
    output.show_path(dst)
    return output.FINE


@click.command()
@click.argument("src")
@click.argument("dst")
@_as_json
def salvage(src: str, dst: str, as_json: bool) -> int:
    """Write the tensors that survived in a damaged checkpoint, and list the lost ones."""
    from ckptd.tools.salvage import salvage

    result = salvage(src, dst)
    if as_json:
        output.print_json(asdict(result))
        return output.FINE
    for item in result.findings[:3]:
        output.note(f"{item.file + ': ' if item.file else ''}{item.message}")
    if result.unverified:
        output.note(
            f"No checksum vouches for {plural(len(result.unverified), 'tensor')} of those kept."
        )
    lost = f"Lost {len(result.lost):,}{':' if result.lost else '.'}"
    click.echo(printable(f"Wrote {plural(len(result.kept), 'tensor')} to {dst}. {lost}"))
    _list(result.lost, err=False, most=len(result.lost))
    return output.FINE


def _list(items: dict[str, str], *, err: bool, most: int) -> None:
    for name, remark in list(items.items())[:most]:
        click.echo(printable(f"  {name or '(top)'}: {remark}"), err=err)
    if len(items) > most:
        click.echo(f"  and {len(items) - most:,} more", err=err)
