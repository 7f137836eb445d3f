import contextlib
import gc
import os
import signal
import tempfile

import forks
import pytest
from daemons import Daemon
from hypothesis import HealthCheck, settings
from services import S3, Etcd

import ckptd

pytest.register_assert_rewrite("loaders")

for _variable in [name for name in os.environ if name.startswith("CKPTD_")]:
    del os.environ[_variable]

# Or each job of a test would be in the user's own `ckptd jobs`.
_state = tempfile.TemporaryDirectory(prefix="ckptd-state-")
os.environ["XDG_STATE_HOME"] = _state.name

# A shell's `&` and nohup leave these ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for _number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(_number, signal.SIG_DFL)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    gc.set_threshold(50_000)  # at the usual 700, collections take a third of torch's import time
    forks.start_servers()
    forks.fork_workers()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit all of torch and the trainers


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("install" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} tests need servers or tools. To run them too: .ci/install-tools && make test"
        )


@pytest.fixture(scope="session")
def checker():
    """Checks with the load test too, sharing one warm worker."""
    from ckptd.verify.offline import Checker

    with Checker(load=True) as checker:
        yield lambda path: checker.judge(str(path)).report


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def serve(tmp_path):
    """Starts daemons on `runs` that share one store, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Daemon(tmp_path, *flags, **options))


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    """One for each module, since a daemon keeps scanning the runs of all earlier tests."""
    top = tmp_path_factory.mktemp("shared")
    (top / "runs").mkdir()
    with Daemon(top, "--grace", 0.5, "--scan-interval", 1.5) as daemon:
        yield daemon


@pytest.fixture
def run(_shared):
    """A new run under a daemon that is already warm, for a test that needs no flags of its own."""
    yield (run := _shared.new_run())
    for report in run.ls():  # they follow the contents, which another test may save too
        for holds, order in (
            (report.rejected, run.client.reject),
            (report.accepted, run.client.accept),
        ):
            if holds and report.version:
                with contextlib.suppress(ckptd.NoMatch):  # undone with a copy of it
                    order(f"{report.name}@{report.version}", undo=True)


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path / "etcd") as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def node(tmp_path):
    """Starts a daemon with a directory and a store of its own, both under `name`."""
    with contextlib.ExitStack() as stack:

        def start(name, *flags, **options):
            (tmp_path / name / "runs").mkdir(parents=True, exist_ok=True)
            return stack.enter_context(Daemon(tmp_path / name, "--grace", 0.5, *flags, **options))

        yield start


@pytest.fixture(scope="module")
def browser():
    from browsers import chromium

    with chromium() as browser:
        yield browser
