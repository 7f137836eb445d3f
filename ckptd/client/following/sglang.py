"""SGLang's way to reload, as read in the source of 1.0.1.

It holds requests by itself during an update, so it is never paused. An update renames the served
model to the path that it was given, and nothing else can set that name. So it is given a path that
leads through the link: its name if that does, or else the link itself.
"""

import contextlib
import json
import logging
import os
from pathlib import Path

from ckptd.client.following.commands import LocalVersion
from ckptd.client.following.engines import Engine, LoadedModel, PointBack, labelled, pinned
from ckptd.types.errors import CkptdError, Denied
from ckptd.types.text import printable, shorten

_UPDATE = "/update_weights_from_disk"

log = logging.getLogger(__name__)


class Sglang(Engine):
    """An SGLang server. An update takes only its admin key, and other routes only its API key."""

    def __init__(
        self,
        url: str,
        link: Path,
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        model: Path | None = None,
    ) -> None:
        super().__init__("SGLang", url, model)
        self._link, self._admin_key, self._api_key = str(link), admin_key, api_key

    def _key(self, route: str) -> str | None:
        """Where only one key is given, it is tried for both: some releases have only one."""
        if route == _UPDATE:
            return self._admin_key or self._api_key
        return self._api_key or self._admin_key

    def _advice(self, route: str, status: int) -> str:
        if route != _UPDATE:
            return "Give its --api-key with --sglang-api-key-file."
        if status == 403:
            return (
                "It has no admin key. Start it with --admin-api-key, and give that with "
                "--sglang-key-file."
            )
        fault = "wrong" if self._admin_key else "missing"
        return f"The admin key is {fault}. Give its --admin-api-key with --sglang-key-file."

    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel:
        info = self._get("/model_info") or self._get("/get_model_info")
        if isinstance(source := info.get("model_path"), str):
            source = pinned(source, home)
            if Path(source).is_relative_to(home):  # the link may have moved since
                return LoadedModel(labelled(info.get("weight_version"), home) or [source])
            return LoadedModel([source])
        return LoadedModel([], is_known=False, last_given=previous)

    def _name(self) -> str | None:
        match self._get("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return None

    def _reload(self, copy: LocalVersion, held: LoadedModel, point_back: PointBack) -> None:
        name = self._name()
        try:
            self._load(str(copy.path), name, weight_version=copy.version)
        except Denied:  # it has not been touched
            raise
        except CkptdError:
            point_back()
            for source in held.ways_back[:1]:  # its own rollback reads the new path again
                with contextlib.suppress(CkptdError):
                    self._load(source, name)
            raise
        with contextlib.suppress(CkptdError):
            if (new := self._name()) != name:
                log.warning(
                    "SGLang has renamed its model from %s to %s, and will keep that name. Start it "
                    "with that path, to have the name from the first.",
                    printable(str(name)),
                    printable(str(new)),
                )

    def _load(self, source: str, name: str | None, **body: str) -> None:
        target = os.path.realpath(source)
        paths = (path for path in (name, self._link) if path and os.path.realpath(path) == target)
        answer = self._post(_UPDATE, model_path=next(paths, source), **body)
        if answer.get("success") is not True:
            raise CkptdError(f"SGLang did not take the weights: {shorten(json.dumps(answer))}")
