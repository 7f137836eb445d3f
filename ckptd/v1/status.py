"""How errors and the kinds of call travel over gRPC."""

from grpc import StatusCode as Code

from ckptd.types.errors import AmbiguousRef, CkptdError, NoMatch, Timeout, Unavailable

FORWARDED = "ckptd-forwarded"  # a call with this metadata is not passed on again
COPYING = "ckptd-copying"  # a call with this one is another daemon's, and needs no long lease


class BadRequest(CkptdError):
    """The request is malformed, or past a limit."""


class OutOfRange(CkptdError):
    """A range does not lie within its file."""


class Busy(CkptdError):
    """The daemon cannot answer yet, as when too many transfers are under way."""


class Lost(CkptdError):
    """A mirror has rotted, and cannot be rebuilt."""


CODES = {
    NoMatch: Code.NOT_FOUND,
    AmbiguousRef: Code.INVALID_ARGUMENT,
    BadRequest: Code.INVALID_ARGUMENT,
    OutOfRange: Code.OUT_OF_RANGE,
    Busy: Code.RESOURCE_EXHAUSTED,
    Lost: Code.DATA_LOSS,
    Timeout: Code.DEADLINE_EXCEEDED,
    Unavailable: Code.UNAVAILABLE,
}
