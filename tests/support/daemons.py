"""Real daemon processes on loopback, and ways to wait for what they do."""

import http.client
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import forks
import psutil
from prometheus_client.parser import text_string_to_metric_families
from saves import flip

import ckptd

CKPTD = [sys.executable, "-m", "ckptd"]
SETTLE = 0.5
SOAK = bool(os.environ.get("SOAK"))  # `make soak` makes the seeded fault tests long
_numbers = itertools.count()
_logs = tempfile.TemporaryDirectory(prefix="ckptd-test-logs-")


def until(condition, seconds=60):
    """Ask less often as the wait grows, since asking takes CPU time from what is awaited."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.01 + waited / 8, 0.1))
    return result


def cli(*arguments, env=None, **options):
    environment = os.environ | (env or {})
    command = [*CKPTD, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "errors": "surrogateescape"} | options
    if arguments[:1] == ("run",):  # it reads its environment from /proc
        return subprocess.run(command, env=environment, timeout=120, **options)
    return forks.run(command, env=environment, **options)


class Daemon:
    """Watches `top/runs` with its store in `top/store`. Later flags overrule the usual ones.

    It is a fork (see `forks.py`), and `variables` is its environment. With `fresh`, `prefix` or an
    option of `Popen` such as `env`, it and its workers are fresh interpreters, as a user's are.
    """

    def __init__(
        self,
        top,
        *flags,
        watch=None,
        grpc="127.0.0.1:0",
        prefix=(),
        client=None,
        ready=True,
        variables=None,
        fresh=False,
        **popen,
    ):
        self.runs, self.store = top / "runs", top / "store"
        self._log = Path(_logs.name, str(next(_numbers)))  # it outlasts a disk that is destroyed
        command = [
            *prefix,
            *CKPTD,
            "serve",
            *([self.runs] if watch is None else watch),
            "--store",
            self.store,
        ]
        command += ["--grpc", grpc, "--http", "127.0.0.1:0", "--log-format", "json"]
        command += ["--settle", SETTLE, "--scan-interval", 0.5, "--min-free", 0]
        command += ["--grace", 3, *flags]
        start = subprocess.Popen if fresh or prefix or popen else forks.popen
        with self._log.open("w") as log:
            self.process = start(list(map(str, command)), stderr=log, **{"env": variables} | popen)
        try:
            until(
                lambda: (
                    self.events("ready" if ready else "listening")
                    or self.process.poll() is not None
                )
            )
            assert self.process.poll() is None, self._log.read_text()
        except BaseException:
            self.kill()
            raise
        (listening,) = self.events("listening")
        self.grpc, self.http = listening["grpc"], listening["http"]
        self.client = ckptd.Client(self.grpc, local=False, **(client or {}))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        if self.process.poll() is None:
            self.stop()
        print(self._log.read_text()[-6000:])
        assert "A bug in ckptd" not in self._log.read_text()

    def stop(self):
        self.process.terminate()
        try:
            assert self.process.wait(60) == 0
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        lines = self._log.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def events(self, kind):
        return [line for line in self.log() if line.get("event") == kind]

    def request(self, route, headers=None):
        with closing(http.client.HTTPConnection(self.http, timeout=30)) as connection:
            connection.request("GET", route, headers=headers or {})
            response = connection.getresponse()
            return response, response.read()

    def get(self, route):
        response, body = self.request(route)
        return response.status, body.decode()

    def workers(self, module=""):
        assert not isinstance(self.process, forks.Fork), "only a `fresh` daemon has children"
        children = psutil.Process(self.process.pid).children()
        return [c for c in children if c.status() != "zombie" and module in " ".join(c.cmdline())]

    def rot(self, report, offset=-3000):
        """Flip a bit in the largest file of a version's mirror."""
        files = (self.store / "mirrors" / report.version / "files").rglob("*")
        (path := max(files, key=os.path.getsize)).chmod(0o644)
        return flip(path, offset % path.stat().st_size)

    def samples(self, name=None):
        """All samples, or those of one name. Only their lines are parsed, since that is slow."""
        lines = self.get("/metrics")[1].split("\n")
        starts = (f"ckptd_{name}{{", f"ckptd_{name} ") if name else ""
        wanted = "\n".join(line for line in lines if line.startswith(starts))
        families = text_string_to_metric_families(wanted)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum over the samples with these labels, or None if there are none."""
        values = [s.value for s in self.samples(name) if labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def run(self, name):
        return Run(self, name)

    def new_run(self):
        return self.run(f"run{next(_numbers)}").create()


class Run:
    """One directory under a daemon. `run / "a.pt"` is a path in it."""

    def __init__(self, daemon, directory):
        self.daemon, self.client = daemon, daemon.client
        self.path, self.name = daemon.runs / directory, f"runs/{directory}"

    def create(self):
        """Make the directory, and return once the daemon is sure to get its events."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "probe.pth").open("w") as probe:
            until(lambda: self.status("probe.pth"))
            probe.write("import os\n")  # a Python site file: no alarm
        self.becomes("probe.pth", "unsupported")
        (self.path / "probe.pth").unlink()
        until(lambda: not self.status("probe.pth"))
        return self

    def __truediv__(self, leaf):
        return self.path / leaf

    def ls(self):
        return self.client.ls(self.name)

    def newest(self, leaf):
        return next(iter(self.client.ls(f"{self.name}/{leaf}")), None)

    def status(self, leaf):
        return getattr(self.newest(leaf), "status", None)

    def becomes(self, leaf, status):
        """Wait for a status without hurrying the daemon, as `Client.wait` would."""
        return until(lambda: (report := self.newest(leaf)) and report.status == status and report)

    def mirrored(self):
        return [
            report.name.removeprefix(f"{self.name}/") for report in self.ls() if report.mirrored
        ]

    def metric(self, name, **labels):
        return self.daemon.metric(name, run=self.name, **labels)

    def failures(self):
        counted = (s for s in self.daemon.samples("failures_total") if s.value)
        return {s.labels["reason"]: s.value for s in counted if s.labels["run"] == self.name}


def hub_environment(daemon, tmp_path):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    ours = {"HF_ENDPOINT": f"http://{daemon.http}", "HF_HOME": str(tmp_path / "hub")}
    return kept | ours | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


@contextmanager
def following(server, ref, dest, *flags, prefix=()):
    command = [*prefix, *CKPTD, "follow", ref, dest, "--server", server, "--no-local", *flags]
    with (log := dest.with_name("follow.log")).open("a") as file:
        start = subprocess.Popen if prefix else forks.popen
        process = start(command, stderr=file, cwd=dest.parent)
    try:
        yield process, log
    finally:
        process.terminate()
        process.wait()
        print(log.read_text())
