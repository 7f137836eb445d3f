"""The settings of the daemon that last had a store, for the commands that work without one."""

import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ckptd.layouts.candidates import Candidates
from ckptd.store.retention import Best, Policy, Rule
from ckptd.system.durable import new_file
from ckptd.types.errors import reason
from ckptd.types.findings import Allowance

_FILE = "settings.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LastSettings:
    """What decides which files are saves, how they are judged, and why a mirror is kept.

    It holds no address and no secret. The defaults stand in for a store that has no such file.
    """

    roots: Sequence[str] = ()  # their names
    candidates: Candidates = field(default_factory=Candidates)
    allowances: Sequence[Allowance] = ()
    policy: Policy = field(default_factory=Policy)
    min_free_bytes: int | None = None
    node_local: bool = False
    has_peers: bool = False  # in etcd, or a bucket

    def write(self, store: Path) -> None:
        """Blocks. The caller holds the store's lock. A full store must not stop a daemon."""
        with contextlib.suppress(OSError), new_file(store / "staging" / _FILE, store / _FILE) as to:
            to.write(json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, store: Path) -> "LastSettings":
        try:
            content = json.loads((store / _FILE).read_bytes())
            globs, policy = content["candidates"], content["policy"]
            globs = {key: tuple(v) if type(v) is list else v for key, v in globs.items()}
            return cls(
                roots=list(content["roots"]),
                candidates=Candidates(**globs),
                allowances=[Allowance(**each) for each in content["allowances"]],
                policy=Policy(
                    Rule(**_rule(policy["usual"])),
                    [(glob, _rule(changes)) for glob, changes in policy["by_run"]],
                    policy["most_bytes"],
                ),
                **{key: content[key] for key in ("min_free_bytes", "node_local", "has_peers")},
            )
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("Ignoring the damaged %s: %s.", store / _FILE, reason(error))
            return cls()


def _rule(values: dict[str, Any]) -> dict[str, Any]:
    best = values.get("keep_best")
    return values | ({"keep_best": Best(*best)} if best else {})
