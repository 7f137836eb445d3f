"""Paths that may be URLs of an object store, whose `//` would not survive `os.path`."""

import os
import posixpath
import re
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"[a-z0-9]+://")


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def split(url: str) -> tuple[str, str]:
    """The URL of the bucket, and the key or prefix in it."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", posixpath.normpath("/" + key.lstrip("/"))[1:]


def absolute(path: str) -> str:
    if not is_url(path):
        return os.path.abspath(path)
    bucket, key = split(path)
    return f"{bucket}/{key}" if key else bucket


def local(path: str | os.PathLike[str]) -> str:
    """Make a user's path absolute, so that it holds when the process changes its directory."""
    return os.path.abspath(os.path.expanduser(path))


def real(path: str) -> str:
    return absolute(path) if is_url(path) else os.path.realpath(path)


def is_absolute(path: str) -> bool:
    return is_url(path) or os.path.isabs(path)


def without_file_scheme(path: str) -> str:
    """Turn a `file://` URL into a path, and leave anything else as it is."""
    return unquote(urlsplit(path).path) if path.startswith("file://") else path


def below(top: str, path: str) -> str | None:
    """Where a path leads, relative to a directory: "" for that itself, and None if outside it."""
    top, path = os.path.join(real(top), ""), os.path.join(real(path), "")
    return path[len(top) : -1] if path.startswith(top) else None
