"""`ckptd run`."""

import contextlib
import copy
import os
import uuid
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ckptd.cli import offline, output, serve
from ckptd.cli.settings import CREDENTIALS, count, credentials, seconds, setting
from ckptd.cli.values import Directory
from ckptd.system import places
from ckptd.types.errors import CkptdError

_TYPED, _COMMAND = "run.typed", "run.command"
_OTHER_DEFAULTS = {
    "store": "DIR.ckptd",
    "grpc": "a free port",
    "http": "a free port",
}


class _Wrapper(click.Command):
    """Takes `serve`'s options too, and leaves all that follows `--` to the user's command."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for param in map(copy.copy, serve.serve.params):
            if isinstance(param, click.Option) and param.name not in CREDENTIALS:
                if param.name in _OTHER_DEFAULTS:
                    param.default, param.show_default = None, _OTHER_DEFAULTS[param.name]
                self.params.append(param)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["DIR", "[OPTIONS]", "--", "COMMAND..."]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ours, ctx.meta[_COMMAND] = args[:split], args[split + 1 :]
        if not (ctx.meta[_COMMAND] or ctx.resilient_parsing or {*ours} & {*ctx.help_option_names}):
            raise click.UsageError("Give DIR, then `--`, then the command to run.", ctx)
        ctx.meta[_TYPED] = self.make_parser(ctx).parse_args(list(ours))[0]
        return super().parse_args(ctx, ours)


@click.command(cls=_Wrapper)
@click.argument("directory", metavar="DIR", type=Directory())
@count("--restarts", 0, "Run the command again after a failure, up to N times.", least=0)
@setting("--stop-on-bad", is_flag=True, help="End the command when a save is invalid or suspect.")
@seconds("--hang-after", 0, "End a command that has not saved for so long, as failed; 0 for never.")
@click.option("--from", "start", metavar="STEP|REF", help="Resume from this save, at first.")
@click.option("--fresh", is_flag=True, help="Set all saves aside, and start anew.")
@setting("--job", metavar="ID", help="The job that this is a node of.", show_default="Slurm's")
@setting("--name", metavar="NAME", help="The run's name in a store, bucket or cluster.")
@setting("--server", metavar="HOST:PORT[,...]", help="Use this daemon, and start none.")
@credentials
def run(directory: str, server: str | None, **options: Any) -> int:
    """Run a training command, with a daemon that watches DIR.

    In COMMAND, {latest} becomes the newest good save, and {step} and {name} its step and name.
    While there is none, that argument is left out, with the option that it belongs to:

    \b
        ckptd run out -- python train.py --resume={latest}

    The exit status is the command's, or 1 if all saves are bad or --stop-on-bad has acted, or 124
    if --hang-after has.
    """
    import psutil

    from ckptd.client.connection import Credentials
    from ckptd.job import placeholders
    from ckptd.job.daemon import OwnDaemon
    from ckptd.job.job import Job
    from ckptd.job.links import links_in
    from ckptd.job.plan import Plan, roots_of
    from ckptd.store.location import job_store, require_readable
    from ckptd.store.privacy import make_private

    context = click.get_current_context()
    command, typed = context.meta[_COMMAND], _typed_for_serve(context)
    placeholders.require_usable(command)
    if options["start"] is not None and (options["fresh"] or not options["start"]):
        raise click.UsageError("--from takes a step or a ref, and excludes --fresh.", context)
    if (name := options["name"]) is not None and (name in ("", ".", "..") or {*name} & {*"/="}):
        raise click.UsageError("--name takes a word with neither / nor =.", context)
    if options["webhook"]:
        from ckptd.judge.webhook import require_url

        require_url(options["webhook"])
    directory = places.local(directory)
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise CkptdError(f"{directory} is not a directory. Give the one that saves go to.")
    if not (options["store"] or server):
        require_readable(directory)
    store = Path(places.local(options["store"] or job_store(directory, options["node_local"])))
    if places.below(directory, str(store)) is not None:
        raise CkptdError(f"{store} is inside the watched directory. Choose another --store.")
    Credentials.load(*(options[key] for key in CREDENTIALS))  # refuse a wrong file before training
    with contextlib.suppress(OSError):  # a store that cannot be made holds up no training
        make_private(store)
    slurm_job = None if options["job"] else os.environ.get("SLURM_JOB_ID")
    requeues = os.environ.get("SLURM_RESTART_COUNT", "")
    daemon, linked = None, links_in(directory, store)
    if not server:
        named = roots_of(directory, name, linked).items()
        roots = [path if "=" in each else f"{each}={path}" for each, path in named]
        # `ps` shows the arguments to every user.
        public = [word for word in typed if not word.startswith("--webhook=http")]
        arguments = [*roots, *public, f"--store={store}", *_addresses(options)]
        as_json = options["log_format"] == "json"
        variables = {**os.environ, "CKPTD_WEBHOOK": options["webhook"] or ""}
        daemon = OwnDaemon(arguments, variables, store, _note, as_json, options["advertise"])
    elif idle := _idle_flags(typed):
        _note(f"The daemon at {server} has its own settings, so it ignores {', '.join(idle)}.")
    plan = Plan(
        directory=directory,
        linked=linked,
        store=store,
        usual_store=job_store(directory, options["node_local"]) if options["store"] else store,
        may_lose_store=not options["store"] and os.path.ismount(os.path.realpath(directory)),
        command=command,
        variables=psutil.Process().environ(),  # as it was, before ckptd set gRPC's variables
        credentials=_client_files(options, is_own_daemon=not server),
        server=server,
        has_peers=bool(options["etcd"] or options["remote"]),
        is_node_local=options["node_local"],
        job=options["job"] or slurm_job or uuid.uuid4().hex[:8],
        requeues=(int(requeues) if requeues.isdecimal() else 0) if slurm_job else None,
        name=name,
        start=options["start"],
        is_fresh=options["fresh"],
        restarts=options["restarts"],
        stop_on_bad=options["stop_on_bad"],
        grace_seconds=options["grace"],
        hang_seconds=options["hang_after"],
        webhook=options["webhook"],
        external_url=options["external_url"],
        admin_token_file=None if server else options["admin_token_file"],
        has_tls=bool(options["tls_cert"]),
        remote=None if server else options["remote"],
        etcd=None if server else serve.etcd_settings(options),
    )
    with offline.checker_for(options) as checker:
        return Job(plan, daemon, checker, _note).run()


def _note(message: str) -> None:
    with contextlib.suppress(OSError):  # a terminal that has hung up must not end the job
        output.note(message)


def _typed_for_serve(context: click.Context) -> list[str]:
    """The daemon reads the variables and the config file itself, and applies its own defaults."""
    words = []
    for param in serve.serve.params:
        if context.get_parameter_source(param.name or "") is not ParameterSource.COMMANDLINE:
            continue
        value = context.meta[_TYPED][param.name]
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, bool):
                words.append((param.opts if each else param.secondary_opts)[0])
            else:
                words.append(f"{param.opts[0]}={each}")
    return words


def _idle_flags(typed: list[str]) -> list[str]:
    """Those that only a daemon of the job's own would use."""
    used = {param.opts[0] for param in offline.latest.params} | {"--grace", "--webhook"}
    return sorted({word.partition("=")[0] for word in typed} - used)


def _addresses(options: dict[str, Any]) -> list[str]:
    """Those that the user chose, wherever that was."""
    chosen = {f"--{key}": options[key] for key in ("grpc", "http") if options[key]}
    for flag, text in chosen.items():
        from ckptd.server.listen import Address

        is_secure = bool(options["tls_cert"] and options["token_file"])
        Address.parse(flag, text, may_be_public=options["insecure"] or is_secure)
    return [f"{flag}={text}" for flag, text in chosen.items()]


def _client_files(options: dict[str, Any], *, is_own_daemon: bool) -> dict[str, str]:
    """For the job's clients and the command's, which may change its directory."""
    files = {key: options[key] for key in CREDENTIALS}
    if is_own_daemon and options["tls_cert"]:
        files["tls_ca"] = files["tls_ca"] or options["tls_cert"]
    return {
        key: file if (key, file) == ("tls_ca", "system") else places.local(file)
        for key, file in files.items()
        if file
    }
