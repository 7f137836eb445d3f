"""Finding who answers for a run's path: the daemon that has its store, or else the store itself."""

import functools
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from ckptd.cli import output
from ckptd.client import versions
from ckptd.client.client import Client
from ckptd.client.connection import Connection
from ckptd.client.versions import Version
from ckptd.job.links import links_in
from ckptd.store import disk, holder, leases, location, refs
from ckptd.store.borrowed import ReadOnlyDisk
from ckptd.store.last_settings import LastSettings
from ckptd.system import places
from ckptd.types.errors import CkptdError, Denied, Timeout, Unavailable
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

_ORDERS = ("Tag", "Reject", "Accept", "Score", "Forget")
_UNANSWERED = (Unavailable, Timeout, Denied)
_ANSWER_SECONDS = 5  # for a daemon to show that it is there
_START_SECONDS = 20  # for one that has the lock to begin listening, or to finish stopping
_POLL_SECONDS = 0.2

_T = TypeVar("_T")


class _Known(NamedTuple):
    """A store that knows a path, and the ref that the path is there."""

    store: Path
    ref: str


def choose(
    ref: str,
    daemon: Client,
    files: dict[str, Any],
    *,
    store: str | None,
    is_store_typed: bool,
    is_daemon_named: bool,
) -> tuple[Client, str]:
    """Return the client to ask, and the ref to give it. `files` are the credentials.

    A ref that is no path in a store's directories goes to `daemon`. So does one that `daemon`
    knows, unless it is in a job's store and the user has named no daemon.
    """
    path, suffix = _split(ref)
    given = [Path(places.local(store))] if store else []
    if is_store_typed:
        if not (given[0] / "format").exists():
            raise CkptdError(f"{store} is not a store of ckptd.")
        known = _known_to(given[0], path, suffix) if path else None
        return StoreClient(given[0], files), known.ref if known else ref
    stores = dict.fromkeys([*given, *location.stores_of(path)]) if path else {}
    found = [known for each in stores if (known := _known_to(each, path, suffix))]
    if not found:
        if os.path.lexists(path) and not (is_daemon_named or given):
            try:
                location.require_readable(path)
            except CkptdError:
                if not _knows(daemon, ref):
                    raise
        return daemon, ref
    (chosen, name), is_a_jobs = found[0], found[0].store not in (*given, location.serve_store())
    if (is_daemon_named or not is_a_jobs) and _knows(daemon, absolute := os.path.abspath(path)):
        return daemon, absolute + suffix
    if is_daemon_named and not is_a_jobs and _knows(daemon, path):  # a name on another host
        return daemon, ref
    return StoreClient(chosen, files, [each.store for each in found[1:]]), name


def _split(ref: str) -> tuple[str, str]:
    """Split a ref into what may be a path, and its pin or `/.`."""
    if "\0" in ref:
        return "", ""
    base, pin = refs.split(ref)
    if ("/" in pin and not refs.is_by_score(pin)) or os.path.lexists(ref):
        base = ref
    path = base.removesuffix("/.")
    return path, ref[len(path) :]


def _known_to(store: Path, path: str, suffix: str) -> _Known | None:
    """Look a path up in a store.

    Inside a watched directory, any daemon's name would pass for a relative path. So its first part
    must exist, or the store must have saves under it.
    """
    if places.is_url(path) or not (name := location.name_in(store, path)):
        return None
    if linked := links_in(os.path.abspath(path), store):  # its saves may all lie behind one
        saves = disk.read_catalog(store).catalog.by_name
        names = filter(
            None, (name, *(location.name_in(store, os.path.realpath(link)) for link in linked))
        )
        name = next((each for each in names if refs.select(each, saves)), name)
    is_path = os.path.lexists(path.partition("/")[0] or "/") or "/" not in name
    if is_path or refs.select(name, disk.read_catalog(store).catalog.by_name):
        return _Known(store, name + suffix)
    return None


def _knows(daemon: Client, ref: str) -> bool:
    request = pb.RunsRequest(ref=wire.escape(ref))
    try:
        return bool(daemon._ask("Runs", request, pb.RunsResponse, _ANSWER_SECONDS))
    except _UNANSWERED:
        return False


class StoreClient(Client):
    """Makes each call to the daemon that has a store just then, or else on the store itself.

    It holds nothing between calls, so a job may start while a user is asked to confirm.
    `others` are more stores that know the same path.
    """

    def __init__(self, store: Path, files: dict[str, Any], others: Sequence[Path] = ()) -> None:
        self.store, self._files, self._others = store, files, others
        self._note = functools.cache(output.note)  # a command may make several calls

    def close(self) -> None:
        pass

    def daemon(self) -> Client | None:
        """Return a new client of the store's daemon, or None if it has none."""
        if (daemon := holder.daemon_of(self.store)) and not daemon.server:
            raise Unavailable(self._refusal(daemon, ""))
        return Client(daemon.server, **self._files) if daemon else None

    def _with_version(self, ref: str, use: Callable[[Version], _T], *, chunks: bool = False) -> _T:
        """With no daemon, the mirror is read where it lies."""
        if client := self.daemon():
            with client:
                return client._with_version(ref, use, chunks=chunks)
        request = pb.ResolveRequest(ref=wire.escape(ref), omit_tensors=True, omit_chunks=not chunks)
        first, manifest = versions.ask_for(store := _StoreConnection(self), request)
        report, path = wire.decode_report(first.report), wire.unescape(first.local_path)
        with leases.held_alone(ReadOnlyDisk(self.store), report.version or ""):
            return use(Version(report, manifest, path, [store], [], lister=store))

    def _ask(self, method: str, request: Any, response: Any, timeout: float | None = None) -> Any:
        is_order = method.rpartition("/")[2] in _ORDERS and not getattr(request, "dry_run", False)
        is_order |= getattr(request, "retry_failed", False)
        give_up_at = time.monotonic() + _START_SECONDS
        while True:
            daemon, trouble = holder.daemon_of(self.store), ""
            if daemon and daemon.server:
                with Client(daemon.server, **self._files) as client:
                    if not (trouble := _trouble_with(client)):
                        responses = client._ask(method, request, response, timeout)
                        break
            try:
                answers = self._stand_in(method, request, daemon, is_order=is_order)
                responses = [response.FromString(a) if type(a) is bytes else a for a in answers]
                break
            except holder.InUse:
                is_lasting = daemon and daemon == holder.daemon_of(self.store)
                if is_lasting or time.monotonic() > give_up_at:
                    raise CkptdError(self._refusal(daemon, trouble)) from None
                time.sleep(_POLL_SECONDS)
        for other in self._others if is_order else ():
            self._note(f"{other} knows this path too, and is unchanged. `--store` chooses it.")
        return responses

    def _stand_in(
        self, method: str, request: Any, daemon: holder.Daemon | None, *, is_order: bool
    ) -> list[Any]:
        from ckptd.daemon import stand_in

        logging.basicConfig(format="ckptd: %(message)s", level=logging.ERROR)
        name = method.rpartition("/")[2]
        responses = stand_in.answer(self.store, name, request, is_order=is_order, note=self._note)
        if daemon and not is_order:
            self._note(f"The daemon on {daemon.host} is out of reach. This is from {self.store}.")
        else:
            self._note(f"No daemon is running on the store {self.store}, so it is used directly.")
        if LastSettings.read(self.store).has_peers:
            self._note(
                "Its cluster or bucket hears of this when a daemon next runs on it."
                if is_order
                else "Its cluster or bucket may know more."
            )
        return responses

    def _refusal(self, daemon: holder.Daemon | None, trouble: str) -> str:
        if daemon is None:
            return (
                f"The store {self.store} is in use by a ckptd that does not say where it listens. "
                "Name that daemon with --server, or try again when it has stopped."
            )
        if trouble:
            return f"The store {self.store} is in use by a daemon on {daemon.host}. {trouble}"
        return (
            f"The store {self.store} is in use by a daemon on {daemon.host}, which listens only "
            "there. Run this command on that host, or when the job has ended. A job that was "
            f"killed counts as running for up to {holder.STALE_SECONDS} s."
        )


class _StoreConnection(Connection):
    """Answers a fetch's questions from a store. The bytes must come from the mirror's files."""

    def __init__(self, client: StoreClient) -> None:
        self.server, self.bulk_port, self._client = str(client.store), 0, client

    def all(
        self, method: str, request: Any, response: Any, timeout: float | None = None
    ) -> list[Any]:
        return list(self._client._ask(method, request, response, timeout))

    def stream(self, *_: Any, **__: Any) -> NoReturn:
        raise CkptdError(
            f"The mirror in {self.server} is damaged, or lies on other nodes. That needs a daemon."
        )


def _trouble_with(client: Client) -> str:
    """Say why a daemon cannot be asked. An order is not tried in its place: it may half arrive."""
    try:
        client._ask("Nodes", pb.NodesRequest(), pb.NodesResponse, _ANSWER_SECONDS)
    except _UNANSWERED as error:
        return str(error)
    return ""
