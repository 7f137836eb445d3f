"""Reloading an engine so that it goes on answering, with a whole model.

vLLM and SGLang load in place, and neither undoes a failed load. So a version is compared first with
what the engine holds, a failure is followed by a load of what it had, and a stop signal waits for
the end. The engine itself is asked what it holds, because either side may have restarted.
"""

import contextlib
import http.client
import json
import logging
import os
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.client.following import fit
from ckptd.client.following.commands import LONGEST_SECONDS, LocalVersion, signals_deferred
from ckptd.types.errors import CkptdError, Denied, Mismatch, reason
from ckptd.types.text import shorten

_ASK_SECONDS = 30
_NO_ROUTE = (404, 405, 501)

log = logging.getLogger(__name__)


class EngineDown(CkptdError):
    """The engine is not running, or has died. It may be about to start from the link."""


class Unfit(CkptdError):
    """The running engine cannot take the version, and has not been touched."""


class Asleep(Unfit):
    """The engine can take the version once it has woken."""


class LoadedModel(NamedTuple):
    """The places that an engine has read its model from."""

    sources: list[str]  # the latest first. One may be a Hub id, or a path on another file system
    is_known: bool = True  # or else they lack the latest, which it does not tell
    last_given: LocalVersion | None = None  # the best guess at that

    @property
    def ways_back(self) -> list[str]:
        return [str(self.last_given.path), *self.sources] if self.last_given else self.sources

    def visible(self) -> list[Path]:
        """Return the directories of those sources whose weights this host can read."""
        found = map(fit.directory_of, self.sources)
        return [directory for directory in found if directory and fit.shapes(directory)]


class Engine(ABC):
    """An inference server that takes versions over HTTP.

    Only the main thread uses it, since that is where signals arrive.
    """

    def __init__(self, title: str, url: str, model: Path | None) -> None:
        """`model` is a copy of the model that the engine was started with."""
        if model and not (fit.is_model(model) and fit.shapes(model)):
            raise CkptdError(f"--engine-model {model} does not hold a config.json and weights.")
        if not url.startswith(("http://", "https://")) or "@" in url:
            example = "such as http://127.0.0.1:8000"
            raise CkptdError(f"--{title.lower()} takes a URL with no login, {example}.")
        self._title, self._url, self._model = title, url.rstrip("/"), model
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @abstractmethod
    def prepare(self, copy: LocalVersion, previous: LocalVersion | None) -> Callable[[], None]:
        """Check the version, and return its reload. Call it before the link moves."""

    @abstractmethod
    def catch_up(self, copy: LocalVersion) -> None:
        """Give the version back to an engine that has restarted without it."""

    @abstractmethod
    def _advice(self, route: str, status: int) -> str:
        """Say what to do about a status of 401 or 403."""

    @abstractmethod
    def require_kind(self, copy: LocalVersion) -> None:
        """Raise `Mismatch` for a version that no restart would make fit."""

    def revive(self, home: Path, previous: LocalVersion | None) -> None:  # noqa: B027
        """Finish a reload that was cut short."""

    def _key(self, route: str) -> str | None:
        return None

    def _get(self, route: str) -> dict[str, Any]:
        """Return the JSON at a route, or an empty dict if this release has no such route."""
        return self._json(route, self._call(route, None, _ASK_SECONDS))

    def _get_text(self, route: str) -> str:
        return self._call(route, None, _ASK_SECONDS).decode(errors="replace")

    def _send(self, route: str, **body: Any) -> bytes:
        return self._call(route, json.dumps(body).encode(), LONGEST_SECONDS)

    def _post(self, route: str, **body: Any) -> dict[str, Any]:
        return self._json(route, self._send(route, **body))

    def _json(self, route: str, data: bytes) -> dict[str, Any]:
        try:
            answer = json.loads(data or b"null")
        except ValueError as error:
            raise CkptdError(f"{self._title} failed at {route}: {reason(error)}.") from None
        return answer if isinstance(answer, dict) else {}

    def _call(self, route: str, data: bytes | None, seconds: float) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + route, data, headers)
        if key := self._key(route):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with self._opener.open(request, timeout=seconds) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                if data is None and error.code in _NO_ROUTE:
                    return b""
                if error.code in (401, 403):
                    advice = self._advice(route, error.code)
                    raise Denied(
                        f"{self._title} answers {error.code} at {route}. {advice}"
                    ) from None
                why = f"{error.code} {shorten(error.read(1000).decode(errors='replace'), 400)}"
            is_down = error.code in (502, 503)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or error
            why = reason(cause)
            is_down = isinstance(cause, OSError) and not isinstance(cause, TimeoutError)
        # An engine that goes down during a reload has been failed by it.
        kind = EngineDown if is_down and data is None else CkptdError
        raise kind(f"{self._title} failed at {route}: {why.rstrip('.')}.")


class WeightsEngine(Engine):
    """An engine whose own weights are replaced."""

    @abstractmethod
    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel: ...

    @abstractmethod
    def _reload(self, copy: LocalVersion, held: LoadedModel) -> None: ...

    @abstractmethod
    def _require_ready(self, home: Path) -> None:
        """Raise `Unfit` if any reload would do harm."""

    def _start_path(self, copy: LocalVersion) -> Path:
        return copy.path

    def require_kind(self, copy: LocalVersion) -> None:
        if fit.is_adapter(copy.path):
            raise Mismatch(
                f"{copy} is an adapter, not a whole model. Serve it with --vllm URL --adapter "
                "NAME, or merge it with --to pretrained --merge --base DIR."
            )

    def prepare(self, copy: LocalVersion, previous: LocalVersion | None) -> Callable[[], None]:
        self.require_kind(copy)
        if not (fit.is_model(copy.path) and fit.shapes(copy.path)):
            raise Unfit(
                f"{copy} is not a model directory, which {self._title} needs. "
                "--to pretrained makes one of most saves."
            )
        self._require_ready(home := copy.path.parents[1])
        held = self._held(home, previous)
        if not (directories := self._to_compare(held, home)):
            source = held.sources[0] if held.sources else "which it does not name"
            raise Unfit(
                f"{self._title} is not given {copy}, because its own model, {source}, cannot be "
                "read here to compare the two. Give a copy of that with --engine-model DIR, or "
                f"restart it with {self._start_path(copy)}"
            )
        if why := fit.misfit(copy.path, directories):
            raise Unfit(
                f"{copy} needs a restart of {self._title}: {why}. "
                f"It keeps the old version until it is started with {self._start_path(copy)}"
            )
        return partial(self._reload_undisturbed, copy, held)

    def _to_compare(self, held: LoadedModel, home: Path) -> list[Path]:
        """Return the directories that show what the engine holds, latest first, if any do."""
        found = held.visible()
        if self._model:  # a path outside the versions may mean something else on this host
            found = [*(path for path in found if path.is_relative_to(home)), self._model]
        return [held.last_given.path, *found] if found and held.last_given else found

    def catch_up(self, copy: LocalVersion) -> None:
        held = self._held(home := copy.path.parents[1], copy)
        if held.is_known and held.sources[:1] != [str(copy.path)]:
            try:
                self.prepare(copy, copy)()
                log.info("%s had lost %s, and has it again.", self._title, copy)
            except Asleep:
                raise
            except Unfit:  # no fault if it was restarted for the version that comes next
                if not any(path.is_relative_to(home) for path in held.visible()):
                    raise

    def _reload_undisturbed(self, copy: LocalVersion, held: LoadedModel) -> None:
        with signals_deferred():
            self._reload(copy, held)


def labelled(label: object, home: Path) -> list[str]:
    """Return the path of the version that an engine's weight version names, if it is here."""
    found = home.glob(f"{label}/*") if isinstance(label, str) and label.isalnum() else ()
    return [str(path) for path in found if fit.is_model(path)]


def pinned(source: str, home: Path) -> str:
    """Resolve a path that leads through the link to the version that the link has now.

    That is the version which an engine holds if it was started with the link.
    """
    with contextlib.suppress(ValueError):
        return str(home / Path(os.path.realpath(source)).relative_to(os.path.realpath(home)))
    return source
