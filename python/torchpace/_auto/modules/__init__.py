"""`time_modules`: forward and backward timers for a model's parts."""

import reprlib
from collections.abc import Callable
from typing import Any

import torch

from ..._metrics.registry import default_recorder
from ..._util import checks
from .names import parts_of
from .timing import timing


class ModulesHandle:
    """What `time_modules` returns."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove = remove

    def __reduce__(self) -> tuple[Any, ...]:
        return ModulesHandle, (tuple,)  # a copy removes nothing

    def remove(self) -> None:
        """Stops the timing. What has been measured stays in the report."""
        remove, self._remove = self._remove, tuple
        remove()


def time_modules(model: torch.nn.Module, depth: int = 1) -> ModulesHandle:
    """Times submodules down to `depth`, as the timers "forward/NAME" and "backward/NAME".

    Repeated blocks share a timer. Where timing every step would slow the run, only some are timed.
    The model itself is not changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"time_modules: expected a torch.nn.Module, and got {reprlib.repr(model)}; pass the "
            "model itself"
        )
    depth = checks.integer("time_modules", "depth", depth, 1)
    if not default_recorder.core.enabled:
        return ModulesHandle(tuple)
    return ModulesHandle(timing.add(model, parts_of(model, depth)))
