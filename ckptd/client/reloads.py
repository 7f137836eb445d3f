"""A version that has come to this host, and the user's commands that are run for it."""

import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ckptd.types.errors import CkptdError

LONGEST_SECONDS = 1800  # a large model takes minutes


class Copy(NamedTuple):
    """A version in a follower's directory."""

    name: str
    path: Path  # HOME/VERSION/LEAF: of this version alone, unlike the link

    @property
    def version(self) -> str:
        return self.path.parent.name

    def __str__(self) -> str:
        return f"{self.name}@{self.version[:12]}"


Command = Callable[[Copy], None]  # raises CkptdError


def command(flag: str, text: str) -> Command:
    """Names reach the shell as variables, never as a part of the command."""

    def run(copy: Copy) -> None:
        variables = {
            "CKPTD_PATH": str(copy.path),
            "CKPTD_NAME": copy.name,
            "CKPTD_VERSION": copy.version,
        }
        environment = os.environ | variables
        with subprocess.Popen(
            text, shell=True, env=environment, stdin=subprocess.DEVNULL, process_group=0
        ) as process:
            try:
                process.wait(LONGEST_SECONDS)
            except subprocess.TimeoutExpired:
                raise CkptdError(
                    f"The {flag} command took over {LONGEST_SECONDS // 60} minutes on {copy}."
                ) from None
            finally:
                if process.returncode is None:  # it must not outlive `follow`
                    os.killpg(process.pid, signal.SIGKILL)
        if status := process.returncode:
            raise CkptdError(f"The {flag} command ended with status {status} on {copy}.")

    return run
