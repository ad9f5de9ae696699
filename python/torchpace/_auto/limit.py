"""Ends a script after so many steps."""

import os

from .._metrics.registry import default_recorder
from .._runtime import torch_compat
from .instruments import Instruments


class StepLimit:
    """It exits as `sys.exit(0)` does, so the script's `finally` blocks and exit handlers run."""

    def __init__(self, steps: int) -> None:
        self._left = steps
        self._pid = os.getpid()
        default_recorder.after_each_step = self._count

    def _count(self) -> None:
        steps = Instruments.installed and Instruments.installed.steps
        is_found = steps and steps.finds_ends and not default_recorder.is_stepped_by_hand
        if steps and is_found and not steps.has_trained and torch_compat.has_made_an_optimizer():
            return  # an evaluation before training
        self._left -= 1
        if self._left <= 0 and os.getpid() == self._pid:
            raise SystemExit(0)

    def remove(self) -> None:
        default_recorder.after_each_step = None
