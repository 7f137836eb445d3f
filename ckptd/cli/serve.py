"""`ckptd serve`."""

import os
from pathlib import Path
from typing import Any

import click

from ckptd.cli.settings import Directory, Seconds, Size, config, judging, setting


@click.command()
@click.argument("watch", metavar="[NAME=]DIR...", nargs=-1, type=Directory(), envvar="CKPTD_WATCH")
@setting(
    "--store",
    type=Directory(),
    show_default="$XDG_STATE_HOME/ckptd",
    help="Where mirrors and verdicts are kept.",
)
@setting("--grpc", metavar="HOST:PORT", default="127.0.0.1:7420", help="Where clients connect.")
@setting(
    "--http",
    metavar="HOST:PORT",
    default="127.0.0.1:7421",
    help="Where metrics and probes are served.",
)
@setting("--insecure", is_flag=True, help="Allow listening beyond loopback, open to anyone.")
@setting(
    "--settle",
    type=Seconds(),
    default=5,
    help="How long a file must stay unchanged to count as finished.",
)
@setting(
    "--stall-timeout",
    type=Seconds(),
    default=300,
    help="How long an incomplete file that nobody closed may stay unchanged.",
)
@setting(
    "--scan-interval", type=Seconds(0.01), default=10, help="Time between scans of the directories."
)
@setting("--poll", is_flag=True, help="Use no file events, as on a network file system.")
@setting(
    "--keep-last",
    type=click.IntRange(1),
    metavar="N",
    default=3,
    help="Valid mirrors to keep in each series.",
)
@setting(
    "--min-free",
    type=Size(),
    show_default="5% of the disk, up to 2GiB",
    help="Make no mirror that would leave less free space.",
)
@judging
@setting(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="The log goes to stderr.",
)
@config
def serve(watch: tuple[str, ...], store: str | None, log_format: str, **options: Any) -> None:
    """Watch directories; judge, mirror and serve each save."""
    if not watch:
        raise click.UsageError("Name a directory to watch.", click.get_current_context())
    import asyncio

    from ckptd.daemon import logs, main
    from ckptd.daemon.settings import Root, Settings
    from ckptd.layouts.candidates import Candidates

    state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    settings = Settings(
        roots=[Root.parse(text) for text in watch],
        store=Path(os.path.abspath(os.path.expanduser(store or f"{state_home}/ckptd"))),
        grpc=options["grpc"],
        http=options["http"],
        insecure=options["insecure"],
        settle_seconds=options["settle"],
        stall_seconds=options["stall_timeout"],
        scan_seconds=options["scan_interval"],
        poll=options["poll"],
        keep_last=options["keep_last"],
        min_free_bytes=options["min_free"],
        candidates=Candidates(options["include"], options["exclude"]),
        allowances=options["allow"],
    )
    logs.configure(as_json=log_format == "json")
    asyncio.run(main.serve(settings))
