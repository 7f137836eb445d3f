"""`ckptd fetch`."""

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
@conversion
@with_client
def fetch(
    client: "Client",
    ref: str,
    dest: str,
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
    if to or dtype or select is not None:
        show_remarks(*client._export(ref, dest, select, to, dtype, base, progress=True))
        output.show_path(dest)
    else:
        output.show_path(client.fetch(ref, dest))
    return output.FINE
