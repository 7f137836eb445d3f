"""Bounds on what is parsed. Each lies well above real use; docs/formats.md lists them."""

from ckptd.formats.description import Refusal
from ckptd.types.findings import finding

PICKLE_BYTES = 512 << 20
OBJECT_BYTES = 1280 << 20  # the memory for one pickle and its objects, as estimated
# So much more for each record in its zip, since that is a tensor that is really there.
OBJECT_BYTES_PER_RECORD = 5 << 10
ZIP_DIRECTORY_BYTES = 512 << 20
TENSORS = 4_000_000
INDEX_BYTES = 512 << 20
DCP_METADATA_BYTES = 16 << 30  # a slice takes 120 to 200
FILES = 1_000_000
NESTING = 10_000
NAME_CHARS = 65_536
DIMENSIONS = 1_024


def enforce(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise exceeded(what, amount, limit)


def exceeded(what: str, amount: int, limit: int) -> Refusal:
    message = f"{what} is at least {amount:,}, and ckptd reads at most {limit:,}."
    return Refusal(finding("limit_exceeded", message))
