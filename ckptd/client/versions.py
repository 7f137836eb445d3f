"""What a daemon says of a version: its files, who holds it, and the object in it."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, TypeVar

from ckptd.client.connection import Closed, Connection, Connections, Rotted
from ckptd.types.errors import CkptdError, Denied, NoMatch, Unavailable
from ckptd.types.manifest import CHUNK_BYTES, Manifest
from ckptd.types.report import Report
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire

if TYPE_CHECKING:
    from ckptd.objects.outline import Outline

INTERRUPTIONS = KeyboardInterrupt, SystemExit, Unavailable, Closed
_ATTEMPTS = 3
_RELEASE_SECONDS = 1
_T = TypeVar("_T")


@dataclass
class Version:
    """One resolved version, and the daemons to read it from."""

    report: Report
    manifest: Manifest
    local_path: str  # empty unless the mirror may be read there
    holders: list[Connection]
    fallbacks: list[Connection]  # daemons that can get it, but do not hold it
    resolver: Connection | None = None  # it grants a lease too, since it may come to hold it
    # The daemon whose own mirror the manifest is of. The fast sums do only for its bytes.
    lister: Connection | None = None


def with_version(
    connections: Connections, ref: str, use: Callable[[Version], _T], *, local: bool, chunks: bool
) -> _T:
    """Resolve a ref, call `use` with its version, and release the lease on that.

    If the mirror turns out to have rotted, the ref is resolved again.
    """
    request = pb.ResolveRequest(ref=wire.escape(ref), omit_tensors=True, omit_chunks=not chunks)
    request.reader, rot = uuid.uuid4().hex, None
    for _ in range(_ATTEMPTS):
        try:
            version = connections.ask(lambda daemon: _resolve(connections, daemon, request))
            if not local:
                version.local_path = ""
            with _leased(version, request.reader):
                return use(version)
        except Rotted as error:
            rot = error
        except NoMatch:
            if rot is None:
                raise
            break
    raise CkptdError(str(rot))


@contextlib.contextmanager
def _leased(version: Version, reader: str) -> Iterator[None]:
    """Release the lease afterwards, unless the work was interrupted and can go on later."""
    daemons = dict.fromkeys(filter(None, [*version.holders, version.resolver]))
    try:
        yield
    except INTERRUPTIONS:
        daemons.clear()
        raise
    finally:
        request = pb.ReleaseRequest(version=version.report.version, reader=reader)
        for daemon in daemons:
            with contextlib.suppress(CkptdError):  # the lease then runs out by itself
                daemon.all("Release", request, pb.ReleaseResponse, _RELEASE_SECONDS)


def ask_for(daemon: Connection, request: pb.ResolveRequest) -> tuple[pb.ResolveResponse, Manifest]:
    """Make a `Resolve` call. Returns its first page, and the checked manifest of all pages."""
    pages, manifest = daemon.all("Resolve", request, pb.ResolveResponse), Manifest()
    for page in pages:
        wire.append_page(manifest, page)
    require_sound(manifest, has_chunks=not request.omit_chunks)
    if any(p.files_blake3 not in (b"", wire.files_digest(manifest.files)) for p in pages):
        raise CkptdError("The list of files was garbled in transit. Try again.")
    daemon.offer_bulk(pages[0].grpc_port, pages[0].bulk_port)
    return pages[0], manifest


def _resolve(connections: Connections, daemon: Connection, request: pb.ResolveRequest) -> Version:
    first, manifest = ask_for(daemon, request)
    holders = [connections.to(server) for server in first.holders]
    local_path = wire.unescape(first.local_path)
    if local_path or not holders:
        holders.insert(0, daemon)
    fallbacks = [other for other in connections.in_turn() if other not in holders]
    report = wire.decode_report(first.report)
    lister = daemon if first.has_files else None
    return Version(report, manifest, local_path, holders, fallbacks, daemon, lister)


def require_sound(manifest: Manifest, *, has_chunks: bool = True) -> None:
    """Raise unless the paths stay within the target, and the chunks tile the files."""
    for file in manifest.files:
        path = PurePosixPath(file.path)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in file.path:
            raise CkptdError(f"The manifest has a path that leaves the target: {file.path}")
    ends = [0] * len(manifest.files)
    for file_index, offset, size_bytes, _, _ in manifest.chunks:
        if (
            file_index >= len(ends)
            or offset != ends[file_index]
            or not 0 < size_bytes <= CHUNK_BYTES
        ):
            raise CkptdError("The manifest has chunks that do not tile its files.")
        ends[file_index] += size_bytes
    if not ends or (has_chunks and ends != [file.size_bytes for file in manifest.files]):
        raise CkptdError("The manifest is incomplete.")


def outline_of(version: Version, select: str | None) -> "Outline":
    """Ask for the outline of the selected part, from the first daemon that can give it."""
    from ckptd.objects import outline

    request = pb.SelectRequest(version=version.report.version, select=wire.escape(select or ""))
    daemons = [*version.holders, *version.fallbacks]
    failure = None
    for daemon in daemons * max(1, _ATTEMPTS // len(daemons)):
        try:
            parts = daemon.all("Select", request, pb.SelectResponse)
            found = outline.decode(b"".join(response.part for response in parts))
            if daemon is not version.lister:
                found.chunks = [chunk._replace(fast_sum=b"") for chunk in found.chunks]
            return found
        except ValueError as error:
            failure = CkptdError(f"The daemon's outline cannot be read: {error}.")
        except (Denied, Rotted):
            raise
        except CkptdError as error:
            failure = failure or error
    raise failure or AssertionError
