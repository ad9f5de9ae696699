"""How code gets to run between two steps, without costing the steps at which it does not."""

import math
from collections import deque
from typing import Protocol

from .._util.warn import is_from_a_signal_handler, warn


class Observer(Protocol):
    def after_step(self) -> int | None:
        """Returns how many steps from now it is due again, or None. It must not wait."""


class Observers:
    def __init__(self) -> None:
        self._steps = 0
        self._due: dict[Observer, int] = {}
        self._next = math.inf
        self._arrivals: deque[Observer] = deque()

    def add_from_another_thread(self, observer: Observer) -> None:
        self._arrivals.append(observer)

    def add(self, observer: Observer, steps_from_now: int = 1) -> None:
        self._due[observer] = self._steps + steps_from_now
        self._next = min(self._due.values())

    def step(self) -> None:
        """An observer that raises costs a warning, and is not called again."""
        self._steps += 1
        while self._arrivals:
            self.add(self._arrivals.popleft(), 0)
        if self._steps < self._next:
            return
        for observer in [each for each, due in self._due.items() if due <= self._steps]:
            self._due.pop(observer, None)
            try:
                if (steps := observer.after_step()) is not None:
                    self.add(observer, steps)
            except Exception as error:
                if is_from_a_signal_handler(error):
                    raise
                warn(f"the report will know less of the run: {error!r}")
        self._next = min(self._due.values(), default=math.inf)
