"""Numbers, times and names as the page spells them."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import takewhile

_AGE_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))  # as in page.js


def number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.3g}")


def tame(value: float) -> float:
    """Clamp a value other than 0 to a range in which a scale's arithmetic cannot overflow."""
    return value and min(max(value, 1e-100), 1e100)


def count(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= 10 * scale:
            return f"{value / scale:g}{suffix}"
    return f"{value:,.0f}"


def seconds(value: float | None) -> str:
    if value is None:
        return number(None)
    return f"{value * 1000:.3g} ms" if abs(value) < 0.9995 else f"{value:,.1f} s"


def moment(at: float | None) -> str:
    """Spell a time in UTC. page.js turns it into an age, or into local time."""
    try:
        return f"{datetime.fromtimestamp(at or 0, UTC):%Y-%m-%dT%H:%M:%SZ}"
    except (ValueError, OverflowError, OSError):
        return "?"


def age(at: float | None, now: float) -> str:
    """Spell the age that page.js shows for a `moment`, without its "ago"."""
    passed = max(0, now - (at or 0) // 1)
    unit, size = next((each for each in _AGE_UNITS if passed >= 2 * each[1]), _AGE_UNITS[-1])
    return f"{passed // size:.0f} {unit}"


def change(before: float | None, after: float | None) -> str:
    if before is None or after is None:
        return ""
    if before == after:
        return "same"
    if not before or not after:
        return ""
    if (ratio := after / before) >= 2:
        return f"\N{MULTIPLICATION SIGN}{number(ratio)}"
    return f"{100 * (ratio - 1):+.2g}%" if abs(ratio - 1) < 0.1 else f"{ratio - 1:+.0%}"


def label_in(run: str, name: str) -> str:
    return name.removeprefix(f"{run}/").removesuffix("/.")


def common_branch(names: Sequence[str]) -> str:
    """Return the prefix that all the names have, up to a slash or a dot."""
    pairs = zip(min(names, default=""), max(names, default=""), strict=False)
    shared = "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return shared[: max(shared.rfind("/"), shared.rfind(".")) + 1]
