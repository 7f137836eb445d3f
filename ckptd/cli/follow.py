"""`ckptd follow`."""

from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import output
from ckptd.cli.remote import with_client
from ckptd.cli.settings import setting
from ckptd.cli.values import File

if TYPE_CHECKING:
    from ckptd.client.client import Client


@click.command()
@click.argument("ref")
@click.argument("dest")
@click.option("--exec", "command", metavar="CMD", help="Run this in a shell after each change.")
@setting("--vllm", metavar="URL", help="Have this vLLM server reload the weights.")
@setting("--sglang", metavar="URL", help="Have this SGLang server reload the weights.")
@setting("--sglang-key-file", type=File(), help="Holds its --admin-api-key.")
@with_client
def follow(client: "Client", ref: str, dest: str, command: str | None, **servers: Any) -> int:
    """Keep the symlink DEST at the newest valid match of REF, until stopped.

    CMD gets $CKPTD_PATH, $CKPTD_NAME and $CKPTD_VERSION, and is run again until it succeeds.
    """
    import signal
    import sys

    from ckptd.client import reloads
    from ckptd.client.follow import Follower
    from ckptd.system import logs, secrets

    key = servers["sglang_key_file"] and secrets.read_token(servers["sglang_key_file"])
    wanted = [reloads.vllm(servers["vllm"])] if servers["vllm"] else []
    wanted += [reloads.sglang(servers["sglang"], key)] if servers["sglang"] else []
    wanted += [reloads.command(command)] if command else []
    if not (ref and dest):
        raise click.UsageError("REF and DEST cannot be empty.", click.get_current_context())
    logs.configure(as_json=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(output.FINE))
    for path in Follower(client, ref, dest, wanted).run():
        output.show_path(path)
    return output.FINE
