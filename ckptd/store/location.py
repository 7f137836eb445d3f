"""Where the default stores lie, and which of them know of a path.

| Store of | Lies at |
|---|---|
| a job | `DIR.ckptd`, beside the directory that DIR leads to |
| one host of a job under `--node-local` | `DIR.ckptd/hosts/HOST`, as hosts may share the parent |
| a job that cannot write there, or of an earlier release | `$XDG_STATE_HOME/ckptd-jobs/NAME-HASH` |
| `serve` | `$XDG_STATE_HOME/ckptd` |
"""

import glob
import os
from pathlib import Path

from blake3 import blake3

from ckptd.layouts.candidates import STORE_SUFFIX, Candidates, is_store_name
from ckptd.store import disk, privacy
from ckptd.store.last_settings import LastSettings
from ckptd.system import places, users
from ckptd.types.errors import CkptdError

_NAME_CHARACTERS = 40  # of DIR's, in the name of a store in the state directory


def serve_store() -> Path:
    """Return the default store of `ckptd serve`."""
    return _state_home() / "ckptd"


def job_list(state_home: Path | None = None) -> Path:
    """Return the folder in which a user's jobs say where they are."""
    return (state_home or _state_home()) / "ckptd-job-list"


def job_store(directory: str, is_node_local: bool) -> Path:
    """Return the default store of a job in this directory, and make it if it goes beside that.

    A store in the state directory is used for as long as it exists, since it holds the run's
    rejections and mirrors.
    """
    real = os.path.realpath(directory)
    at_home, beside = _at_home(real, is_node_local), _beside(real, is_node_local)
    if os.path.isdir(at_home):
        return at_home
    try:
        privacy.make_private(top := _beside(real, False))
        disk.hide_from_git(top)
        beside.mkdir(parents=True, exist_ok=True)
    except OSError:
        return at_home
    return beside if os.access(beside, os.W_OK | os.X_OK) else at_home


def stores_of(path: str) -> list[Path]:
    """List the default stores that watch this path or a directory above it, nearest first.

    The path need not exist. A job's store may be one that no daemon has opened yet. Those that
    this user may not read are left out; see `require_readable`.
    """
    return [store for store in _all_stores_of(path) if _is_readable(store)]


def require_readable(path: str) -> None:
    """Refuse a path that is in another user's store, where a rejection may be out of sight."""
    for store in _all_stores_of(path):
        if not _is_readable(store):
            raise CkptdError(
                f"The verdicts and rejections for {path} are in {store}, which is private to user "
                f"{users.name_of(store.stat().st_uid)}. {privacy.how_to_share(store)} To do "
                "without them, name a store of your own with --store."
            )


def _is_readable(store: Path) -> bool:
    return os.access(store, os.R_OK | os.X_OK)


def _all_stores_of(path: str) -> list[Path]:
    if places.is_url(path := places.without_file_scheme(path)):
        jobs = []
    else:
        stores = (
            place(directory, is_node_local)
            for directory in _directories_from(path)
            for is_node_local in (True, False)
            for place in (_at_home, _beside)
        )
        jobs = [store for store in stores if _is_a_jobs(store)]
    usual = serve_store()
    return [*jobs, usual] if _is_readable(usual) and name_in(usual, path) else jobs


def stores_in_search(where: str, candidates: Candidates) -> list[Path]:
    """List the default stores that may know a save in this directory, glob or prefix.

    They are those of `stores_of`, and those that watch a directory further down. It raises
    if one of them cannot be read.
    """

    def every_store_of(path: str) -> list[Path]:
        require_readable(path)
        return stores_of(path)

    found = every_store_of(where)
    if places.is_url(where):
        return found
    usual = serve_store()
    served = [watched.directory for watched in disk.read_watched(usual).values()]
    for top in [where] if os.path.lexists(where) else glob.glob(where, recursive=True):
        found += every_store_of(top)
        found += [usual for directory in served if places.below(top, directory)]
        for above, below, _ in os.walk(top):
            runs = [name.removesuffix(STORE_SUFFIX) for name in below if is_store_name(name)]
            found += [store for run in runs for store in every_store_of(os.path.join(above, run))]
            below[:] = [name for name in below if candidates.worth_entering(f"./{name}")]
    return list(dict.fromkeys(found))


def name_in(store: Path, path: str) -> str | None:
    """Return what a store calls a path, or None if it has watched no directory that holds it.

    A directory may have been watched under several names. The one that was given last counts.
    """
    current = LastSettings.read(store).roots
    newest_first = reversed(disk.read_watched(store).values())
    for watched in sorted(newest_first, key=lambda each: each.name not in current):
        if (below := _below(watched.directory, path)) is not None:
            return f"{watched.name}/{below}" if below else watched.name
    return None


def _below(top: str, path: str) -> str | None:
    """As `places.below`, but a path that leaves `top` through a link is below it too."""
    if (below := places.below(top, path)) is not None or places.is_url(path):
        return below
    written = Path(os.path.abspath(path))
    tops = (above for above in written.parents if places.below(top, str(above)) == "")
    return next((str(written.relative_to(above)) for above in tops), None)


def _state_home() -> Path:
    return Path(places.local(os.environ.get("XDG_STATE_HOME") or "~/.local/state"))


def _beside(real: str, is_node_local: bool) -> Path:
    top = Path(real + STORE_SUFFIX)
    return top / "hosts" / os.uname().nodename if is_node_local else top


def _at_home(real: str, is_node_local: bool) -> Path:
    key = f"{real}\0{os.uname().nodename}" if is_node_local else real
    digest = blake3(os.fsencode(key)).hexdigest(6)
    return _state_home() / "ckptd-jobs" / f"{os.path.basename(real)[:_NAME_CHARACTERS]}-{digest}"


def _directories_from(path: str) -> list[str]:
    """List the real paths of a path and of all above it, as it resolves and as it is written."""
    forms = Path(os.path.realpath(path)), Path(os.path.abspath(path))
    return list(dict.fromkeys(os.path.realpath(p) for form in forms for p in (form, *form.parents)))


def _is_a_jobs(store: Path) -> bool:
    """Whether a store is there, and is more than the folder that holds each host's."""
    if os.path.isdir(store / "hosts"):
        return os.path.exists(store / "format")
    return os.path.isdir(store)
