"""The `hf-cflat` command. Each subcommand is a module with a `run_command` function, imported only when it is used."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import hf_cflat
from hf_cflat.cli.parser import COMMAND_DESCRIPTIONS
from hf_cflat.cli.process import configure_logging, disable_heap_trimming, import_and_freeze_gc
from hf_cflat.errors import InputError, RegressionError, SaveError

_BROKEN_PIPE_STATUS = 141


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand. Exit with status 1 on a failure, 2 on invalid input, 3 on a regression, or 128 plus a signal.

    Args:
        argv: The subcommand and its arguments. Default: those of the process.
    """
    parser = argparse.ArgumentParser(prog="hf-cflat", description=hf_cflat.__doc__)
    parser.add_argument("--version", action="version", version=hf_cflat.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, description in COMMAND_DESCRIPTIONS.items():
        subparsers.add_parser(command, help=description, add_help=False)
    args, command_argv = parser.parse_known_args(argv)
    configure_logging()
    disable_heap_trimming()
    try:
        import_and_freeze_gc(f"{__name__}.{args.command}").run_command(command_argv)
    except (InputError, SaveError, FloatingPointError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"error: {error}\n")
    except RegressionError as error:
        parser.exit(3, f"error: {error}\n")
    except KeyboardInterrupt as interrupt:
        status = 128 + getattr(interrupt, "signal_number", signal.SIGINT)
        parser.exit(status, f"\n{str(interrupt) or 'Interrupted.'} Run the same command again to continue.\n")
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_BROKEN_PIPE_STATUS)
