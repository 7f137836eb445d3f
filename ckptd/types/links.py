"""The URLs of the status page's views, relative to its top."""

import os
from urllib.parse import quote


def view(path: str, **fields: str | int | None) -> str:
    """Return the URL of a view, without the fields that have no value.

    A name need not be UTF-8.
    """
    given = ((key, str(value)) for key, value in fields.items() if value)
    query = "&".join(f"{key}={quote(os.fsencode(value))}" for key, value in given)
    return f"{path}?{query}" if query else path


def to_save(name: str, save: str) -> str:
    """Return the URL of a save's view.

    `save` is its version, or else what tells it from the other saves of its name.
    """
    return view("save", name=name, version=save)
