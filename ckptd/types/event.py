"""One line of a daemon's log of orders."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Event:
    """Who tagged, rejected, accepted or forgot what, and when."""

    at: float  # in seconds since 1970
    action: str  # tag, reject or accept, each also with "un" before it; or forget
    name: str
    version: str | None = None
    tag: str | None = None
    by: str | None = None  # as the client said it, with its address
