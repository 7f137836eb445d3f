"""vLLM's way to reload, as seen in 0.32.

A failed reload leaves a part of a model, and a request then kills the engine. If the cause was a
path, the next good reload mends it. If it was a tensor of the wrong shape, nothing does: the next
reload fails too, and one after that may report success yet leave layers as they were.
"""

import contextlib
import logging
from pathlib import Path

from ckptd.client.following import fit
from ckptd.client.following.commands import LocalVersion, signals_deferred
from ckptd.client.following.engines import Engine, LoadedModel, Unfit, pinned
from ckptd.types.errors import CkptdError

# The engine's weight version is one of these, or the version that it holds.
_AS_STARTED, _SPOILT = "default", "ckptd-needs-restart"
_STAYS_PAUSED = "vLLM does not load its earlier model again, so it stays paused. Restart it."

log = logging.getLogger(__name__)


class Vllm(Engine):
    """A vLLM server, which is paused for each reload and labelled with the version it holds."""

    def __init__(self, url: str) -> None:
        super().__init__("vLLM", url)
        self._may_be_paused = True  # by the `follow` before this one

    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel:
        info, root = self._get("/weight_info"), self._root()
        sources = [pinned(root, home)] if root else []
        if not info:
            return LoadedModel(
                [str(previous.path), *sources] if previous else sources, is_known=False
            )
        if (label := str(info.get("weight_version"))) == _SPOILT:
            raise Unfit(_STAYS_PAUSED)
        labelled = filter(fit.is_model, home.glob(f"{label}/*")) if label.isalnum() else ()
        return LoadedModel([*map(str, labelled), *sources])

    def _root(self) -> str | None:
        """Return the model that the engine was started with."""
        match self._get("/v1/models") or self._get("/server_info?config_format=json"):
            case {"data": [{"root": str(root)}, *_]}:
                return root
            case {"vllm_config": {"model_config": {"model": str(root)}}}:
                return root
        return None

    def revive(self, home: Path, previous: LocalVersion | None) -> None:
        if self._may_be_paused and self._get("/is_paused").get("is_paused"):
            held = self._held(home, previous)
            log.warning("vLLM is paused, and may hold a part of a model. Reloading it.")
            with signals_deferred():
                self._restore(held, home)
        self._may_be_paused = False

    def _reload(self, copy: LocalVersion, held: LoadedModel) -> None:
        was_paused, self._may_be_paused = self._may_be_paused, True
        try:
            # This mode holds old requests and new ones. The cache is of the old weights.
            self._post("/pause?mode=keep&clear_cache=true")
        except CkptdError as error:
            if not was_paused:
                with contextlib.suppress(CkptdError):
                    self._resume()
            raise CkptdError(f"{error} Was it started with VLLM_SERVER_DEV_MODE=1?") from None
        try:
            self._load(str(copy.path), copy.version)
        except CkptdError as error:
            try:
                self._restore(held, copy.path.parents[1])
            except CkptdError as second:
                raise CkptdError(f"{error} {second}") from None
            raise CkptdError(f"{error} It has its earlier model again, not {copy}.") from None
        self._resume()

    def _restore(self, held: LoadedModel, home: Path) -> None:
        """Load the first of its earlier models that still loads, and resume the engine."""
        for source in held.sources:
            path = Path(source)
            with contextlib.suppress(CkptdError):
                self._load(source, path.parent.name if path.is_relative_to(home) else _AS_STARTED)
                break
        else:
            if not held.visible():  # the shapes were not compared, so no later success would count
                self._label(_SPOILT)
            raise CkptdError(_STAYS_PAUSED)
        self._resume()

    def _load(self, source: str, label: str) -> None:
        self._post("/collective_rpc", method="reload_weights", kwargs={"weights_path": source})
        self._label(label)

    def _label(self, label: str) -> None:
        if self._get("/weight_info"):
            self._post("/update_weight_version", new_version=label)

    def _resume(self) -> None:
        self._post("/resume")
        self._may_be_paused = False
