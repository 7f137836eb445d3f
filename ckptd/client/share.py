"""Fetching only some of a directory's files: one node's, or some ranks'."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from ckptd.client import fetch, rank_files, writing
from ckptd.client.client import Client
from ckptd.client.versions import Version
from ckptd.system.durable import swap_into_place, sync_tree
from ckptd.types.errors import CkptdError
from ckptd.types.manifest import Manifest
from ckptd.v1 import ckptd_pb2 as pb


def fetch_share(client: Client, ref: str, dest: str, ranks: Collection[int]) -> Path:
    """Without ranks, the files that the node of the client's daemon had."""

    def put(version: Version) -> Path:
        if not version.manifest.is_directory:
            raise CkptdError(f"{version.report.name} is one file, so it has no shares.")
        paths = [file.path for file in version.manifest.files]
        return _put(
            version, rank_files.select(paths, ranks) if ranks else own(version) or paths, dest
        )

    def own(version: Version) -> list[str] | None:
        """None if it had them all."""
        request = pb.SharesRequest(json=json.dumps(version.report.version).encode())
        answers = client._ask("/ckptd.v1.Shares/Own", request, pb.SharesResponse)
        paths: list[str] | None = json.loads(b"".join(answer.part for answer in answers))
        if paths == []:
            raise CkptdError(f"This node had no share of {version.report.name}. Use --rank.")
        return paths

    return client._with_version(ref, put, chunks=True)


def _put(version: Version, paths: Collection[str], dest: str) -> Path:
    """Whole and verified, or not at all. It replaces any of the version's files at `dest`."""
    manifest, paths = version.manifest, set(paths)
    names = {file.path for file in manifest.files}
    chunks = [chunk for chunk in manifest.chunks if manifest.files[chunk.file].path in paths]
    with fetch.as_plain_error(dest):
        fetch.require_replaceable(target := fetch.directory_target(dest), names)
        bar = writing.progress_bar(version, chunks, True)
        with fetch.part_directory(target) as part, bar as advance:
            writing.fill(part, version, chunks, advance, to_sync=True)
            _keep_only(part, paths)
            writing.seal(part, Manifest([file for file in manifest.files if file.path in paths]))
            fetch.require_replaceable(target, names)
            fetch.sign(part)
            sync_tree(part)
            swap_into_place(part, target)
    return target


def _keep_only(top: Path, paths: Collection[str]) -> None:
    for path in sorted(top.rglob("*"), reverse=True):  # a directory comes after what it holds
        if not path.is_dir() and str(path.relative_to(top)) not in paths:
            path.unlink()
        elif path.is_dir() and not os.listdir(path):
            path.rmdir()
