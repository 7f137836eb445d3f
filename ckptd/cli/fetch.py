"""The commands that bring a model to a node: `fetch`, `follow` and `followers`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptd.cli import output
from ckptd.cli.remote import with_client, with_client_or_store
from ckptd.cli.settings import setting
from ckptd.cli.tools import conversion, show_remarks
from ckptd.cli.values import Directory, File
from ckptd.objects.options import Options
from ckptd.types.fleet import LONGEST_GROUP

if TYPE_CHECKING:
    from ckptd.client.client import Client
    from ckptd.client.following.engines import Engine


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
@click.option("--force", is_flag=True, help="Replace DEST though no fetch wrote it.")
@conversion()
@with_client_or_store
def fetch(
    client: "Client",
    ref: str,
    dest: str,
    share: bool,
    ranks: tuple[int, ...],
    force: bool,
    options: Options,
) -> None:
    """Put the newest valid match of REF at DEST, verified.

    REF is a name, a directory above names, a glob, or a run's path. REF@HEX picks a version by its
    first digits, and REF@TAG by its tag.
    """
    if share or ranks:
        if options.converts:
            raise click.UsageError("--share and --rank bring files as they are, and convert none.")
        from ckptd.client.share import fetch_share

        output.show_path(fetch_share(client, ref, dest, ranks, force=force))
    else:
        path, left_out, notes = client._put(ref, dest, options, progress=True, force=force)
        show_remarks(left_out, notes)
        output.show_path(path)


@click.command()
@click.argument("ref")
@click.argument("dest")
@click.option("--once", is_flag=True, help="End as soon as one version is in place.")
@click.option("--gate", metavar="CMD", help="Take a version only if this succeeds on it.")
@click.option("--exec", "command", metavar="CMD", help="Run this in a shell after each change.")
@setting("--vllm", metavar="URL", help="Have this vLLM server reload the weights.")
@setting("--vllm-api-key-file", type=File(), help="Holds its --api-key.")
@setting("--adapter", metavar="NAME", help="Load each version into it as this LoRA adapter.")
@setting("--sglang", metavar="URL", help="Have this SGLang server reload the weights.")
@setting("--sglang-key-file", type=File(), help="Holds its --admin-api-key.")
@setting("--sglang-api-key-file", type=File(), help="Holds its --api-key.")
@setting(
    "--sglang-cwd",
    type=Directory(),
    help="The directory that it runs in, where a link keeps its model's name.",
)
@setting(
    "--engine-model",
    type=Directory(),
    help="A copy of the model that the engine was started with, to compare versions with.",
)
@setting("--group", metavar="NAME", help="Take turns with these followers, and halt with them.")
@setting(
    "--at-once",
    type=click.IntRange(1, 1 << 20),
    metavar="N",
    help="How many of the group may reload at a time; 1 by default.",
)
@conversion(only_pretrained=True)
@with_client
def follow(
    client: "Client",
    ref: str,
    dest: str,
    once: bool,
    gate: str | None,
    command: str | None,
    group: str | None,
    at_once: int | None,
    options: Options,
    **servers: Any,
) -> None:
    """Keep the symlink DEST at the newest valid match of REF, until stopped.

    Each CMD gets $CKPTD_PATH, $CKPTD_NAME and $CKPTD_VERSION. A failed --exec is run again until it
    succeeds, except in a group, which it halts.
    """
    import signal
    import sys

    from ckptd.client.following import commands
    from ckptd.client.following.follower import Follower, put_with
    from ckptd.client.following.rollout import Plan
    from ckptd.system import logs

    if not (ref and dest):
        raise click.UsageError("REF and DEST cannot be empty.")
    if gate is not None and not gate.strip():
        raise click.UsageError("--gate is empty, and would pass every version.")
    if at_once and group is None:
        raise click.UsageError("--at-once needs --group.")
    if group is not None and not (0 < len(group) <= LONGEST_GROUP and group.isprintable()):
        raise click.UsageError(
            f"--group takes a name of 1 to {LONGEST_GROUP} printable characters."
        )
    if (adapter := servers["adapter"]) is not None:
        if not servers["vllm"] or servers["sglang"]:
            raise click.UsageError("--adapter needs --vllm. For SGLang, use --merge instead.")
        if not (adapter.strip() and adapter.isprintable()):
            raise click.UsageError("--adapter takes a name of printable characters.")
        if options.merge:
            raise click.UsageError("--merge makes a whole model, so it cannot go with --adapter.")
    plan = Plan(
        put=put_with(client, options),
        form=repr(options),
        once=once,
        gate=commands.command("--gate", gate) if gate else None,
        engines=_engines(dest, **servers),
        command=commands.command("--exec", command) if command else None,
        group=group or "",
        at_once=at_once or 1,
    )
    logs.configure(as_json=False)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number if once else output.FINE))
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as `nohup` leaves it
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    for path in Follower(client, ref, dest, plan).run():
        output.show_path(path)


def _engines(
    dest: str,
    vllm: str | None,
    vllm_api_key_file: str | None,
    adapter: str | None,
    sglang: str | None,
    sglang_key_file: str | None,
    sglang_api_key_file: str | None,
    sglang_cwd: str | None,
    engine_model: str | None,
) -> "list[Engine]":
    from ckptd.client.following.sglang import Sglang
    from ckptd.client.following.vllm import Vllm
    from ckptd.client.following.vllm_adapter import VllmAdapter
    from ckptd.system import secrets

    vllm_key, admin_key, api_key = (
        secrets.read_token(path) if path else None
        for path in (vllm_api_key_file, sglang_key_file, sglang_api_key_file)
    )
    model, cwd = (Path(path).absolute() if path else None for path in (engine_model, sglang_cwd))
    engines: list[Engine] = []
    if vllm and adapter:
        engines.append(VllmAdapter(vllm, adapter, api_key=vllm_key, model=model))
    elif vllm:
        engines.append(Vllm(vllm, model, vllm_key))
    if sglang:
        keys = {"admin_key": admin_key, "api_key": api_key}
        engines.append(Sglang(sglang, Path(dest), model=model, cwd=cwd, **keys))
    return engines


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
@with_client
def followers(client: "Client", as_json: bool) -> None:
    """List the running `follow` commands, with the version and last error of each."""
    from ckptd.client.following.heartbeats import list_followers

    statuses = list_followers(client._connections)
    if as_json:
        output.print_json([{k: v or None for k, v in asdict(each).items()} for each in statuses])
    elif not statuses:
        output.note("Nothing is following this daemon.")
    else:
        table = [("HOST", "DEST", "REF", "GROUP", "STATE", "VERSION", "ERROR")]
        for each in statuses:
            version = each.version[:12] or "-"
            if each.is_behind:
                version += f" -> {each.wanted[:12]}"
            where = each.host, each.dest, each.ref, each.group or "-"
            table.append((*where, each.state, version, each.error))
        output.show_table(table)
