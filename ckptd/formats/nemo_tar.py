"""The `.nemo` that NeMo saves: a tar, in older versions gzipped, of a config and torch files."""

import copy
import posixpath
import tarfile
from dataclasses import replace
from tarfile import BLOCKSIZE, TarInfo
from typing import Any

from ckptd.formats import limits, nested
from ckptd.formats.description import (
    Copy,
    Description,
    OtherFormat,
    Plan,
    damage,
    plan_bytes,
    spliced,
    truncated,
)
from ckptd.formats.inflated import GZIP_MAGIC, Inflated
from ckptd.formats.reader import Reader

WEIGHTS = "model_weights.ckpt"  # under model parallelism, there is one in each rank's folder

_CONFIG = "model_config.yaml"
_END = bytes(2 * BLOCKSIZE)
_LONGEST_HEADER_BYTES = 1 << 20


def matches(head: bytes) -> bool:
    """Whether it starts as a tar or a gzip does. The file's name has to tell the rest.

    The first member of NeMo's tar is the folder `.`.
    """
    return head.startswith((GZIP_MAGIC, b"./")) or head[257:262] == b"ustar"


def describe(describe_member: nested.Describe, reader: Reader, file_name: str) -> Description:
    if reader.read(0, 2) != GZIP_MAGIC:
        return _describe_tar(describe_member, reader)
    unpacked = Inflated(reader, is_gzip=True)
    whole = _describe_tar(describe_member, unpacked)
    return replace(whole, unpacked=unpacked, checksummed=True)


def _describe_tar(describe_member: nested.Describe, reader: Reader) -> Description:
    files = {posixpath.normpath(info.name): info for info in _members(reader) if info.isreg()}
    weights = {name: info for name, info in files.items() if posixpath.basename(name) == WEIGHTS}
    if not weights and any(name.startswith(("model_weights/", "weights/")) for name in files):
        raise OtherFormat("nemo", "a .nemo archive of sharded weights")
    if any(info.issparse() for info in weights.values()):
        raise OtherFormat("nemo", "a .nemo archive that was packed again with sparse files")
    for due in (WEIGHTS, _CONFIG):
        if not any(posixpath.basename(name) == due for name in files):
            raise damage("missing_data", f"The tar was closed properly, but '{due}' is absent.")
    inners = {
        info: nested.inner(describe_member, reader, name, info.offset_data, info.size)
        for name, info in sorted(weights.items(), key=lambda item: item[1].offset)
    }

    def plan() -> Plan:
        edits = []
        for info, inner in inners.items():
            if (own := inner.plan()) != [Copy(info.offset_data, info.size)]:
                size, end = plan_bytes(own), info.offset_data + info.size + -info.size % BLOCKSIZE
                rewritten: Plan = [_header(info, size), *own, bytes(-size % BLOCKSIZE)]
                edits.append((info.offset, end, rewritten))
        return spliced(reader.size_bytes, edits)

    return nested.joined(list(inners.values()), plan)


def _header(info: TarInfo, size_bytes: int) -> bytes:
    resized = copy.copy(info)
    resized.size, resized.pax_headers = size_bytes, {}
    return resized.tobuf(tarfile.PAX_FORMAT, "utf-8")


class _File:
    """As much of a file as `tarfile` needs to list one. `reach` is how far it asked to read."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._at = self.reach = 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int) -> None:
        self._at = offset

    def read(self, size_bytes: int) -> bytes:
        if not 0 <= size_bytes <= _LONGEST_HEADER_BYTES or self._at < 0:
            raise ValueError("no header is so long")
        self.reach = self._at + size_bytes
        data = self._reader.read(self._at, size_bytes)
        self._at += len(data)
        return data


def _members(reader: Reader) -> list[TarInfo]:
    """List the tar's members, and refuse it unless it ends properly.

    `tarfile` stops in silence at a header that is cut or damaged.
    """
    file: Any = _File(reader)
    members: list[TarInfo] = []
    end, size = 0, reader.size_bytes
    try:
        with tarfile.TarFile(fileobj=file, encoding="utf-8") as archive:
            for info in archive:
                if info.size < 0 or info.offset < end:
                    break
                members.append(info)
                end = archive.offset
                limits.enforce("The number of files", len(members), limits.FILES)
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
        pass
    if reader.read(end, len(_END)) == _END:
        return members
    if end > size:
        raise truncated(size, end + len(_END), f"in {members[-1].name!r}", exact=False)
    if (due := max(file.reach, end + len(_END))) > size:
        raise truncated(size, due, "before the tar's end mark", exact=False)
    raise damage("malformed", f"The tar has a damaged header at byte {end:,}.", offset=end)
