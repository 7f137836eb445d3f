"""What --remote has uploaded to a URL, and `check` on a URL."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from ckptd.client import writing
from ckptd.cluster.bucket import Bucket, path_of
from ckptd.cluster.holdings import Holding
from ckptd.store import refs
from ckptd.store.catalog import Catalog
from ckptd.store.marks import Mark
from ckptd.store.reading import Rotten
from ckptd.store.record import Record
from ckptd.system import places
from ckptd.system.object_store import RemoteError, is_denied
from ckptd.types.errors import CkptdError
from ckptd.types.findings import finding
from ckptd.types.report import Report, Status
from ckptd.types.text import human_size
from ckptd.verify.offline import Checker

_DAMAGED = "The object was changed or removed after its upload. Use another version."


def uploads_at(url: str) -> tuple[Bucket, Catalog, str] | None:
    """The place that a daemon uploads to at or above a URL, its catalog, and the URL as a ref."""
    Bucket(url, create=False)  # refuses what is not a URL of an object store
    steps = url.rstrip("/").split("/")
    for count in range(len(steps), 3 if url.startswith("file:") else 2, -1):
        top = "/".join(steps[:count])
        exists = not top.startswith("file:") or Path(urlsplit(top).path).is_dir()
        if exists and _is_ckptds(bucket := Bucket(top, create=False)):
            catalog = _catalog(bucket)
            return bucket, catalog, _as_ref(catalog, "/".join(steps[count:]))
    return None


def _is_ckptds(bucket: Bucket) -> bool:
    try:
        return bucket.is_ckptds()
    except RemoteError as error:
        if is_denied(error):  # a policy may allow no more than the trainer's prefix
            return False
        raise


def _catalog(bucket: Bucket) -> Catalog:
    catalog = Catalog()
    for item in bucket.index({}).values():
        if isinstance(item, Mark):
            catalog.take_mark(item)
        elif isinstance(item, Holding):
            catalog.add(item.record)
    return catalog


def _as_ref(catalog: Catalog, path: str) -> str:
    """A path that `latest` printed means that version."""
    records = (record for name in catalog.by_name for record in catalog.by_name[name])
    exact = (r for r in records if path in (path_of(r), path_of(r, "-").removesuffix("/-")))
    return next((f"{record.name}@{record.version}" for record in exact), path or "*")


def check(url: str, checker: Checker, judge: Callable[[str], Iterator[Report]]) -> Iterator[Report]:
    """Each upload is downloaded to a temporary directory. `judge` takes any other place."""
    records: list[Record] = []
    if found := uploads_at(url):
        bucket, catalog, ref = found
        records = refs.matching(catalog, ref)[0]
        yield from (_check_upload(bucket, record, checker) for record in reversed(records))
    if not records:
        yield from judge(places.without_file_scheme(url))


def _check_upload(bucket: Bucket, record: Record, checker: Checker) -> Report:
    url = bucket.url_of(record)
    with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
        top = Path(scratch, "files")
        try:
            manifest = bucket.manifest_of(record)
            _require_room(scratch, sum(file.size_bytes for file in manifest.files))
            bucket.download(record, manifest, writing.writer(top, manifest, lambda chunk: None))
        except Rotten as rot:
            cause = finding(
                "checksum_mismatch", f"It is not as it was uploaded: {rot}.", hint=_DAMAGED
            )
            return replace(
                record.report, name=None, path=url, status=Status.INVALID, findings=[cause]
            )
        path = top if manifest.is_directory else top / manifest.files[0].path
        return replace(checker.judge(str(path), copy_of=record.name).report, path=url)


def _require_room(scratch: str, size_bytes: int) -> None:
    if size_bytes > (free := shutil.disk_usage(scratch).free):
        raise CkptdError(
            f"Checking it needs {human_size(size_bytes)} in {tempfile.gettempdir()}, which has "
            f"{human_size(free)} free. Name less, or set TMPDIR."
        )
