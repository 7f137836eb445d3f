"""Connecting to a daemon, and the commands that ask what it knows."""

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ckptd.cli import output
from ckptd.cli.settings import CREDENTIALS, config, credentials, setting
from ckptd.cli.values import Directory, Seconds
from ckptd.types.run import NODE_REF
from ckptd.types.text import human_size

if TYPE_CHECKING:
    from ckptd.client.client import Client


def with_client(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Add the options for reaching a daemon to a command, and pass it a `Client`."""

    @setting(
        "--server",
        metavar="HOST:PORT[,...]",
        default="127.0.0.1:7420",
        help="The daemon's gRPC address.",
    )
    @setting("--no-local", is_flag=True, help="Use the network even if the store is on this host.")
    @credentials
    @config
    @functools.wraps(command)
    def connected(server: str, no_local: bool, **arguments: Any) -> int | None:
        from ckptd.client.client import Client
        from ckptd.system import memory

        memory.reuse_buffers()
        files = {key: arguments.pop(key) for key in CREDENTIALS}
        with Client(server, local=not no_local, **files) as client:
            return command(client, **arguments)

    return connected


def with_client_or_store(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """As `with_client`, for a command whose REF may be a path, and which then needs no daemon."""

    @store_option
    @with_client
    @functools.wraps(command)
    def found(client: "Client", ref: str, store: str | None, **arguments: Any) -> int | None:
        client, ref = answering(client, ref, store)
        return command(client, ref=ref, **arguments)

    return found


store_option = setting(
    "--store", type=Directory(), help="Ask this store, or the daemon that has it."
)


def answering(daemon: "Client", ref: str, store: str | None) -> "tuple[Client, str]":
    """Return who answers for the running command's REF, and what that is called there."""
    context = click.get_current_context()
    server_from, store_from = map(context.get_parameter_source, ("server", "store"))
    is_store_typed = store_from is ParameterSource.COMMANDLINE
    if server_from is ParameterSource.COMMANDLINE:
        if is_store_typed:
            raise click.UsageError("Give --server or --store, not both.", context)
        return daemon, ref
    from ckptd.cli import by_path

    return by_path.choose(
        ref,
        daemon,
        {key: context.params[key] for key in CREDENTIALS} | {"local": daemon._local},
        store=store,
        is_store_typed=is_store_typed,
        is_daemon_named=server_from is not ParameterSource.DEFAULT,
    )


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@click.option("--forget", metavar="NODE", help="Forget a gone node, by id, address or host.")
@with_client
def nodes(client: "Client", as_json: bool, forget: str | None) -> None:
    """List the members of the daemon's cluster, and the nodes that are gone."""
    if forget is not None:
        client.forget(NODE_REF + forget)
        output.note(f"The node {forget} is forgotten.")
    found = client.nodes()
    if as_json:
        output.print_json(list(map(asdict, found)))
    elif not found:
        output.note("The daemon is in no cluster, or has not reached its etcd.")
    else:
        rows = [("ADDRESS", "ID", "RELEASE", "MIRRORS", "SIZE", "WATCHES")]
        for node in found:
            held = str(node.mirrors), human_size(node.mirror_bytes)
            rows.append((node.address, node.id, node.release, *held, ", ".join(node.roots)))
        output.show_table(rows)
        for gone in dict.fromkeys(h for run in client.runs() for h in run.hazards if h.node):
            output.note(f"{gone.message} {gone.hint}")


@click.command()
@click.argument("name")
@click.option("--timeout", type=Seconds(), help="Give up after this long.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array of one report.")
@with_client
def wait(client: "Client", name: str, timeout: float | None, as_json: bool) -> int:
    """Say that a save is done, and get its verdict. NAME may be a path."""
    report = client.wait(name, timeout)
    if as_json:
        output.show_json([report])
    else:
        output.show(report)
    return output.exit_status([report])
