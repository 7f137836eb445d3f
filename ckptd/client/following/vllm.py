"""vLLM's way to reload, as seen in 0.32.

A failed reload leaves a part of a model, and a request then kills the engine. If the cause was a
path, the next good reload mends it. If it was a tensor of the wrong shape, nothing does: the next
reload fails too, and one after that may report success yet leave layers as they were.

A reload during sleep writes to memory that is not mapped. vLLM reports a sleep and a pause alike,
so a file in the versions' directory records the pause that `follow` has made. Any other counts as
sleep.
"""

import contextlib
import logging
import re
from pathlib import Path

from ckptd.client.fetch import as_plain_error
from ckptd.client.following.commands import LocalVersion, signals_deferred
from ckptd.client.following.engines import (
    Asleep,
    LoadedModel,
    Unfit,
    WeightsEngine,
    labelled,
    pinned,
)
from ckptd.system.durable import new_file
from ckptd.types.errors import CkptdError, Denied

# The engine's weight version is one of these, or the version that it holds.
_AS_STARTED, _SPOILT = "default", "ckptd-needs-restart"
_STAYS_PAUSED = "vLLM does not load its earlier model again, so it stays paused. Restart it."
_PAUSE_FILE = "vllm-pause"  # holds the labels that the engine may have during the pause
_SLEEP_METRIC = re.compile(r'^vllm:engine_sleep_state\{.*sleep_state="awake".*\} 0(\.0)?$', re.M)

log = logging.getLogger(__name__)


class Vllm(WeightsEngine):
    """A vLLM server, which is paused for each reload and labelled with the version it holds."""

    def __init__(self, url: str, model: Path | None = None, api_key: str | None = None) -> None:
        super().__init__("vLLM", url, model)
        self._api_key = api_key
        self._may_be_paused = True  # by the `follow` before this one

    def _key(self, route: str) -> str | None:
        return self._api_key

    def _advice(self, route: str, status: int) -> str:
        return "Give --vllm the server's own address, or its key with --vllm-api-key-file."

    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel:
        label, root = self._label(), self._root()
        sources = [pinned(root, home)] if root else []
        if label is None:
            return LoadedModel(sources, is_known=False, last_given=previous)
        if label == _SPOILT:
            raise Unfit(_STAYS_PAUSED)
        return LoadedModel([*labelled(label, home), *sources])

    def _root(self) -> str | None:
        """Return the model that the engine was started with."""
        with contextlib.suppress(Denied):  # its --api-key guards this route, and not the next
            match self._get("/v1/models"):
                case {"data": [{"root": str(root)}, *_]}:
                    return root
        match self._get("/server_info?config_format=json"):
            case {"vllm_config": {"model_config": {"model": str(root)}}}:
                return root
        return None

    def _is_paused(self) -> bool:
        return bool(self._get("/is_paused").get("is_paused"))

    def _is_asleep(self, home: Path) -> bool:
        if not self._get("/is_sleeping").get("is_sleeping"):
            return False
        try:
            is_ours = str(self._label()) in (home / _PAUSE_FILE).read_text().split()
        except OSError:
            is_ours = False
        # It may have been put to sleep on top of our pause.
        return not (is_ours and self._is_paused()) or bool(
            _SLEEP_METRIC.search(self._get_text("/metrics"))
        )

    def _require_ready(self, home: Path) -> None:
        if self._is_asleep(home):
            raise Asleep("vLLM is asleep, or another has paused it. It is reloaded once it wakes.")

    def revive(self, home: Path, previous: LocalVersion | None) -> None:
        if not self._may_be_paused:
            return
        if not self._is_paused():
            self._forget_pause(home)
        elif not self._is_asleep(home):
            held = self._held(home, previous)
            log.warning("vLLM is paused, and may hold a part of a model. Reloading it.")
            with signals_deferred():
                self._restore(held, home)

    def _reload(self, copy: LocalVersion, held: LoadedModel) -> None:
        home, was_paused = copy.path.parents[1], self._is_paused()
        self._may_be_paused, labels = True, f"{self._label()} {copy.version} {_SPOILT}"
        with as_plain_error(str(home)), new_file(home / "note", home / _PAUSE_FILE) as file:
            file.write(labels.encode(errors="replace"))
        try:
            # This mode holds old requests and new ones. The cache is of the old weights.
            self._post("/pause?mode=keep&clear_cache=true")
        except CkptdError as error:
            if not was_paused:
                with contextlib.suppress(CkptdError):
                    self._resume(home)
            raise CkptdError(f"{error} Was it started with VLLM_SERVER_DEV_MODE=1?") from None
        try:
            self._load(str(copy.path), copy.version)
        except CkptdError as error:
            try:
                self._restore(held, home)
            except CkptdError as second:
                raise CkptdError(f"{error} {second}") from None
            raise CkptdError(f"{error} It has its earlier model again, not {copy}.") from None
        self._resume(home)

    def _restore(self, held: LoadedModel, home: Path) -> None:
        """Load the first of its earlier models that still loads, and resume the engine."""
        for source in held.ways_back:
            path = Path(source)
            with contextlib.suppress(CkptdError):
                self._load(source, path.parent.name if path.is_relative_to(home) else _AS_STARTED)
                break
        else:
            if not held.visible():  # --engine-model may be wrong, so no later success would count
                self._set_label(_SPOILT)
            raise CkptdError(_STAYS_PAUSED)
        self._resume(home)

    def _load(self, source: str, label: str) -> None:
        self._post("/collective_rpc", method="reload_weights", kwargs={"weights_path": source})
        self._set_label(label)

    def _label(self) -> str | None:
        """Return the engine's weight version, or None if this release has none."""
        info = self._get("/weight_info")
        return str(info.get("weight_version")) if info else None

    def _set_label(self, label: str) -> None:
        if self._label() is not None:
            self._post("/update_weight_version", new_version=label)

    def _resume(self, home: Path) -> None:
        self._post("/resume")
        self._forget_pause(home)

    def _forget_pause(self, home: Path) -> None:
        with contextlib.suppress(OSError):
            (home / _PAUSE_FILE).unlink()
        self._may_be_paused = False
