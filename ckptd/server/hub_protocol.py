"""What the Hub's clients expect of any answer, be it from a mirror or relayed."""

import re

from aiohttp import web

from ckptd.types.text import printable, shorten

# From 0.31, huggingface_hub will not start a download if `HEAD` gave a greater size.
CLIENT_LIMIT_BYTES = 50_000_000_000
_LIMITED_FROM, _NEEDS_NO_SIZE_FROM = (0, 31), (2, 0)


def refusal(kind: type[web.HTTPError], message: str, **headers: str) -> web.HTTPError:
    """Make an HTTP error with its message in `X-Error-Message` too.

    The clients show the header, since an answer to `HEAD` has no body.
    """
    line = shorten(printable(message), 500).encode("ascii", "backslashreplace").decode()
    return kind(text=f"{line}\n", headers={"X-Error-Message": line, **headers})


def not_found(code: str, message: str, version: str = "") -> web.HTTPError:
    """Make a 404, whose code picks the exception that a client raises.

    With a version, the client caches the absence.
    """
    headers = {"X-Error-Code": code} | ({"X-Repo-Commit": version} if version else {})
    return refusal(web.HTTPNotFound, message, **headers)


def size_for_head(request: web.Request, size_bytes: int) -> int | None:
    """Return the size to state in an answer to `HEAD`, or None to state none.

    A client that would balk at the size is left to learn it from the `GET`. If it cannot, the
    request is refused.
    """
    agent = re.search(r"\bhf_hub/(\d{1,4})\.(\d{1,4})", request.headers.get("User-Agent", ""))
    release = (int(agent[1]), int(agent[2])) if agent else (0, 0)
    if size_bytes <= CLIENT_LIMIT_BYTES or release < _LIMITED_FROM:
        return size_bytes
    if release >= _NEEDS_NO_SIZE_FROM:
        return None
    raise not_found(  # the client would report any other status as a network fault
        "EntryNotFound",
        f"This file has {size_bytes:,} bytes, and this release of huggingface_hub downloads at "
        f"most {CLIENT_LIMIT_BYTES:,}. Use huggingface_hub 2, `ckptd fetch` or curl.",
    )
