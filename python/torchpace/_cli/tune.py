"""`torchpace tune`."""

import argparse
from typing import Any

from .._auto.outputs import Outputs
from .._util import checks
from .run import add_script_arguments, script_of


def _tune(args: argparse.Namespace) -> int:
    from .._experiments.trials import FEWEST_STEPS, Script
    from .._experiments.tune import tune

    steps = checks.integer("tune", "--steps", args.steps, FEWEST_STEPS)
    paths = Outputs("tune", None, 1, args.save).save
    comparison = tune(Script(script_of("tune", args), args.module, steps))
    print(comparison)
    for path in paths:
        comparison.save(path)
    return 0


def add_commands(commands: Any) -> None:
    tune = commands.add_parser(
        "tune", help="try other loader settings on an unmodified script", allow_abbrev=False
    )
    tune.add_argument("--steps", type=int, default=100, metavar="N", help="steps in each run (100)")
    tune.add_argument(
        "--save", action="append", default=[], metavar="FILE", help="save as .json or .html"
    )
    add_script_arguments(tune)
    tune.set_defaults(command=_tune)
