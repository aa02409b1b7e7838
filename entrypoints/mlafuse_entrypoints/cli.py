"""The `mlafuse` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from mlafuse import __version__
from mlafuse.bench import command as bench
from mlafuse.compare import command as compare
from mlafuse.errors import InputError
from mlafuse.explain import command as explain
from mlafuse.explain.table import printable


def _check(_: argparse.Namespace) -> int:
    from mlafuse.check import command

    return command.run()


def _discard_output() -> None:
    """Python would otherwise fail again as it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    parser = argparse.ArgumentParser(prog="mlafuse", description="A fused MLA prologue.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "run a built-in MLA layer fused and unfused on this machine"
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=_check)
    summary = "show what would be fused for a model, with no GPU or host"
    explaining = commands.add_parser("explain", help=summary, description=summary)
    explain.add_arguments(explaining)
    explaining.set_defaults(run=explain.run)
    summary = "compare the answers and times of two running servers"
    comparing = commands.add_parser("compare", help=summary, description=summary)
    compare.add_arguments(comparing)
    comparing.set_defaults(run=compare.run)
    summary = "time the ops and the prologue beside the installed peers"
    timing = commands.add_parser("bench", help=summary, description=summary)
    bench.add_arguments(timing)
    timing.set_defaults(run=bench.run)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("mlafuse: interrupted", file=sys.stderr)
        return 130
    except InputError as error:
        print(f"mlafuse: {printable(str(error))}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        print("mlafuse: this needs torch. Install a host, or mlafuse[alone].", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _discard_output()
        return 1
    except OSError as error:  # such as a full disk
        print(f"mlafuse: {printable(str(error))}", file=sys.stderr)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        _discard_output()
        return 2


if __name__ == "__main__":
    sys.exit(main())
