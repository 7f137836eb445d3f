"""Check, mirror and serve PyTorch checkpoints.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ckptd._version import __version__
from ckptd.types.errors import (
    AmbiguousRef,
    BadCheckpoint,
    CkptdError,
    NoMatch,
    Timeout,
    Unavailable,
)
from ckptd.types.inert import Inert
from ckptd.types.report import Finding, Report, Severity, Status

if TYPE_CHECKING:
    from ckptd.client.client import Client
    from ckptd.tools.load import load
    from ckptd.verify.offline import check

__all__ = [
    "AmbiguousRef",
    "BadCheckpoint",
    "CkptdError",
    "Client",
    "Finding",
    "Inert",
    "NoMatch",
    "Report",
    "Severity",
    "Status",
    "Timeout",
    "Unavailable",
    "__version__",
    "check",
    "load",
]

# Loaded on first use: `check` should not pay for grpc or torch, nor `Client` for numpy.
_LAZY = {
    "check": "ckptd.verify.offline",
    "Client": "ckptd.client.client",
    "load": "ckptd.tools.load",
}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'ckptd' has no attribute {name!r}")
