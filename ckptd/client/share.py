"""Fetching only some of a directory's files: one node's, or some ranks'."""

from collections.abc import Collection
from pathlib import Path

from ckptd.client import fetch, rank_files
from ckptd.client.client import Client
from ckptd.client.versions import Version
from ckptd.types.errors import CkptdError
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import wire


def fetch_share(
    client: Client, ref: str, dest: str, ranks: Collection[int], *, force: bool = False
) -> Path:
    """Fetch the files of these ranks; with none, those that the daemon's node had."""

    def put(version: Version) -> Path:
        if not version.manifest.is_directory:
            raise CkptdError(f"{version.report.name} is one file, so it has no shares.")
        paths = [file.path for file in version.manifest.files]
        wanted = rank_files.select(paths, ranks) if ranks else _own(client, version) or paths
        return fetch.fetch(version, dest, progress=True, sync=True, only=wanted, force=force)

    return client._with_version(ref, put, chunks=True)


def files_and_own(client: Client, ref: str) -> tuple[list[str], list[str]]:
    """List a version's files, and those of them that the daemon's node had."""

    def both(version: Version) -> tuple[list[str], list[str]]:
        paths = [file.path for file in version.manifest.files]
        return paths, _own(client, version) or paths

    return client._with_version(ref, both, chunks=True)


def _own(client: Client, version: Version) -> list[str]:
    """Ask which files the daemon's node had. Returns none if it had them all."""
    request = pb.OwnRequest(version=version.report.version)
    (answer,) = client._ask("/ckptd.v1.Shares/Own", request, pb.OwnResponse)
    if not (answer.paths or answer.has_all):
        raise CkptdError(f"This node had no share of {version.report.name}. Use --rank.")
    return list(map(wire.unescape, answer.paths))
