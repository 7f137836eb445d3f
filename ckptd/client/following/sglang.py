"""SGLang's way to reload, as read in the source of 1.0.1.

It holds requests by itself during an update, so it is never paused. An update renames the served
model to the path that it was given, and nothing else can set that name. So it is given its own
name, which must lead through the link. A server that was given no name goes by its directory. No
update can keep that, and nor could a restart with the link, so it takes the name of the link.
"""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from ckptd.client.fetch import as_plain_error
from ckptd.client.following import fit
from ckptd.client.following.commands import LocalVersion
from ckptd.client.following.engines import LoadedModel, Unfit, WeightsEngine, labelled, pinned
from ckptd.client.following.folder import VersionFolder
from ckptd.types.errors import CkptdError, Denied
from ckptd.types.text import shorten

_UPDATE = "/update_weights_from_disk"
_MOST_LINKS = 40  # as in the kernel

log = logging.getLogger(__name__)


class Sglang(WeightsEngine):
    """An SGLang server. An update takes only its admin key, and other routes only its API key."""

    def __init__(
        self,
        url: str,
        link: Path,
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        model: Path | None = None,
        cwd: Path | None = None,
    ) -> None:
        """`cwd` is the server's working directory, against which it resolves its name."""
        super().__init__("SGLang", url, model)
        self._folder, self._cwd = VersionFolder(str(link)), cwd
        self._admin_key, self._api_key = admin_key, api_key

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

    def _start_path(self, copy: LocalVersion) -> Path:
        return self._folder.link

    def _info(self) -> dict[str, Any]:
        return self._get("/model_info") or self._get("/get_model_info")

    def _held(self, home: Path, previous: LocalVersion | None) -> LoadedModel:
        info = self._info()
        if not isinstance(source := info.get("model_path"), str):
            return LoadedModel([], is_known=False, last_given=previous)
        label, resolved = info.get("weight_version"), pinned(self._path_of(source), home)
        if self._leads_through_link(source):  # which may have moved since
            is_path = isinstance(label, str) and os.path.isabs(label)
            if told := [str(label)] if is_path else labelled(label, home):
                return LoadedModel(told)
        if Path(resolved).is_relative_to(home):
            return LoadedModel([resolved])
        return LoadedModel([os.path.realpath(resolved) if os.path.isdir(resolved) else source])

    def _path_of(self, name: str) -> str:
        return os.path.join(self._cwd or "", name)

    def _leads_through_link(self, name: str) -> bool:
        link, path = self._folder.link, Path(self._path_of(name))
        for _ in range(_MOST_LINKS):
            with contextlib.suppress(OSError, ValueError):
                if path.name == link.name and path.parent.samefile(link.parent):
                    return True
            if not os.path.islink(path):
                break
            path = path.parent / os.readlink(path)
        return False

    def _name(self) -> str:
        """Return the path that leaves the server's name as it is."""
        match self._get("/v1/models"):
            case {"data": [{"id": str(name)} as card, *_]} if card.get("root", name) == name:
                return name
        return str(self._folder.link)  # it has no name, or keeps that apart from its path

    def _next_name(self, name: str) -> str:
        """Return the link for a name that is only its model's directory, or else the name."""
        is_directory = os.path.isabs(name) or os.path.isdir(self._path_of(name))
        is_unnamed = is_directory and self._info().get("model_path") == name
        return str(self._folder.link) if is_unnamed and not self._leads_through_link(name) else name

    def _alias_for(self, name: str) -> Path | None:
        """Return the symlink that is yet to be made for the name, or raise if none can be."""
        if self._leads_through_link(name):
            return None
        is_inside = not os.path.isabs(name) and ".." not in Path(name).parts and name.isprintable()
        is_free = is_inside and not os.path.lexists(self._path_of(name))
        if self._cwd and is_free:
            return self._cwd / name
        other = ", or give --sglang-cwd DIR, the directory that it runs in"
        raise Unfit(
            f"SGLang is not reloaded, because that would change its model's name, {shorten(name)}, "
            f"which does not lead through the link. Restart it with --model-path "
            f"{self._folder.link} and no other name{other if is_inside and not self._cwd else ''}."
        )

    def _require_ready(self, home: Path) -> None:
        self._alias_for(self._next_name(self._name()))

    def _reload(self, copy: LocalVersion, held: LoadedModel) -> None:
        new_name = self._next_name(name := self._name())
        if alias := self._alias_for(new_name):
            with as_plain_error(str(alias)):
                alias.parent.mkdir(parents=True, exist_ok=True)
                alias.symlink_to(self._folder.link)
        try:
            self._load(new_name, copy.path)
        except Denied:  # it has not been touched, so its name may still be the Hub id that it holds
            if alias:
                alias.unlink(missing_ok=True)
            raise
        except CkptdError:
            for source in held.ways_back[:1]:  # its own rollback reads the new path again
                with contextlib.suppress(CkptdError):
                    self._load(name, (fit.directory_of(source) or self._model or Path(source)))
            raise
        if new_name != name:
            log.warning("SGLang's model, %s, goes by %s from now on.", shorten(name), new_name)

    def _load(self, name: str, directory: Path) -> None:
        """Have it read a directory through the link. Its label is the version, or else the path."""
        folder, directory = self._folder, directory.absolute()
        label = directory.parent.name if directory.is_relative_to(folder.home) else str(directory)
        with as_plain_error(str(folder.link)), folder.pointing_at(directory):
            answer = self._post(_UPDATE, model_path=name, weight_version=label)
        if answer.get("success") is not True:
            raise CkptdError(f"SGLang did not take the weights: {shorten(json.dumps(answer))}")
