"""An index or a config: JSON in plain UTF-8, which is all that the stock loaders read."""

import json

from ckptd.formats import foreign, limits
from ckptd.formats.description import Description, Refusal, damage
from ckptd.formats.reader import Reader

_AS_UTF_8 = "If it was edited, save it again as UTF-8, with no byte order mark."


def describe(reader: Reader, file_name: str) -> Description:
    limits.enforce(f"The size in bytes of {file_name}", reader.size_bytes, limits.INDEX_BYTES)
    data = reader.read(0, reader.size_bytes)
    if not data.strip(b"\0 \t\r\n"):
        raise damage("empty", f"{file_name} has no bytes, or only zeros.")
    try:
        value = json.loads(data.decode())
    except UnicodeDecodeError as error:
        code = "truncated" if error.end >= len(data) else "malformed"
        message = f"{file_name} is not UTF-8, at byte {error.start:,}."
        raise damage(code, message, offset=error.start, hint=_AS_UTF_8) from None
    except json.JSONDecodeError as error:
        raise _explain(error, data, file_name) from None
    except (RecursionError, ValueError):
        raise damage(
            "limit_exceeded", f"{file_name} nests too deeply, or holds a huge number."
        ) from None
    return Description([], [], lambda: [data], root=value)


def _explain(error: json.JSONDecodeError, data: bytes, file_name: str) -> Refusal:
    text = error.doc
    if text.startswith("\ufeff"):
        message = f"{file_name} starts with a byte order mark, which loaders refuse."
        return damage("malformed", message, offset=0, hint=_AS_UTF_8)
    if (
        text.strip()
        and not text.lstrip().startswith(("{", "["))
        and isinstance(other := foreign.explain_text(text, file_name), Refusal)
    ):
        return other
    last_token = not any(char in text[error.pos :].strip() for char in ",:}]\n")
    if last_token or error.msg.startswith("Unterminated string"):
        return damage(
            "truncated",
            f"{file_name} ends in the middle of its JSON, after {len(data):,} bytes.",
            offset=len(data),
        )
    message = f"{file_name} is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
    return damage("malformed", message, offset=len(text[: error.pos].encode("utf-8", "replace")))
