"""`ckptd.Client`: the Python interface to a daemon."""

from __future__ import annotations

import copy
import getpass
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ckptd.client import fetch, versions
from ckptd.client.connection import Closed, Connections, Credentials
from ckptd.client.versions import Version
from ckptd.objects import casting
from ckptd.objects.options import Options
from ckptd.system import optional
from ckptd.system.secrets import FilePath
from ckptd.types.errors import CkptdError, Denied, Timeout, Unavailable
from ckptd.types.event import Event
from ckptd.types.history import HistoryRow
from ckptd.types.node import Node
from ckptd.types.report import Report
from ckptd.types.run import Run
from ckptd.types.scores import require_scores
from ckptd.types.text import listing, printable, shorten
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import history_pb2, scores_pb2, wire

if TYPE_CHECKING:
    from ckptd.objects.outline import Outline

_RECONNECT_SECONDS = 0.5
_SHORTEST_WAIT_SECONDS = 0.25  # enough to ask for a verdict that is already there
_ASK_SECONDS = 30
_ADMIN, SCORES = "/ckptd.v1.Admin/", "/ckptd.v1.Scores/"

_T = TypeVar("_T")

Written = tuple[FilePath, dict[str, str], list[str]]  # where; what was left out, by name; notes
log = logging.getLogger("ckptd")


class Client:
    """A connection to a daemon, made on first use. Several threads may share one.

    `server` is HOST:PORT, or several with commas between them, of which any will do. With
    `local=False`, mirrors come over the network even when the store is on this host. `tls_ca` is a
    file or "system". Each of the files, and `server`, defaults to its `CKPTD_*` variable.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        local: bool = True,
        tls_ca: FilePath | None = None,
        token_file: FilePath | None = None,
        client_cert: FilePath | None = None,
        client_key: FilePath | None = None,
    ) -> None:
        credentials = Credentials.load(
            tls_ca or os.environ.get("CKPTD_TLS_CA"),
            token_file or os.environ.get("CKPTD_TOKEN_FILE"),
            client_cert or os.environ.get("CKPTD_CLIENT_CERT"),
            client_key or os.environ.get("CKPTD_CLIENT_KEY"),
        )
        server = server or os.environ.get("CKPTD_SERVER") or "127.0.0.1:7420"
        self._connections = Connections(server, credentials)
        self._local = local

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the calls under way. A `watch` then stops without an error."""
        self._connections.close()

    def _clone(self) -> Client:
        """Return a client with the same settings that can be closed apart from this one."""
        clone = copy.copy(self)
        clone._connections = self._connections.clone()
        return clone

    def _ask(self, method: str, request: Any, response: Any, timeout: float | None = None) -> Any:
        return self._connections.ask(lambda daemon: daemon.all(method, request, response, timeout))

    def _reports(self, *call: Any) -> list[Report]:
        """Make a call as `_ask` does, and return the report in each of its responses."""
        return [wire.decode_report(response.report) for response in self._ask(*call)]

    def _with_version(self, ref: str, use: Callable[[Version], _T], *, chunks: bool = False) -> _T:
        """Resolve a ref, call `use` with its version, and release that."""
        return versions.with_version(self._connections, ref, use, local=self._local, chunks=chunks)

    def ls(self, ref: str = "") -> list[Report]:
        """List every version that the daemon knows, and every save under way, newest first."""
        return self._reports("List", pb.ListRequest(ref=wire.escape(ref)), pb.ListResponse)

    def _verdicts(self, ref: str, *, to_resume: bool) -> list[pb.VerdictsResponse]:
        request = pb.ListRequest(ref=wire.escape(ref), to_resume=to_resume)
        return list(self._ask("Verdicts", request, pb.VerdictsResponse))

    def _tell_attempt(self, directory: str, job: str, timeout: float, **fields: Any) -> None:
        request = pb.AttemptRequest(
            directory=wire.escape(directory), job=wire.escape(job), **fields
        )
        self._ask(_ADMIN + "Attempt", request, pb.AttemptResponse, timeout)

    def runs(self, ref: str = "") -> list[Run]:
        """List the state of each run, and the room that its mirrors take."""
        responses = self._ask("Runs", pb.RunsRequest(ref=wire.escape(ref)), pb.RunsResponse)
        return list(map(wire.decode, responses))

    def wait(self, name: FilePath, timeout: float | None = None) -> Report:
        """Say that a save is done, and get its verdict. Takes the save's name or its path."""
        name = os.fsdecode(name)
        request = pb.WaitRequest(name=wire.escape(name), path=wire.escape(os.path.abspath(name)))
        seconds = None if timeout is None else min(max(timeout, _SHORTEST_WAIT_SECONDS), 1e7)
        try:
            return self._reports("Wait", request, pb.WaitResponse, seconds)[0]
        except Timeout:
            waited = min(3600, 3600 if timeout is None else timeout)
            raise Timeout(f"There is no verdict on {name} after {waited:g} seconds.") from None

    def fetch(
        self,
        ref: str,
        dest: FilePath,
        *,
        select: str | None = None,
        to: str | None = None,
        dtype: Any = None,
        base: FilePath | None = None,
        merge: bool = False,
        lossy: bool = False,
        progress: bool = True,
        force: bool = False,
    ) -> Path:
        """Put the ref's mirror at `dest`, verified, or leave `dest` as it was. Returns its path.

        Only what an earlier version at `dest`, or an interrupted fetch, does not hold is sent.
        With `select`, `to` ("torch" or "safetensors") or `dtype`, it writes one converted file.
        `to="pretrained"` writes a directory that `from_pretrained` opens, and `base` is a
        directory with the config and tokenizer, for a save that lacks them. `merge` merges an
        adapter into the model there. Where the result would lack a part of a tensor or of the
        model, it raises `Mismatch` unless `lossy` is set.
        It replaces only what a fetch wrote, unless `force` is set.
        The progress bar shows only on a terminal.
        """
        base = None if base is None else os.fsdecode(base)
        dtype = casting.named(dtype)
        options = Options(to=to, base=base, merge=merge, select=select, dtype=dtype, lossy=lossy)
        path, left_out, notes = self._put(
            ref, os.fsdecode(dest), options, progress=progress, force=force
        )
        if left_out:
            notes.append(f"{path} cannot hold {listing(list(left_out))}.")
        for note in notes:
            log.warning("%s", printable(note))
        return Path(path)

    def _put(
        self,
        ref: str,
        dest: str,
        options: Options,
        *,
        progress: bool,
        earlier: Path | None = None,
        sync: bool = False,
        force: bool = False,
        brings_others: bool = False,
    ) -> Written:
        """Fetch a version in the form that the options ask for.

        The last four are as for `fetch.fetch`. What is converted is always synced.
        """

        def put(version: Version) -> Written:
            if options.select:
                _selected(version, options.select, lossy=options.lossy)
            if options.is_pretrained:
                from ckptd.client import pretrained

                notes = pretrained.put(
                    version, dest, options, progress=progress, earlier=earlier, force=force
                )
                return dest, {}, notes
            if options.converts:
                from ckptd.client.export import export

                return dest, export(version, dest, options, progress=progress, force=force), []
            files = [] if version.manifest.is_directory else version.manifest.files
            beside = [file.path for file in files[1:]]
            is_its_step = Path(version.report.name or "").parent.name == Path(ref).name
            as_folder = beside and is_its_step and not (Path(dest).suffix or Path(dest).exists())
            path = fetch.fetch(
                version,
                f"{dest}/" if dest and as_folder else dest,
                progress=progress,
                earlier=earlier,
                sync=sync,
                force=force,
                brings_others=brings_others,
            )
            if brings_others or not beside or path != Path(dest):
                return path, {}, []
            return path, {}, [f"It was saved with {listing(beside)}. Fetch to DIR/ to have all."]

        return self._with_version(ref, put, chunks=options.is_pretrained or not options.converts)

    def load(
        self,
        ref: str,
        *,
        select: str | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        lossy: bool = False,
    ) -> Any:
        """Stream the selected part of a version into memory, verified, as `ckptd.load` gives it.

        `device` is a device, a map from saved devices to new ones, or "original". `dtype` casts
        the floating-point tensors. `lossy` lets `select` leave the model's head behind.
        """
        optional.require("Client.load", "torch")
        from ckptd.client.loading.load import Devices, LoadedArrays
        from ckptd.objects import build

        where, name = Devices(device), casting.named(dtype)

        def load(version: Version) -> Any:
            outline = _selected(version, select, lossy=lossy)
            return build.build(
                outline.root, LoadedArrays(version, outline, outline.arrays, where, name)
            )

        return self._with_version(ref, load)

    def load_into(
        self,
        model: Any,
        ref: str,
        *,
        select: str | None = None,
        strict: bool = True,
        low_memory: bool = False,
    ) -> Report:
        """Update a model's parameters and buffers in place, and return the version's report.

        Names, shapes and any config are checked first, and `Mismatch` is raised. The model changes
        only once everything has arrived. With `low_memory` each chunk goes straight into it, so a
        failed transfer leaves it with parts of two versions.
        """
        from ckptd.client.loading.into import load_into
        from ckptd.models.live import library_model

        def load(version: Version) -> Report:
            load_into(model, version, select, strict=strict, low_memory=low_memory)
            return version.report

        return self._with_version(ref, load, chunks=library_model(model) is not None)

    def watch(self, ref: str) -> Iterator[Report]:
        """Yield the ref's current version, then newer ones. It may skip to the newest.

        It goes back only after a rejection, a moved tag or a score. It waits while there is no
        version, and outlasts restarts of a daemon that it has once reached.
        """
        cursor, reached, was_denied = "", False, False
        while True:
            for daemon in self._connections.in_turn():
                request = pb.WatchRequest(ref=wire.escape(ref), cursor=cursor)
                try:
                    with daemon.stream("Watch", request, pb.WatchResponse) as responses:
                        responses.initial_metadata()
                        reached = reached or not responses.done()
                        for response in responses:
                            cursor, reached, was_denied = response.cursor, True, False
                            self._connections.prefer(daemon)  # it is sure to know this version
                            yield wire.decode_report(response.report)
                except Closed:
                    return
                except Denied as error:
                    if not cursor:
                        raise
                    if not was_denied:  # the daemon's token was renewed, and ours may follow
                        log.warning("%s Waiting for the token file to be renewed.", error)
                    was_denied = True
                except Unavailable as error:
                    failure = error
            if not reached:
                raise failure
            time.sleep(_RECONNECT_SECONDS)

    def history(self, ref: str) -> list[HistoryRow]:
        """List the figures of each save that the ref covers, oldest first.

        They are kept after the save itself has gone.
        """
        request = history_pb2.RowsRequest(ref=wire.escape(ref))
        responses = self._ask("/ckptd.v1.History/Rows", request, history_pb2.RowsResponse)
        return list(map(wire.decode, responses))

    def nodes(self) -> list[Node]:
        """List the nodes of the daemon's cluster. There are none without etcd."""
        (response,) = self._ask("Nodes", pb.NodesRequest(), pb.NodesResponse)
        return list(map(wire.decode, response.nodes))

    def tag(self, ref: str, tag: str, *, delete: bool = False) -> Report:
        """Name the ref's version, and keep it."""
        request = pb.TagRequest(ref=wire.escape(ref), tag=printable(tag), delete=delete, by=_who())
        return self._reports(_ADMIN + "Tag", request, pb.TagResponse)[0]

    def reject(self, ref: str, *, undo: bool = False) -> Report:
        """Withdraw the ref's version. Given a bad save's name, clear its alarm."""
        request = pb.RejectRequest(ref=wire.escape(ref), undo=undo, by=_who())
        return self._reports(_ADMIN + "Reject", request, pb.RejectResponse)[0]

    def accept(self, ref: str, *, undo: bool = False) -> Report:
        """Say that the newest suspect save that the ref covers is fine. It becomes valid."""
        request = pb.AcceptRequest(ref=wire.escape(ref), undo=undo, by=_who())
        return self._reports(_ADMIN + "Accept", request, pb.AcceptResponse)[0]

    def score(
        self, ref: FilePath, scores: Mapping[str, Any] | None = None, /, **more: Any
    ) -> Report:
        """Attach scores to the save that a ref or a path gives, as in `score(ref, accuracy=0.8)`.

        A save that has only just been written is judged first. A value may be a tensor of one
        element.
        """
        numbers = {}
        for name, value in {**(scores or {}), **more}.items():
            try:
                numbers[str(name)] = float(value)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                raise CkptdError(f"The score {name} is no number: {shorten(repr(value))}") from None
        return self._score(ref := os.fsdecode(ref), numbers, path=wire.escape(os.path.abspath(ref)))

    def _score(self, ref: str, scores: dict[str, float], **fields: str) -> Report:
        require_scores(scores)
        request = scores_pb2.ScoreRequest(ref=wire.escape(ref), scores=scores, by=_who(), **fields)
        return self._reports(SCORES + "Score", request, scores_pb2.ScoreResponse)[0]

    def _backlog(
        self, ref: str, evaluator: str = "", every: int = 0, *, retry_failed: bool = False
    ) -> list[Report]:
        request = scores_pb2.BacklogRequest(
            ref=wire.escape(ref), evaluator=evaluator, every=every, retry_failed=retry_failed
        )
        return self._reports(SCORES + "Backlog", request, scores_pb2.BacklogResponse, _ASK_SECONDS)

    def forget(self, ref: str, *, force: bool = False, dry_run: bool = False) -> list[Report]:
        """Drop the mirrors and verdicts of all that the ref covers, and give what they were.

        A tagged version needs `force`. With `dry_run`, nothing is dropped.
        """
        request = pb.ForgetRequest(ref=wire.escape(ref), force=force, dry_run=dry_run, by=_who())
        return self._reports(_ADMIN + "Forget", request, pb.ForgetResponse)

    def log(self, ref: str = "") -> list[Event]:
        """List who tagged, rejected, accepted or forgot what, oldest first."""
        responses = self._ask("Log", pb.LogRequest(ref=wire.escape(ref)), pb.LogResponse)
        return list(map(wire.decode, responses))

    def scrub(self, ref: str = "") -> list[tuple[Report, str]]:
        """Have the mirrors read again. Gives each one's report, and what was wrong or ""."""
        request = pb.ScrubRequest(ref=wire.escape(ref))
        responses = self._ask(_ADMIN + "Scrub", request, pb.ScrubResponse)
        return [(wire.decode_report(response.report), response.problem) for response in responses]


def _selected(version: Version, select: str | None, *, lossy: bool) -> Outline:
    """Return a selection's outline, but refuse to part a model from its head."""
    from ckptd.objects import selection

    outline = versions.outline_of(version, select)
    selection.require_whole(select, outline.left_behind, lossy=lossy)
    return outline


def _who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return printable(f"{user}@{socket.gethostname()}")
