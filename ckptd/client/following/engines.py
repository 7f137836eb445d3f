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
from ckptd.types.errors import CkptdError, reason
from ckptd.types.text import shorten

_ASK_SECONDS = 30
_NO_ROUTE = (401, 404, 405, 501)  # 401: vLLM's --api-key guards only some routes

log = logging.getLogger(__name__)


class EngineDown(CkptdError):
    """The engine is not running, or has died. It may be about to start from the link."""


class Unfit(CkptdError):
    """The running engine cannot take the version, and has not been touched."""


class LoadedModel(NamedTuple):
    """The places that an engine has read its model from."""

    sources: list[str]  # the latest first. One may be a Hub id, or a path on another file system
    is_known: bool = True  # or else the first is only what it was last given

    def visible(self) -> list[Path]:
        """Return the directories of those sources that this host can read."""
        return list(filter(None, map(fit.directory_of, self.sources)))


class Engine(ABC):
    """An inference server that reloads weights over HTTP.

    Only the main thread uses it, since that is where signals arrive.
    """

    def __init__(self, title: str, url: str, key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise CkptdError(f"--{title.lower()} takes a URL, such as http://127.0.0.1:8000.")
        self._title, self._url, self._key = title, url.rstrip("/"), key
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @abstractmethod
    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel: ...

    @abstractmethod
    def _reload(self, copy: LocalVersion, held: LoadedModel) -> None: ...

    def revive(self, home: Path, previous: LocalVersion | None) -> None:  # noqa: B027
        """Finish a reload that was cut short."""

    def prepare(self, copy: LocalVersion, previous: LocalVersion | None) -> Callable[[], None]:
        """Check the version, and return its reload. Call it before the link moves."""
        if not (fit.is_model(copy.path) and fit.shapes(copy.path)):
            raise Unfit(
                f"{copy} is not a model directory, which {self._title} needs. "
                "--to pretrained makes one of most saves."
            )
        held = self._held(copy.path.parents[1], previous)
        if why := fit.misfit(copy.path, held.visible()):
            raise Unfit(
                f"{copy} needs a restart of {self._title}: {why}. "
                f"It keeps the old version until it is started with {copy.path}"
            )
        return partial(self._reload_undisturbed, copy, held)

    def catch_up(self, copy: LocalVersion) -> None:
        """Give the version back to an engine that has restarted without it."""
        held = self._held(home := copy.path.parents[1], copy)
        if held.is_known and held.sources[:1] != [str(copy.path)]:
            try:
                self.prepare(copy, copy)()
                log.info("%s had lost %s, and has it again.", self._title, copy)
            except Unfit:  # no fault if it was restarted for the version that comes next
                if not any(path.is_relative_to(home) for path in held.visible()):
                    raise

    def _reload_undisturbed(self, copy: LocalVersion, held: LoadedModel) -> None:
        if not held.visible():
            log.warning("Cannot read %s's model, to compare it with %s.", self._title, copy)
        with signals_deferred():
            self._reload(copy, held)

    def _get(self, route: str) -> dict[str, Any]:
        """Return the JSON at a route, or an empty dict if this release has no such route."""
        return self._call(route, None, _ASK_SECONDS)

    def _post(self, route: str, **body: Any) -> dict[str, Any]:
        return self._call(route, json.dumps(body).encode(), LONGEST_SECONDS)

    def _call(self, route: str, data: bytes | None, seconds: float) -> dict[str, Any]:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + route, data, headers)
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(request, timeout=seconds) as response:
                answer = json.loads(response.read() or b"null")
            return answer if isinstance(answer, dict) else {}
        except urllib.error.HTTPError as error:
            with error:
                if data is None and error.code in _NO_ROUTE:
                    return {}
                why = f"{error.code} {shorten(error.read(1000).decode(errors='replace'))}"
            is_down = error.code in (502, 503)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", None) or error
            why = reason(cause)
            is_down = isinstance(cause, OSError) and not isinstance(cause, TimeoutError)
        # An engine that goes down during a reload has been failed by it.
        kind = EngineDown if is_down and data is None else CkptdError
        raise kind(f"{self._title} failed at {route}: {why.rstrip('.')}.")


class Sglang(Engine):
    """An SGLang server. It holds requests by itself during an update, so it is never paused."""

    def __init__(self, url: str, key: str | None) -> None:
        super().__init__("SGLang", url, key)

    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel:
        info = self._get("/model_info") or self._get("/get_model_info")
        if isinstance(source := info.get("model_path"), str):
            return LoadedModel([pinned(source, home)])
        return LoadedModel([str(previous.path)] if previous else [], is_known=False)

    def _reload(self, copy: LocalVersion, held: LoadedModel) -> None:
        try:
            self._load(model_path=str(copy.path), weight_version=copy.version)
        except CkptdError:
            for source in held.sources:  # its own rollback reads the new path again
                with contextlib.suppress(CkptdError):
                    self._load(model_path=source)
            raise

    def _load(self, **body: str) -> None:
        if (answer := self._post("/update_weights_from_disk", **body)).get("success") is not True:
            raise CkptdError(f"SGLang did not take the weights: {shorten(json.dumps(answer))}")


def pinned(source: str, home: Path) -> str:
    """Resolve a path that leads through the link to the version that the link has now.

    That is the version which an engine holds if it was started with the link.
    """
    with contextlib.suppress(ValueError):
        return str(home / Path(os.path.realpath(source)).relative_to(os.path.realpath(home)))
    return source
