"""What a daemon is told about finding and judging saves."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptd.layouts.candidates import Candidates
from ckptd.types.findings import Allowance


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    """Each field is a flag of `serve`."""

    settle_seconds: float
    stall_seconds: float
    learns_stalls: bool  # --stall-timeout was not given
    scan_seconds: float
    read_seconds: float
    poll: bool
    node_local: bool
    candidates: Candidates
    allowances: Sequence[Allowance]
