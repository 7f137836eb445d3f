"""The `ckptd` command. Each command imports what it needs when it runs, so `check` starts fast."""

import io
import os
import sys

import click

from ckptd._version import __version__
from ckptd.cli import (
    admin,
    demo,
    fetch,
    guide,
    history,
    jobs,
    listing,
    offline,
    remote,
    run,
    scores,
    serve,
    tools,
)
from ckptd.cli.output import BAD, COULD_NOT, note
from ckptd.system import secrets
from ckptd.types.errors import BadCheckpoint, CkptdError, NoMatch, reason


@click.group(
    cls=guide.Commands,
    epilog=guide.COMPLETION,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="ckptd %(version)s")
def ckptd() -> None:
    """Check PyTorch checkpoints as they are saved, mirror them for the CPU, and serve them.

    Exit status: 0 fine, 1 a bad checkpoint or no match, 2 could not do the job.
    """


_MODULES = (run, jobs, serve, demo, offline, tools, listing, history, remote, fetch, admin, scores)
for _module in _MODULES:
    for _value in vars(_module).values():
        if isinstance(_value, click.Command):
            ckptd.add_command(_value)


def main() -> None:
    secrets.mask_own_arguments()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # workers are started with exec
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(_run())


def _run() -> int:
    """Run the command, and turn any error into one line and an exit status.

    A command returns its exit status, or nothing if it has only one way to succeed.
    """
    try:
        return int(ckptd.main(prog_name="ckptd", standalone_mode=False) or 0)
    except click.UsageError as error:
        if "\n" in (message := error.format_message()):  # the help, shown for want of a command
            click.echo(message, err=True)
        else:
            note(f"{message} See `{error.ctx.command_path if error.ctx else 'ckptd'} --help`.")
    except CkptdError as error:
        note(str(error))
        return BAD if isinstance(error, NoMatch | BadCheckpoint) else COULD_NOT
    except (KeyboardInterrupt, click.Abort):
        return 130
    except OSError as error:
        note(f"{error.filename}: {reason(error)}." if error.filename else f"{reason(error)}.")
    except ModuleNotFoundError as error:  # as where only the client is installed
        note(f"This needs {(error.name or str(error)).partition('.')[0]}, which is not installed.")
    except Exception as error:
        if os.environ.get("CKPTD_TRACEBACK"):
            raise
        note(f"This is a bug in ckptd: {error!r}. Set CKPTD_TRACEBACK=1 to see where.")
    return COULD_NOT
