"""Finding the save to resume from: gather the candidates, choose, check, and choose again."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ckptd.resume import sources, unread
from ckptd.resume.candidate import Candidate
from ckptd.resume.choose import Choice, choose, require_safe
from ckptd.resume.field import Field
from ckptd.resume.known import Known, KnownToBucket, KnownToStore
from ckptd.store import location
from ckptd.system import places
from ckptd.types.text import listing
from ckptd.verify.offline import Checker

_VERSION = "[0-9a-f]" * 40  # the directory that holds an upload's files


def latest(
    where: str, store: str | None, checker: Checker, note: Callable[[str], None]
) -> str | None:
    """The path or URL of the save to resume from, in a directory, a prefix or uploads."""
    if places.is_url(where):
        from ckptd.cluster import urls

        if uploads := urls.uploads_at(where):
            if (bucket := KnownToBucket(*uploads)).paths:
                best = find(where, [bucket], checker, note, has_directory=False)
                return best and best.where
            exclude = (*checker.candidates.exclude, _VERSION)  # one with no manifest is not whole
            checker.candidates = replace(checker.candidates, exclude=exclude)
        where = places.without_file_scheme(where)
    if store:
        known = [KnownToStore(Path(os.path.expanduser(store)), where)]
    else:  # a save that is gone may have been deleted on purpose, so no mirror is offered unasked
        stores = location.stores_in_search(where, checker.candidates)
        known = [KnownToStore(each, where, offers_copies=False) for each in stores]
    best = find(where, known, checker, note)
    return best and best.where


def find(
    where: str,
    known: Sequence[Known],
    checker: Checker,
    note: Callable[[str], None],
    *,
    has_directory: bool = True,
) -> Candidate | None:
    """None if there is no save yet. Raises if all are bad, or if a newer one cannot be read."""
    return decide(where, known, checker, note, has_directory=has_directory).best


def decide(
    where: str,
    known: Sequence[Known],
    checker: Checker,
    note: Callable[[str], None],
    *,
    has_directory: bool = True,
    linked: Sequence[str] = (),
    adjust: Callable[[list[Candidate]], list[Candidate]] = list,
) -> Choice:
    """As `find`, with the whole choice. `adjust` is how a job brings in what it has recorded."""
    saves = sources.search(where, checker, note) if has_directory else None
    if saves is not None:
        saves += (save for link in linked for save in sources.search(link, checker, note))
    field = Field(saves, known, checker)
    field.all = adjust(field.all)
    while (choice := choose(field.all, where)).to_check:
        for candidate in choice.to_check:
            field.check(candidate)
    if choice.look_alikes:
        alike = listing(choice.look_alikes, 20)
        note(f"Taking {alike} for one run. If they are not, give the glob of one.")
    for each in choice.passed_over:
        note(f"Passing over {each.where}, which is {each.objection}")
    require_safe(choice, where)
    if choice.best and choice.fellows:
        others = listing([each.where for each in choice.fellows], 20)
        note(f"{choice.best.where} is one save with {others}.")
    if has_directory and not choice.best:
        unread.require_none(where, checker.candidates, saves or ())
    return choice
