"""Errors whose text is fit to show to a user as it is."""

import os

from ckptd.types.text import printable


class CkptdError(Exception):
    """ckptd could not do the job."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class NoMatch(CkptdError, LookupError):
    """Nothing that may be served matches the name or ref."""


class BadCheckpoint(CkptdError):
    """The checkpoint is too damaged for what was asked of it."""


class AmbiguousRef(CkptdError):
    """The ref covers checkpoints that cannot stand in for each other."""


class Unavailable(CkptdError, ConnectionError):
    """The daemon cannot be reached."""


class Mismatch(CkptdError, ValueError):
    """The checkpoint's names or shapes do not fit the model, which has not been touched."""


class Denied(CkptdError):
    """The daemon did not accept the token, or the user."""


class Timeout(CkptdError, TimeoutError):
    """The verdict did not come in time."""


class SaveFailed(CkptdError, OSError):
    """`ckptd.save` could not write a file. What had its name is as it was."""

    def __init__(self, path: str, number: int | None = None, why: str = "") -> None:
        if number is None and not why:  # as a pickle of it is read
            super().__init__(path)
        else:
            super().__init__(f"Cannot save {path}: {why or os.strerror(number or 0)}.")
        self.errno = number


def reason(error: BaseException) -> str:
    """The cause of an error, without the errno and path that `str(OSError)` adds."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__
