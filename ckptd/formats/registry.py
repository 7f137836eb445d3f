"""Recognising a file by its content and handing it to its format."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ckptd.formats import (
    foreign,
    nemo_tar,
    safetensors,
    sb3_zip,
    torch7,
    torch_legacy,
    torch_tar,
    torch_zip,
    zip_read,
)
from ckptd.formats.description import Description, Refusal, damage, truncated
from ckptd.formats.reader import Reader
from ckptd.types.errors import CkptdError
from ckptd.types.findings import finding
from ckptd.types.manifest import CHUNK_BYTES

HEAD_BYTES = 2048


class Format(NamedTuple):
    """How one kind of file is recognised and read."""

    name: str
    matches: Callable[[bytes], bool]  # given the first HEAD_BYTES
    describe: Callable[[Reader, str], Description]  # given the file's name too
    announces: Callable[[bytes], bool] | None = None  # stricter, where `matches` is too wide
    suffix: str = ""  # that the name must have, where the first bytes cannot tell


def _describe_member(reader: Reader, file_name: str) -> Description:
    """Describe a file in an archive, whose loader hands it to `torch.load`."""
    head = reader.read(0, HEAD_BYTES)
    for format in (torch_zip, torch_legacy):
        if format.matches(head):
            description: Description = format.describe(reader, file_name)
            return description
    raise _explain_unknown(reader, head, file_name)


FORMATS = [
    Format("nemo", nemo_tar.matches, partial(nemo_tar.describe, _describe_member), suffix=".nemo"),
    Format("sb3-zip", sb3_zip.matches, partial(sb3_zip.describe, _describe_member)),
    Format("torch-zip", torch_zip.matches, torch_zip.describe, torch_zip.announces),
    Format("torch-legacy", torch_legacy.matches, torch_legacy.describe),
    Format("safetensors", safetensors.matches, safetensors.describe),
    Format("torch-tar", torch_tar.matches, torch_tar.describe),
    Format("torch7", torch7.matches, torch7.describe, torch7.announces),
]

_MAGICS = (zip_read.LOCAL_MAGIC, *torch_legacy.MAGICS, *torch_tar.MAGICS, *torch7.MAGICS)
_TORCH_SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin")


def looks_like_checkpoint(head: bytes, file_name: str = "") -> bool:
    return foreign.is_pointer_to_weights(head, file_name) or any(
        (format.announces or format.matches)(head) for format in _formats_for(file_name)
    )


def _formats_for(file_name: str) -> list[Format]:
    return [format for format in FORMATS if file_name.lower().endswith(format.suffix)]


def describe(reader: Reader, file_name: str, *, swap: bool = False) -> Description:
    """Read a file's structure, or raise `Refusal` or `OtherFormat`.

    With `swap`, the file is taken to be big-endian, and its plan makes it little-endian.
    """
    head = reader.read(0, HEAD_BYTES)
    format = next((format for format in _formats_for(file_name) if format.matches(head)), None)
    try:
        if format is None:
            raise _explain_unknown(reader, head, file_name)
        if swap and format.name != "torch-zip":
            raise CkptdError(f"{file_name} is {format.name}, which needs no --byteorder.")
        description = (
            torch_zip.describe(reader, file_name, swap=True)
            if swap
            else format.describe(reader, file_name)
        )
    except Refusal as error:
        refusal = _blame_line_endings(reader, error)
        refusal.format = refusal.format or (format.name if format else None)
        raise refusal from None
    description.format = description.format or format.name

    if not description.checksummed:
        description.findings.append(finding("no_checksum", "This file stores no checksums."))
    wrong_suffixes = _TORCH_SUFFIXES if format.name == "safetensors" else (".safetensors",)
    if file_name.lower().endswith(wrong_suffixes):
        message = f"The name suggests another format, but the content is {description.format}."
        description.findings.append(finding("extension_mismatch", message))
    return description


def _explain_unknown(reader: Reader, head: bytes, file_name: str) -> Exception:
    for magic in _MAGICS:
        if (
            head
            and magic.startswith(head)
            and (foreign.is_checkpoint_name(file_name) or magic not in torch7.MAGICS)
        ):
            return truncated(len(head), len(magic), "in its first bytes", exact=False)
    if torch_legacy.matches(head.replace(b"\r\n", b"\n")):
        return damage("malformed", "The file's magic number is not torch's.", offset=0)
    return foreign.explain(reader, head, file_name)


def _blame_line_endings(reader: Reader, refusal: Refusal) -> Refusal:
    """Replace a refusal with one about line endings, if those were converted.

    In binary data, a CR before every LF does not come about by chance.
    """
    if refusal.finding.code not in ("malformed", "truncated", "missing_data"):
        return refusal
    data = reader.read(0, CHUNK_BYTES)
    if not 2 <= data.count(b"\n") == data.count(b"\r\n"):
        return refusal
    return damage(
        "malformed",
        "Every LF byte in the file has had a CR put before it.",
        offset=data.index(b"\r\n"),
        hint="Its line endings were converted, by Git or a text-mode transfer. "
        "Copy it again in binary mode.",
    )
