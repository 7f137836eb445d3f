"""The log: one line for each event, as text or as JSON."""

import json
import logging
import sys
from datetime import datetime

from ckptd.types.text import printable


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created).astimezone()
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            message += f" ({record.exc_info[1]!r})"
        message = printable(message)
        if not self._as_json:
            return f"{when:%Y-%m-%d %H:%M:%S} {record.levelname} {message}"
        line = {"time": when.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
        return json.dumps({**line, "message": message, **getattr(record, "fields", {})})


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # it would log a stray client's bytes
    logging.getLogger("ckptd").setLevel(logging.INFO)
