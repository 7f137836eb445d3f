"""Reading tokens and keys from files. No error shows what a file holds."""

import os
import re

from ckptd.types.errors import CkptdError, reason

_LARGEST_BYTES = 1 << 20
_TOKEN = re.compile(rb"[!-~]{1,4096}")


def read(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_LARGEST_BYTES)
    except (OSError, ValueError) as error:
        # The path is left out where it leads nowhere, as it may be the secret itself.
        where = f" {path}" if os.path.lexists(path) else ""
        raise CkptdError(f"Cannot read the {what} file{where}: {reason(error)}.") from None


def read_token(path: str | os.PathLike[str]) -> str:
    token = read(path, "token").removeprefix(b"\xef\xbb\xbf").strip()
    if not _TOKEN.fullmatch(token):
        raise CkptdError(f"{path} must hold one token, of printable ASCII with no spaces.")
    return token.decode()
