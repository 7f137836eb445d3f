"""Which of a save's tensors are the model's.

Trainers nest a state dict and prefix its keys in endless ways. So no table of them is kept: the
model is under the prefix that, taken off, leaves the names that its architecture has.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ckptd.models.weights import unwrapped
from ckptd.objects.flatten import Weight
from ckptd.types.errors import CkptdError, Mismatch
from ckptd.types.text import listing

# Copies of a model that a trainer keeps beside the one that it trains.
_ASIDE = re.compile(
    r"(?<![a-z])(ema|swa|shadow|averag|best|current|ref|teacher|critic|reward|optim|master|exp_avg)"
)
_NEARLY_ALL = 0.8  # one copy may lack the head, or a tied weight


@dataclass
class Found:
    """A state dict within a save."""

    weights: dict[str, Weight]
    notes: list[str]


def find(stored: dict[str, Weight], names: Collection[str], base_prefix: str = "") -> Found:
    """Find the state dict whose keys are these names, and strip its prefix.

    The base model alone may have been saved, whose keys lack `base_prefix`.
    """
    weights = {key if key in names else unwrapped(key): w for key, w in stored.items()}
    whole = _votes(weights, names)
    inner = {name.removeprefix(f"{base_prefix}.") for name in names}
    votes = max(whole, _votes(weights, inner), key=lambda each: max(each.values(), default=0))
    if not votes:
        raise Mismatch(
            f"The save holds no weights of this model, which has {listing(sorted(names), 2)}. "
            f"It holds {listing(list(stored), 3) or 'no whole tensor'}."
        )
    copies = [p for p, count in votes.items() if count >= _NEARLY_ALL * max(votes.values())]
    copies = [p for p in copies if not any(p == f"{other}{base_prefix}." for other in copies)]
    prefix, *rivals = [p for p in copies if not _ASIDE.search(p.lower())] or copies
    if rivals:
        raise CkptdError(
            f"The save holds several models: {_places(copies)}. Choose one with --select; "
            "`ckptd inspect` shows the keys."
        )
    others = [p for p in copies if p != prefix]
    outside = tuple(p for p in others if p.startswith(prefix))
    inside = {
        key.removeprefix(prefix): weight
        for key, weight in weights.items()
        if key.startswith(prefix) and not key.startswith(outside)
    }
    if votes is not whole:
        inside = {
            f"{base_prefix}.{key}" if f"{base_prefix}.{key}" in names else key: weight
            for key, weight in inside.items()
        }
    note = f"Took the weights at {_places([prefix])}, not {_places(others)}. --select chooses."
    return Found(inside, [note] if others else [])


def _votes(keys: Iterable[str], names: Collection[str]) -> Counter[str]:
    """Count how many of the names there are under each prefix."""
    starts = ((key, dot.end()) for key in keys for dot in re.finditer(r"^|\.", key))
    return Counter(key[:at] for key, at in starts if key[at:] in names)


def _places(prefixes: list[str]) -> str:
    return listing([prefix.removesuffix(".") or "the top" for prefix in prefixes])
