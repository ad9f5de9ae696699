"""The `torchpace` command. Each subcommand imports what it needs, so that most start at once."""

import argparse
from collections.abc import Sequence

from . import __version__


def _selfcheck(args: argparse.Namespace) -> int:
    from ._selfcheck import selfcheck

    return selfcheck(args.device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchpace", description="True GPU timings for PyTorch, with no sync."
    )
    parser.add_argument("--version", action="version", version=f"torchpace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    selfcheck = commands.add_parser(
        "selfcheck", help="check timings, overhead and prefetched bytes on this machine's GPU"
    )
    selfcheck.add_argument("--device", type=int, default=0, help="the GPU's index (default: 0)")
    selfcheck.set_defaults(command=_selfcheck)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return int(args.command(args))
