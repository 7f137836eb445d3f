"""What jobs have left in a store, for `du`, `log` and `forget` with a run's path.

No daemon writes these, and a job with `--server` keeps them in a store that has none. So the
commands read them where they lie.
"""

import glob
import os
from pathlib import Path

import click
from click.core import ParameterSource

from ckptd.store import attempts, location, refs, set_aside
from ckptd.store.attempts import Attempt
from ckptd.system import places
from ckptd.types.event import Event


def _asked() -> tuple[str, list[Path]]:
    """The command's ref as it was typed, and the stores that it may be a path of."""
    context = click.get_current_context()
    ref, store = context.params["ref"], context.params["store"]
    is_remote = context.get_parameter_source("server") is ParameterSource.COMMANDLINE
    if is_remote or "\0" in ref or places.is_url(ref):
        return ref, []
    given = [Path(places.local(store))] if store else []
    if not ref or context.get_parameter_source("store") is ParameterSource.COMMANDLINE:
        return ref, given
    return ref, list(dict.fromkeys([*given, *location.stores_of(ref)]))


def asides() -> list[set_aside.Aside]:
    """What was set aside from that path, oldest first."""
    ref, stores = _asked()
    found = [aside for store in stores for aside in reversed(set_aside.read_set_aside(store))]
    origins = {aside: _real(aside.origin) for aside in found}
    where = glob.escape(_real(ref)) if os.path.lexists(ref) else ref and _real(ref)
    covered = refs.select(where, origins.values())
    below = f"{os.path.abspath(ref)}/"  # which is so behind a link too
    return [a for a in found if origins[a] in covered or (ref and a.origin.startswith(below))]


def _real(path: str) -> str:
    """Resolve the links above a path. It may itself be a link that has since been rewritten."""
    path = os.path.abspath(path)
    return (
        os.path.realpath(path)
        if os.path.isdir(path)
        else os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    )


def attempt_events() -> list[Event]:
    """The start and the end of each attempt on that directory."""
    ref, stores = _asked()
    folders = (attempts.folder_of(store, ref) for store in stores if ref)
    found = (attempt for folder in folders for attempt in attempts.read_attempts(folder))
    return [event for attempt in found for event in _events_of(attempt)]


def _events_of(attempt: Attempt) -> list[Event]:
    if attempt.began is None:
        return []
    who = f"{attempt.user}@{attempt.host} (job {attempt.job}, attempt {attempt.number}"
    commit = f", commit {attempt.commit[:12]}" if attempt.commit else ""
    action, name = ("resume", attempt.resumed_from) if attempt.resumed_from else ("start", None)
    events = [
        Event(at=attempt.began, action=action, name=name or attempt.directory, by=f"{who}{commit})")
    ]
    if attempt.ended:
        by = f"{who}, status {attempt.status})"
        events.append(Event(at=attempt.ended, action="exit", name=attempt.directory, by=by))
    return events
