"""The releases, and ways to run their code in other processes."""

import compileall
import io
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from daemons import CKPTD, Daemon

HERE = Path(__file__).parent
RELEASES = sorted((HERE / "releases").glob("*/"))
DUMPED_ADDRESS = "node.invalid:7420"  # stands for the daemon's own in a dump of etcd
DUMPED_TOP = "/data"  # stands for the directory in which a release was recorded

# Two trees may give the same version number, so each process proves which one it imported.
# The arguments are the tree, then a whole `python -m MODULE ...` command.
_LAUNCHER = """
import pathlib, runpy, sys
import ckptd
tree, _python, _m, module, *sys.argv[1:] = sys.argv[1:]
assert pathlib.Path(ckptd.__file__).parents[1].samefile(tree), f"{ckptd.__file__} is not in {tree}"
runpy.run_module(module, run_name="__main__", alter_sys=True)
"""


class NotInHistory(Exception):
    pass


@dataclass(frozen=True)
class Code:
    """The `ckptd` package in `tree`."""

    tree: Path

    @classmethod
    def from_history(cls, commit, tree):
        command = ["git", "-C", HERE.parents[1], "archive", commit, "ckptd"]
        try:
            archive = subprocess.run(command, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", b"git is not installed").decode().strip()
            raise NotInHistory(f"git history does not give the release {commit}: {why}") from None
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            for member in filter(tarfile.TarInfo.isfile, files):
                (path := tree / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(files.extractfile(member).read())
        compileall.compile_dir(tree, quiet=1)
        return cls(tree)

    @property
    def _prefix(self):
        return [sys.executable, "-P", "-c", _LAUNCHER, self.tree]

    @property
    def _environment(self):
        return os.environ | {"PYTHONPATH": str(self.tree)}

    @property
    def is_first_release(self):
        """It had no step directories, jobs, acceptances or `forget`."""
        return not (self.tree / "ckptd/job").exists()

    def daemon(self, top, *flags, **options):
        (top / "runs").mkdir(parents=True, exist_ok=True)
        flags = ("--grace", 0.5, *flags)
        return Daemon(top, *flags, prefix=self._prefix, env=self._environment, **options)

    def cli(self, *arguments, **variables):
        """Run its `ckptd` command, and return what that prints."""
        command = list(map(str, [*self._prefix, *CKPTD, *arguments]))
        done = subprocess.run(
            command, env=self._environment | variables, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def files_in(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
