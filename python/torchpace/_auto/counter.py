"""Tells the default registry of the steps that we have found, unless the program does so itself."""

from typing import Any, NamedTuple

from .._metrics.registry import default_recorder


class _Step(NamedTuple):
    number: int | None
    counts: dict[str, Any]


class StepCounter:
    """The first step is held back until the next begins, since the program may end it itself."""

    def __init__(self) -> None:
        self.held: _Step | None = None
        self._is_first = True

    def count(
        self, counts: dict[str, Any], index: int | None = None, is_over: bool = False
    ) -> None:
        """`is_over` says that the next step is already beginning."""
        if self.held is not None:
            self.release()
        self.held = _Step(index, counts) if self._is_first and not is_over else None
        self._is_first = False
        if self.held is None:
            default_recorder.count_found_step(index, counts)

    def release(self) -> None:
        held, self.held = self.held, None
        if held is not None:
            default_recorder.count_found_step(*held)
