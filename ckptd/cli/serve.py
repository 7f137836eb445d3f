"""`ckptd serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ckptd.cli.settings import (
    RETENTION_KEYS,
    candidates,
    config,
    count,
    judging,
    rules_by_run,
    seconds,
    setting,
)
from ckptd.cli.values import Directory, File, KeepBest, Size
from ckptd.system import memory, places

if TYPE_CHECKING:
    from ckptd.cluster.etcd import EtcdSettings
    from ckptd.cluster.settings import ClusterSettings
    from ckptd.job.names import WatchedName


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
    help="Where the status page, metrics and probes are served.",
)
@setting("--external-url", metavar="URL", help="Where people reach the page, as through a proxy.")
@setting("--insecure", is_flag=True, help="Serve anyone without a token, on any address.")
@setting("--tls-cert", type=File(), help="A PEM certificate chain, for both ports.")
@setting("--tls-key", type=File(), help="Its key.")
@setting("--tls-client-ca", type=File(), help="Ask clients for a certificate from this CA.")
@setting("--token-file", type=File(), help="Holds the token that clients must send.")
@setting(
    "--admin-token-file", type=File(), help="Holds the token for the calls that change things."
)
@setting("--hub-upstream", metavar="URL", help="Relay requests for unknown repos to this hub.")
@seconds("--settle", 5, "How long a file must stay unchanged to count as finished.")
@seconds(
    "--stall-timeout",
    300,
    "How long an incomplete save that nobody closed may stay unchanged. "
    "If it is not given, a series of directories sets its own.",
)
@seconds("--scan-interval", 10, "Time between scans of the directories.", least=0.01)
@setting("--poll", is_flag=True, help="Use no file events, as on a network file system.")
@count("--keep-last", 3, "Valid mirrors to keep in each series.")
@count("--keep-every", 0, "Also keep each save whose step is a multiple of N.", least=0)
@setting("--keep-best", type=KeepBest(), help="Also keep the N saves with the lowest value at KEY.")
@setting("--max-store-size", type=Size(), help="Remove the least valuable mirrors beyond this.")
@seconds(
    "--forget-after", 0, "Forget an untagged run whose directory is gone for so long; 0 for never."
)
@seconds("--scrub-interval", 7 * 86400, "How often each mirror is read again; 0 for never.")
@seconds(
    "--read-timeout",
    60,
    "How long a read may hang before its save counts as unreadable.",
    least=0.1,
)
@setting(
    "--max-read-rate", type=Size(), help="Read at most so much a second from watched directories."
)
@seconds("--grace", 25, "How long the last saves may take at a stop.")
@setting("--webhook", metavar="URL", help="Post each bad save and each recovery here.")
@setting(
    "--min-free",
    type=Size(),
    show_default="5% of the disk, up to 2GiB",
    help="Make no mirror that would leave less free space.",
)
@setting(
    "--etcd", metavar="HOST:PORT[,...]", help="Join the cluster whose catalog is in this etcd."
)
@setting(
    "--etcd-prefix", metavar="KEY", default="/ckptd", help="Sets one cluster apart from another."
)
@setting("--etcd-ca", type=File(), help="Use TLS with etcd, and trust this CA.")
@setting("--etcd-cert", type=File(), help="A client certificate for etcd.")
@setting("--etcd-key", type=File(), help="Its key.")
@setting("--etcd-login-file", type=File(), help="Holds USER:PASSWORD for etcd.")
@setting(
    "--advertise", metavar="HOST:PORT", help="The gRPC address that peers and clients can reach."
)
@setting("--peer-ca", type=File(), help="The CA of the other daemons' certificates.")
@setting("--node-local", is_flag=True, help="Each node sees only its own ranks' files.")
@count("--replicas", 1, "Nodes to keep each version on.")
@setting(
    "--pull", metavar="REF", multiple=True, help="Keep a copy of this ref's newest version here."
)
@setting("--remote", metavar="URL", help="Upload valid mirrors to s3://, gs://, az:// or file://.")
@count("--remote-keep-last", 10, "Versions to keep there in each series.")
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
    context = click.get_current_context()
    if not (watch or options["etcd"] or options["remote"]):
        raise click.UsageError("Name a directory to watch.", context)
    with memory.never_collected():
        import asyncio

        from ckptd.daemon import main
        from ckptd.daemon.settings import Settings
        from ckptd.job.names import WatchedName
        from ckptd.judge import webhook
        from ckptd.judge.settings import JudgeSettings
        from ckptd.server.access import Access
        from ckptd.store.location import serve_store
        from ckptd.store.retention import Best, Policy, Rule
        from ckptd.system import logs
        from ckptd.verify.offline import Checker
        from ckptd.watch.root import Root

    def rule(values: dict[str, Any]) -> dict[str, Any]:
        best = values.get("keep_best")
        return values | ({"keep_best": Best(*best)} if best else {})

    if options["webhook"]:
        webhook.require_url(options["webhook"])
    access_keys = ("tls_cert", "tls_key", "tls_client_ca", "token_file", "admin_token_file")
    access = Access(**{key: options[key] for key in access_keys})
    usual = Rule(**rule({key: options[key] for key in ("keep_last", "keep_every", "keep_best")}))
    by_run = [(glob, rule(values)) for glob, values in rules_by_run(RETENTION_KEYS)]

    roots, home = [Root.parse(text) for text in watch], Path(places.local(store or serve_store()))
    etcd, checker = etcd_settings(options), Checker(candidates=candidates(options))
    names = {
        root.name: WatchedName(
            root, home, options["remote"], etcd, checker, text.startswith(f"{root.name}=")
        )
        for text, root in zip(watch, roots, strict=True)
    }
    settings = Settings(
        roots=roots,
        store=home,
        grpc=options["grpc"],
        http=options["http"],
        external_url=options["external_url"],
        advertise=options["advertise"],
        insecure=options["insecure"],
        judging=JudgeSettings(
            settle_seconds=options["settle"],
            stall_seconds=options["stall_timeout"],
            learns_stalls=context.get_parameter_source("stall_timeout") is ParameterSource.DEFAULT,
            scan_seconds=options["scan_interval"],
            read_seconds=options["read_timeout"],
            poll=options["poll"],
            node_local=options["node_local"],
            candidates=candidates(options),
            allowances=options["allow"],
        ),
        access=access,
        hub_upstream=options["hub_upstream"],
        cluster=_cluster(options, etcd, names),
        grace_seconds=options["grace"],
        forget_seconds=options["forget_after"],
        scrub_seconds=options["scrub_interval"],
        policy=Policy(usual, by_run, options["max_store_size"]),
        webhook=options["webhook"],
        max_read_rate=options["max_read_rate"],
        min_free_bytes=options["min_free"],
    )
    for name in names.values():
        name.require_own()
    logs.configure(as_json=log_format == "json")
    asyncio.run(main.serve(settings))


def etcd_settings(options: dict[str, Any]) -> "EtcdSettings | None":
    if not options["etcd"]:
        return None
    from ckptd.cluster.etcd import EtcdSettings

    keys = ("etcd", "etcd_prefix", "etcd_ca", "etcd_cert", "etcd_key", "etcd_login_file")
    return EtcdSettings.load(*(options[key] for key in keys))


def _cluster(
    options: dict[str, Any], etcd: "EtcdSettings | None", names: dict[str, "WatchedName"]
) -> "ClusterSettings | None":
    from ckptd.client.connection import Credentials
    from ckptd.cluster.settings import ClusterSettings
    from ckptd.system.object_store import ObjectStore

    if options["remote"]:
        ObjectStore(options["remote"], create=False)  # refuses other schemes, and credentials
    ca = options["tls_cert"] and (options["peer_ca"] or options["tls_client_ca"] or "system")
    pair = (options["tls_cert"], options["tls_key"]) if options["tls_client_ca"] else (None, None)
    settings = ClusterSettings(
        etcd=etcd,
        objections={root: name.objection for root, name in names.items()},
        credentials=Credentials.load(ca, options["token_file"], *pair),
        tls_files=(ca, pair[0], pair[1]),
        **{
            key: options[key]
            for key in ("advertise", "replicas", "pull", "remote", "remote_keep_last")
        },
    )
    return settings if settings.etcd or settings.remote else None
