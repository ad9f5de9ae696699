"""`publish`: each rank keeps its state where others can read it."""

import numbers
import os
import reprlib
from typing import Any

from .._metrics.registry import default_recorder
from .._runtime import process, signals
from .._util import checks
from .._util.warn import harmless
from .publisher import Publisher

_LEAST_S, _MOST_S = 0.01, 1e6
_publishers: dict[str, Publisher] = {}


def _seconds(name: str, value: Any) -> float:
    problem = (
        f"publish: {name} must be a number of seconds from {_LEAST_S} to {_MOST_S:,.0f}, not "
        + reprlib.repr(value)
    )
    if not isinstance(value, numbers.Real):
        raise TypeError(problem)
    if not _LEAST_S <= float(value) <= _MOST_S:
        raise ValueError(problem)
    return float(value)


def publish(
    folder: str | os.PathLike[str], *, every_s: float = 10, hang_after_s: float | None = None
) -> None:
    """Keeps this rank's state in `folder`, for `torchpace top` and `Report.load`.

    Call it on every rank. A rank with no progress for `hang_after_s` is hung, or waits for one that
    is. By default that time follows the run's pace.
    """
    path = checks.shared_folder("publish", folder)
    limit_s = None if hang_after_s is None else _seconds("hang_after_s", hang_after_s)
    _start(path, _seconds("every_s", every_s), limit_s)


@harmless("nothing is published")
def _start(path: str, every_s: float, hang_after_s: float | None) -> None:
    if not default_recorder.core.enabled:
        return
    if not _publishers:
        signals.add(_on_signal)
    _publishers[path] = Publisher(path, every_s=every_s, hang_after_s=hang_after_s)


def _on_signal(name: str, ends: bool) -> None:
    for publisher in list(_publishers.values()):
        publisher.finish(name) if ends else publisher.note_signal(name)


process.in_forked_child(_publishers.clear)
