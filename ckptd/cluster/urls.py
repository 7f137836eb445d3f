"""`check` and `latest` on an object store."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from ckptd.client import writing
from ckptd.cluster.bucket import OWN, Bucket, path_of
from ckptd.cluster.holdings import Holding
from ckptd.store import refs
from ckptd.store.catalog import Catalog
from ckptd.store.marks import Mark
from ckptd.store.reading import Rotten
from ckptd.store.record import Record
from ckptd.types.errors import BadCheckpoint, CkptdError
from ckptd.types.findings import finding
from ckptd.types.report import Report, Status
from ckptd.types.text import human_size
from ckptd.verify.offline import Checker

_DAMAGED = "The object was changed or removed after its upload. Use another version."


def _find_top(url: str) -> tuple[Bucket, str] | None:
    """The place that a daemon uploads to, at or above a URL, and the path below it."""
    Bucket(url, create=False)  # refuses what is not a URL of an object store
    steps = url.rstrip("/").split("/")
    for count in range(len(steps), 3 if url.startswith("file:") else 2, -1):
        top = "/".join(steps[:count])
        exists = not top.startswith("file:") or Path(urlsplit(top).path).is_dir()
        if exists and (bucket := Bucket(top, create=False)).is_ckptds():
            return bucket, "/".join(steps[count:])
    return None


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


def latest(url: str, note: Callable[[str], None]) -> str | None:
    """The objects are counted and measured, not read."""
    if (found := _find_top(url)) is None:
        if not url.startswith("file:"):
            Bucket(url).listing(OWN)  # a bucket that does not exist is an error, not a fresh start
        return None
    bucket, catalog = found[0], _catalog(found[0])
    if not refs.matching(catalog, ref := _as_ref(catalog, found[1]))[0]:
        return None
    for record in refs.choices(catalog, ref):
        try:
            bucket.require_files(record, bucket.manifest_of(record))
        except Rotten as rot:
            note(f"Passing over {record.name}: {rot}.")
        else:
            return f"{bucket.url}/{path_of(record)}"
    raise BadCheckpoint(f"No checkpoint in {url} is whole.")


def check(url: str, checker: Checker, judge: Callable[[str], Iterator[Report]]) -> Iterator[Report]:
    """Each checkpoint is downloaded to a temporary directory. `judge` takes a path."""
    records: list[Record] = []
    if found := _find_top(url):
        catalog = _catalog(found[0])
        records = refs.matching(catalog, _as_ref(catalog, found[1]))[0]
        yield from (_check_upload(found[0], record, checker) for record in reversed(records))
    if not records:
        yield from _check_plain(url, judge)


def _check_upload(bucket: Bucket, record: Record, checker: Checker) -> Report:
    url = f"{bucket.url}/{path_of(record)}"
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


def _check_plain(url: str, judge: Callable[[str], Iterator[Report]]) -> Iterator[Report]:
    if url.startswith("file:"):
        yield from judge(urlsplit(url).path)
        return
    parts = urlsplit(url)
    bucket, path = Bucket(f"{parts.scheme}://{parts.netloc}"), parts.path.strip("/")
    sizes = {key: item["size"] for key, item in bucket.listing(path or None).items()}
    if path and not sizes and (size_bytes := bucket.size_of(path)) is not None:
        sizes = {path: size_bytes}
    with tempfile.TemporaryDirectory(prefix="ckptd-") as scratch:
        _require_room(scratch, sum(sizes.values()))
        for key, size_bytes in sizes.items():
            if ".." not in key.split("/") and not any(
                k.startswith(f"{key}/") for k in sizes if not size_bytes
            ):
                (target := Path(scratch, key.lstrip("/"))).parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    file.writelines(bucket.blocks(key, size_bytes))
        for report in judge(str(Path(scratch, path))) if sizes else ():
            yield replace(report, path=bucket.url + (report.path or "").removeprefix(scratch))


def _require_room(scratch: str, size_bytes: int) -> None:
    if size_bytes > (free := shutil.disk_usage(scratch).free):
        raise CkptdError(
            f"Checking it needs {human_size(size_bytes)} in {tempfile.gettempdir()}, which has "
            f"{human_size(free)} free. Name less, or set TMPDIR."
        )
