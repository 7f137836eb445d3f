"""The URLs of the status page's views, relative to its top."""

import os
from urllib.parse import quote


def view(path: str, **fields: str | int | None) -> str:
    """Fields with no value are left out. A name need not be UTF-8."""
    given = ((key, str(value)) for key, value in fields.items() if value)
    query = "&".join(f"{key}={quote(os.fsencode(value))}" for key, value in given)
    return f"{path}?{query}" if query else path


def to_save(name: str, save: str) -> str:
    """`save` is its version, or else what tells it from the other saves of its name."""
    return view("save", name=name, version=save)
