"""Check, mirror and serve PyTorch checkpoints.

The names in `__all__` are the public interface, with the callbacks in `ckptd.transformers` and
`ckptd.lightning`. Every other submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ckptd._version import __version__
from ckptd.types.errors import (
    AmbiguousRef,
    BadCheckpoint,
    CkptdError,
    Denied,
    Mismatch,
    NoMatch,
    SaveFailed,
    Timeout,
    Unavailable,
)
from ckptd.types.event import Event
from ckptd.types.history import HistoryRow
from ckptd.types.inert import Inert
from ckptd.types.node import Node
from ckptd.types.report import Finding, Report, Severity, Status
from ckptd.types.run import KeptMirror, Run

if TYPE_CHECKING:
    from ckptd.cli.in_python import latest
    from ckptd.client.asynchronous import AsyncClient
    from ckptd.client.client import Client
    from ckptd.client.guard import Guard
    from ckptd.saving.saver import save
    from ckptd.tools.load import load
    from ckptd.verify.offline import check

__all__ = [
    "AmbiguousRef",
    "AsyncClient",
    "BadCheckpoint",
    "CkptdError",
    "Client",
    "Denied",
    "Event",
    "Finding",
    "Guard",
    "HistoryRow",
    "Inert",
    "KeptMirror",
    "Mismatch",
    "NoMatch",
    "Node",
    "Report",
    "Run",
    "SaveFailed",
    "Severity",
    "Status",
    "Timeout",
    "Unavailable",
    "__version__",
    "check",
    "latest",
    "load",
    "save",
]

# Loaded on first use: `check` should not pay for grpc or torch, nor `Client` for numpy.
_LAZY = {
    "AsyncClient": "ckptd.client.asynchronous",
    "check": "ckptd.verify.offline",
    "Client": "ckptd.client.client",
    "Guard": "ckptd.client.guard",
    "latest": "ckptd.cli.in_python",
    "load": "ckptd.tools.load",
    "save": "ckptd.saving.saver",
}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'ckptd' has no attribute {name!r}")
