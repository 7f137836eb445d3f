import contextlib

import pytest
from jobs import Job, arguments_of


@pytest.fixture
def start(tmp_path):
    """Starts `ckptd run` around a script, and leaves no process of it after the test."""
    with contextlib.ExitStack() as stack:

        def start(directory, script, *flags, arguments=(), **options):
            command = arguments_of(directory, script, *flags, arguments=arguments)
            return stack.enter_context(Job(tmp_path, command, **options))

        yield start


@pytest.fixture
def served(run, start):
    """The same for `run`, whose daemon is warm."""
    return lambda script, *flags, **options: start(
        run.path, script, "--server", run.daemon.grpc, *flags, **options
    )
