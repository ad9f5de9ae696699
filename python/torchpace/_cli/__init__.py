"""The `torchpace` command. Each subcommand imports what it needs, so that most start at once."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._util.terminal import say
from .._util.text import printable
from . import capture, reports, run, top, traces, tune


def _selfcheck(args: argparse.Namespace) -> int:
    from .selfcheck import selfcheck

    return selfcheck(args.device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchpace", description="True GPU timings for PyTorch, with no sync."
    )
    parser.add_argument("--version", action="version", version=f"torchpace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (run, tune, top, capture, reports, traces):
        module.add_commands(commands)
    selfcheck = commands.add_parser(
        "selfcheck", help="check timings, overhead and prefetched bytes on this machine's GPU"
    )
    selfcheck.add_argument("--device", type=int, default=0, help="the GPU's index (default: 0)")
    selfcheck.set_defaults(command=_selfcheck)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command is run.Run:  # the script's streams and exceptions are its own
        try:
            script = run.Run(args)
        except (OSError, ValueError) as error:
            say(f"torchpace: {printable(str(error))}")
            return 2
        return script.execute()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.command(args))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, MemoryError) as error:
        say(f"torchpace: {printable(str(error)) or 'out of memory'}")
        return 2
    except KeyboardInterrupt:
        return 130
