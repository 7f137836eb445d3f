"""An index or a config: JSON in any Unicode encoding. Its mirror is UTF-8, as loaders want."""

import json

from ckptd.formats import foreign, limits
from ckptd.formats.description import Description, Refusal, damage
from ckptd.formats.reader import Reader


def describe(reader: Reader, file_name: str) -> Description:
    limits.enforce(f"The size in bytes of {file_name}", reader.size_bytes, limits.INDEX_BYTES)
    data = reader.read(0, reader.size_bytes)
    if not data.strip(b"\0 \t\r\n"):
        raise damage("empty", f"{file_name} has no bytes, or only zeros.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
        value = json.loads(text)
    except UnicodeDecodeError as error:
        code = "truncated" if error.end >= len(data) else "malformed"
        raise damage(
            code, f"{file_name} is not UTF-8, at byte {error.start:,}.", offset=error.start
        ) from None
    except json.JSONDecodeError as error:
        raise _explain(error, data, file_name) from None
    except (RecursionError, ValueError):
        raise damage(
            "limit_exceeded", f"{file_name} nests too deeply, or holds a huge number."
        ) from None
    clean = data if encoding == "utf-8" else text.encode()
    return Description([], [], lambda: [clean], root=value)


def _explain(error: json.JSONDecodeError, data: bytes, file_name: str) -> Refusal:
    text = error.doc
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
