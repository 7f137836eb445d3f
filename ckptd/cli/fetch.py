"""`ckptd fetch`, and its `--to pretrained` for `follow`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckptd.cli import output
from ckptd.cli.remote import with_client
from ckptd.cli.tools import conversion, require_pretrained, show_remarks

if TYPE_CHECKING:
    from ckptd.client.client import Client


@click.command()
@click.argument("ref")
@click.argument("dest")
@click.option("--share", is_flag=True, help="Only the files that the daemon's node had.")
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(0),
    metavar="N",
    multiple=True,
    help="Only this rank's files, and the common ones. May be repeated.",
)
@conversion
@with_client
def fetch(
    client: "Client",
    ref: str,
    dest: str,
    share: bool,
    ranks: tuple[int, ...],
    to: str | None,
    base: str | None,
    select: str | None,
    dtype: str | None,
) -> int:
    """Put the newest valid match of REF at DEST, verified.

    REF is a name, a directory above names, or a glob. REF@HEX picks a version by its first digits,
    and REF@TAG by its tag.
    """
    require_pretrained(to, base=base)
    converts = to or dtype or select is not None
    if share or ranks:
        if converts:
            raise click.UsageError("--share and --rank bring files as they are, and convert none.")
        from ckptd.client.share import fetch_share

        output.show_path(fetch_share(client, ref, dest, ranks))
    elif converts:
        show_remarks(*client._export(ref, dest, select, to, dtype, base, progress=True))
        output.show_path(dest)
    else:
        output.show_path(client.fetch(ref, dest))
    return output.FINE


def put_model(
    client: "Client", to: str | None, base: str | None, select: str | None, dtype: str | None
) -> Callable[[str, Path, Path | None], None] | None:
    """Return the function by which `follow --to pretrained` writes a version, or None."""
    require_pretrained(to, base=base, select=select, dtype=dtype)
    if to is None:
        return None
    import logging

    from ckptd.client import pretrained
    from ckptd.models.directory import Options
    from ckptd.system import optional

    options, told = Options(base, select, dtype), set[str]()
    if dtype:
        optional.require("--dtype", "torch")

    def put(ref: str, path: Path, earlier: Path | None) -> None:
        get = partial(
            pretrained.put, dest=str(path), options=options, progress=False, earlier=earlier
        )
        for note in client._with_version(ref, get, chunks=True):
            if note not in told:  # each version would repeat it
                told.add(note)
                logging.getLogger("ckptd").warning("%s", note)

    return put
