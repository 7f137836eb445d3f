"""A LoRA adapter in a running vLLM, as seen in 0.32.

A load in place needs no pause, and loses no request. vLLM keeps the path, not the adapter: each
request notes the path, and reads it again. So a replaced version must stay for as long as one of
its requests may run. The path is also in the prefix cache's keys, so each version has its own.

vLLM takes an adapter of a smaller model without a word, and one of a larger model fails only once
the earlier adapter is gone. So shapes are compared first, and a failure is followed by a load of
what it had.
"""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ckptd.client.following import fit
from ckptd.client.following.commands import LocalVersion, signals_deferred
from ckptd.client.following.engines import Asleep, Engine, Unfit, pinned
from ckptd.client.following.folder import keep_awhile
from ckptd.types.errors import CkptdError, Denied, Mismatch
from ckptd.types.text import shorten

_LOAD = "/v1/load_lora_adapter"

log = logging.getLogger(__name__)


class VllmAdapter(Engine):
    """One name of a vLLM server. Its base model and its other adapters are left alone."""

    def __init__(
        self, url: str, name: str, *, api_key: str | None = None, model: Path | None = None
    ) -> None:
        super().__init__("vLLM", url, model)
        self._name, self._api_key = name, api_key
        self._told = ""

    def _key(self, route: str) -> str | None:
        return self._api_key

    def _advice(self, route: str, status: int) -> str:
        return "Give its --api-key with --vllm-api-key-file."

    def require_kind(self, copy: LocalVersion) -> None:
        if (copy.path / fit.ADAPTER_CONFIG).is_file():
            return
        if fit.is_model(copy.path):
            raise Mismatch(f"{copy} is a whole model, not an adapter. Follow it without --adapter.")
        raise Mismatch(f"{copy} has no {fit.ADAPTER_CONFIG}, so it is nothing for --adapter.")

    def _served(self, home: Path) -> tuple[str, str | None]:
        """Return the path of its base model, and that of the adapter if it has one."""
        base, adapter = "", None
        listed = self._get("/v1/models").get("data")
        for card in listed if isinstance(listed, list) else ():
            match card:
                case {"id": self._name, "root": str(root)} if base and card.get("parent", True):
                    adapter = pinned(root, home)
                case {"id": self._name}:
                    raise Denied(
                        f"{shorten(self._name)} is the name of vLLM's base model. Give --adapter "
                        "another."
                    )
                case {"root": str(root)}:
                    base = base or root
        return base, adapter

    def prepare(self, copy: LocalVersion, previous: LocalVersion | None) -> Callable[[], None]:
        base, held = self._served(copy.path.parents[1])
        if self._get("/is_sleeping").get("is_sleeping"):
            raise Asleep("vLLM is asleep or paused. It is given the adapter once it wakes.")
        if directory := self._model or (base and fit.directory_of(base)):
            if why := fit.adapter_misfit(copy.path, directory):
                raise Unfit(f"{copy} needs a restart of vLLM with another base model: {why}.")
            if (why := fit.tokenizer_misfit(copy.path, directory)) not in ("", self._told):
                log.warning("vLLM uses its own tokenizer, not that of %s: %s.", copy, why)
                self._told = why
        return partial(self._swap, copy, held)

    def revive(self, home: Path, previous: LocalVersion | None) -> None:
        """Load a forgotten adapter even if the link has moved on, as to a version that may fail."""
        if previous and self._served(home)[1] is None:
            self.catch_up(previous)

    def catch_up(self, copy: LocalVersion) -> None:
        is_adapter = (copy.path / fit.ADAPTER_CONFIG).is_file()
        if is_adapter and self._served(copy.path.parents[1])[1] != str(copy.path):
            self.prepare(copy, copy)()
            log.info("vLLM has %s as %s again.", copy, self._name)

    def _swap(self, copy: LocalVersion, held: str | None) -> None:
        with signals_deferred():
            if held and Path(held).is_relative_to(copy.path.parents[1]):
                keep_awhile(Path(held))
            try:
                self._load(str(copy.path), in_place=held is not None)
            except Denied:
                raise
            except CkptdError as error:
                if held:
                    with contextlib.suppress(CkptdError):
                        self._load(held, in_place=True)
                raise CkptdError(f"{copy} was not loaded as an adapter. {error}") from None

    def _load(self, path: str, *, in_place: bool) -> None:
        try:
            self._send(_LOAD, lora_name=self._name, lora_path=path, load_inplace=in_place)
        except CkptdError as error:
            has_no_route = f"{_LOAD}: 404" in str(error) and "adapter found" not in str(error)
            if has_no_route or "LoRA is not enabled" in str(error):
                raise Denied(
                    "vLLM takes no adapters. Start it with --enable-lora and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
                ) from None
            raise
