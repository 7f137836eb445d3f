"""The three requests that are made of a bucket that trainers write to. None of them writes."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Any

from obstore import exceptions

from ckptd.system.object_store import ObjectStore, in_brief
from ckptd.types.errors import CkptdError

Item = dict[str, Any]  # the library's description of an object

_REQUEST = re.compile(r".* in [0-9.]+.?s(, after \d+ retries.*?)? +- ")  # differs at each failure


def is_denied(error: CkptdError) -> bool:
    """Whether the object store refused access.

    The library has a class for a denied read, but not for a denied listing.
    """
    cause = error.__context__
    return isinstance(cause, exceptions.PermissionDeniedError) or "403 Forbidden" in str(cause)


def _why(error: CkptdError) -> str:
    """Describe a failure without its request's id or duration, so that a repeat reads the same."""
    return _REQUEST.sub("", in_brief(error.__context__ or error))[:300].rstrip(". ")


class ObjectSource(ObjectStore):
    """A whole bucket. Every method blocks and raises OSError, as a file system's would."""

    @contextlib.contextmanager
    def _asking(self, key: str) -> Iterator[Any]:
        url = f"{self.url}/{key}".rstrip("/")
        try:
            with self._store() as store:
                yield store
        except FileNotFoundError:  # an empty prefix is an empty listing, so it has not gone
            raise OSError(errno.EIO, "The bucket does not exist", url) from None
        except CkptdError as error:
            number = errno.EACCES if is_denied(error) else errno.EIO
            raise OSError(number, _why(error), url) from None

    def all_below(self, prefix: str) -> Iterator[Item]:
        with self._asking(prefix) as store:
            for batch in store.list(prefix or None):
                yield from batch

    def just_below(self, prefix: str) -> tuple[list[Item], list[str]]:
        """List the objects and the prefixes that lie directly below a prefix."""
        with self._asking(prefix) as store:
            found = store.list_with_delimiter(prefix or None)
        return found["objects"], found["common_prefixes"]

    def range_of(self, key: str, tag: str | None, start: int, end: int) -> memoryview | None:
        """Read a range of an object. Returns None if that has gone, or has another tag now."""
        options = {"range": (start, end)} | ({"if_match": tag} if tag else {})
        with (
            self._asking(key) as store,
            contextlib.suppress(FileNotFoundError, exceptions.PreconditionError),
        ):
            answer = store.get(key, options=options)
            tags = {each.strip('"') for each in (tag, answer.meta["e_tag"]) if each}
            if len(tags) < 2 and answer.range == (start, end):  # not every server heeds If-Match
                return memoryview(answer.bytes())
        return None
