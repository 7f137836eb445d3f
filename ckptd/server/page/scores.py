"""Which scores of a series are plotted first, and which save of each is marked."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptd.server.page.saves import Save
from ckptd.server.page.source import Source
from ckptd.store import refs

_BETTER_LOW = re.compile(
    r"loss|error|perplexity|runtime|latency"
    r"|(?<![a-z])(err|ppl|nll|bp[bc]|[cw]er|r?mse|map?e|fid)(?![a-z])",
    re.IGNORECASE,
)


class End(NamedTuple):
    """The end of a score's range that is marked."""

    is_highest: bool
    stated_by: str = ""  # who calls it the best. If nobody does, the score's name suggests it


class Marked(NamedTuple):
    """The valid save at one end of a score's range."""

    end: End
    at: int  # its index in the series


def stated_ends(source: Source, series: Sequence[Save]) -> dict[str, list[End]]:
    """Return the ends that `--keep-best` or a follower calls best, by score. Event loop only."""
    if not series:
        return {}
    names, stated = [save.name for save in series], {}
    for ref, pin in (refs.split(interest.ref) for interest in source.catalog.interests):
        if refs.is_by_score(pin) and refs.select(ref, names):
            stated[pin[4:], pin.startswith("max")] = "a follower"
    if best := source.ledger.policy.rule_of(source.catalog, series[-1].series).keep_best:
        stated[best.key, best.is_highest] = "--keep-best"
    ends: dict[str, list[End]] = {}
    for (name, is_highest), by in sorted(stated.items()):
        ends.setdefault(name, []).append(End(is_highest, by))
    return ends


def names_in(series: Sequence[Save], stated: dict[str, list[End]]) -> list[str]:
    """List the series' scores, first those that something is chosen by."""
    names = {name for save in series for name in save.scores}
    return sorted(names, key=lambda name: (name not in stated, name))


def marked(series: Sequence[Save], name: str, stated: dict[str, list[End]]) -> list[Marked]:
    """Find the saves to mark on a score's plot. Of equals the first leads, as it does in a ref."""
    values = {at: s.scores[name] for at, s in enumerate(series) if s.is_good and name in s.scores}
    ends = stated.get(name) or [End(not _BETTER_LOW.search(name))]
    return [
        Marked(end, (max if end.is_highest else min)(values, key=values.__getitem__))
        for end in ends
        if values
    ]
