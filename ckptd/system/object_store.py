"""S3, GCS, Azure or a directory, through obstore. Every method blocks."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import obstore
from obstore import exceptions

from ckptd.system import aws_profile, azure, durable, google_account
from ckptd.types.errors import CkptdError
from ckptd.types.text import masked, shorten

PART_BYTES, _MOST_PARTS = 8 << 20, 9000  # S3 takes 10,000 parts
_SCHEMES = ("s3", "gs", "az")
Item = dict[str, Any]  # the library's description of an object

_REQUEST = re.compile(r".* in [0-9.]+.?s(, after \d+ retries.*?)? +- ")  # differs at each failure
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
}
_NAMES_AN_ENDPOINT = re.compile(r"(AWS|AZURE|GOOGLE)_.*(ENDPOINT|BASE_URL)")
_ENDPOINT = re.compile(
    r"(?ai)https?://([\w.~%!$&'()*+,;=:@-]*@)?"
    r"([\w.-]+|\[[\da-f:.]+\])(:(?P<port>\d*))?(/[\w.~%!$&'()*+,;=:/-]*)?"
)


class RemoteError(CkptdError):
    """The object store failed or refused."""


def _in_brief(error: BaseException) -> str:
    """Return an error's text on one line, with the service's code in place of its XML."""
    text = masked(str(error)).partition("\n\nDebug source")[0].replace("\n", " ")
    code = re.search(r"<Code>(\w+)</Code>", text)
    return f"{text.partition('<')[0].strip(': ')}, {code[1]}" if code else text


def _require_endpoint(source: str, url: str | None) -> None:
    """obstore panics at a URL that it cannot parse. It is not shown, as it may hold a password."""
    if url and not ((found := _ENDPOINT.fullmatch(url)) and int(found["port"] or 0) < 1 << 16):
        raise RemoteError(
            f"{source} is not a URL like https://HOST:PORT. A password in it must be %-encoded."
        )


class ObjectStore:
    """The objects below one URL. Any thread may call it."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise CkptdError(f"That is not the URL of an object store: {error}.") from None
        if parts.username or parts.password or parts.query:
            raise CkptdError(
                "Credentials for an object store go in its usual variables, not its URL."
            )
        is_directory = parts.scheme == "file" and parts.path and parts.netloc in ("", "localhost")
        if not (is_directory or (parts.scheme in _SCHEMES and parts.netloc)):
            raise CkptdError(
                f"'{url}' is not like s3://bucket/prefix, gs://, az:// or file:///dir."
            )
        self.url = url.rstrip("/")
        self._options: dict[str, Any] = {"mkdir": create, "automatic_cleanup": True}
        if parts.scheme != "file":
            endpoints = (v for k, v in os.environ.items() if _NAMES_AN_ENDPOINT.match(k))
            self._options = {
                "client_options": {
                    "allow_http": any(value.startswith("http://") for value in endpoints),
                    "timeout": timedelta(seconds=120),  # it covers a part's body too
                },
                "retry_config": {
                    "max_retries": 10,  # as the library has it; S3 answers 503 while it scales up
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.1),
                        "max_backoff": timedelta(seconds=4),
                        "base": 2,
                    },
                    "retry_timeout": timedelta(seconds=20),
                },
            }
        self._opened: Any = None

    def _open(self) -> Any:
        options = self._options
        if options.get("mkdir"):  # it will hold copies of saves
            Path(unquote(urlsplit(self.url).path)).mkdir(0o700, parents=True, exist_ok=True)
        source = "The AWS profile's endpoint_url"
        if self.url.startswith("s3:") and aws_profile.applies():
            options = options | aws_profile.store_options()
        elif self.url.startswith("gs:"):
            options = options | google_account.store_options()
        elif self.url.startswith("az:"):
            options = options | azure.store_options()
            source = f"The endpoint in {azure.CONNECTION_STRING} or AZURE_STORAGE_SERVICE_ENDPOINT"
        if options.get("endpoint", "").startswith("http://") or options.get("use_emulator"):
            options["client_options"] = options["client_options"] | {"allow_http": True}
        _require_endpoint(source, options.get("endpoint"))
        for name in _ENDPOINT_VARIABLES.get(urlsplit(self.url).scheme, ()):
            _require_endpoint(name, os.environ.get(name))
        return obstore.store.from_url(quote(self.url, "/:@%"), **options)

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        try:
            self._opened = self._opened or self._open()
            yield self._opened
        except (FileNotFoundError, CkptdError):
            raise
        except (obstore.exceptions.BaseError, OSError, ValueError) as error:
            raise RemoteError(f"Cannot use {self.url}: {shorten(_in_brief(error), 600)}") from None

    def get(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            return bytes(store.get(path).bytes())
        return None

    def size_of(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            return int(store.head(path)["size"])
        return None

    def read(self, path: str, start: int, end: int) -> memoryview:
        with self._store() as store:
            return memoryview(store.get_range(path, start=start, end=end))

    def listing(self, prefix: str | None) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            return {item["path"]: item for batch in store.list(prefix) for item in batch}
        return {}

    def put(self, path: str, data: bytes | Iterator[bytes], size_bytes: int = 0) -> None:
        part_bytes = max(PART_BYTES, size_bytes // _MOST_PARTS)
        try:
            with self._store() as store:
                store.put(path, data, chunk_size=part_bytes, max_concurrency=4)
        except FileNotFoundError:
            raise RemoteError(f"Cannot write to {self.url}: the bucket does not exist.") from None
        if self.url.startswith("file:"):  # obstore does not sync
            with contextlib.suppress(OSError):
                durable.sync_file(Path(self._opened.prefix, path))
                for directory in Path(path).parents:
                    durable.sync_directory(Path(self._opened.prefix, directory))

    def put_new(self, path: str, data: bytes) -> bool:
        """Write an object, or return False if it exists.

        Where the service takes no conditional write, two callers at one moment may both succeed.
        """
        with contextlib.suppress(RemoteError, FileNotFoundError), self._store() as store:
            try:
                store.put(path, data, mode="create")
            except exceptions.AlreadyExistsError:
                return False
        if (found := self.get(path)) not in (None, data):
            return False
        if found is None or self.url.startswith("file:"):  # only `put` syncs
            self.put(path, data)
        return True

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), self._store() as store:
                store.delete(path)


def is_denied(error: CkptdError) -> bool:
    """Whether the object store refused access.

    The library has a class for a denied read, but not for a denied listing.
    """
    cause = error.__context__
    return isinstance(cause, exceptions.PermissionDeniedError) or "403 Forbidden" in str(cause)


def _why(error: CkptdError) -> str:
    """Describe a failure without its request's id or duration, so that a repeat reads the same."""
    return _REQUEST.sub("", _in_brief(error.__context__ or error))[:300].rstrip(". ")


class ObjectSource(ObjectStore):
    """The three requests that are made of a bucket that trainers write to. None of them writes.

    Each raises OSError, as a file system's would.
    """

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
