"""Users' text (file names, tensor keys), made safe to print."""

import re
from collections.abc import Callable, Sequence

_AT_A_PORT = r"(?=@(?!\d+:)[\w.\[\]:-]{1,256}:\d+(?!\d|\.\w))"  # unlike `val:acc@1:0.93.ckpt`
_AT_A_DOMAIN = (
    r"(?=@(?:localhost|(?:\d{1,3}\.){3}\d{1,3}|(?:[\w-]{1,63}\.){1,9}[a-z]{2,24})(?![\w-]|\.\w)"
    r"(?<!\.pt)(?<!\.pth)(?<!\.ckpt)(?<!\.safetensors))"
)
_NO_USER = r"(?!(?:localhost|(?:\d{1,3}\.){3}\d{1,3}):\d{1,5}/[^\s@:]{0,256}@)"
# A port and more, with no query.
_LIKE_A_PATH = r"(\d+(?=[/?#])(?:[^\s@?]|\?(?![\w.-]{1,32}=)){1,256})"
# Each has two groups: what comes before a secret, and the secret. A password may hold `/`, `@` or
# a space, since the URLs that get into errors are often those that cannot be parsed.
_SECRETS = (
    r"(\w://?[^\s/:\[]{0,256}:)(?!\d+[/?#])(\S{1,2048}?(?:@[^\s/@]{0,256})*)(?=@)",
    r"(\w://[\w.-]{0,256}:)(?!\d+\b|\s)([^@\n]{1,128})" + f"(?:{_AT_A_PORT}|{_AT_A_DOMAIN})",
    # These begin like a port, and `http://host:7421/runs/a@prod` is none of them.
    r"(://[\w-]{1,256}:)(\d+[/?#][^\s@]{0,256})" + _AT_A_PORT,
    r"(\w://?[^\s/:\[]{0,256}:)(\d[\d/?#]{1,256})(?=@)",
    r"(://" + _NO_USER + r"[\w.-]{0,256}:)" + _LIKE_A_PATH + _AT_A_DOMAIN,
    r"(\b(?:s3|gs|az)://?[^\s/:]{0,256}:)(\d+[/?#][^\s@]{0,256})(?=@)",  # a bucket has no port
    r"(https?://)([^\s/:?#]{1,2048})(?=@)",  # a token in place of the user
    r"((?<![^\s'\"=,])[\w.-]{1,256}:)([^\s/]{1,256}|\d[\d/]{1,256})" + _AT_A_PORT,  # no scheme
    r"([?&](?i:[\w-]{0,32}(?:password|secret|token|signature)|sig|api[-_]?key)=)([^\s&'\")]+)",
)


def masked(text: str, mask: Callable[[str], str] = lambda secret: "***") -> str:
    """Hide the password or token of each URL in a text."""
    if "@" in text or "?" in text:
        for pattern in _SECRETS:
            text = re.sub(pattern, lambda found: found[1] + mask(found[2]), text)
    return text


def printable(text: str) -> str:
    """Mask passwords, and escape control characters and undecodable bytes, to give one line."""
    if (text := masked(text)).isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte of a file name that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def shorten(text: str, most: int = 200) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def listing(items: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(shorten(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def human_size(size_bytes: int) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes} B"


def size_in(text: str) -> int | None:
    """Read a number of bytes, with or without a decimal or binary unit."""
    pattern = r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgtp])(i?))?b?"
    if not (match := re.fullmatch(pattern, text.strip().lower())):
        return None
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
