"""One sink's share of a registry: its window so far, its queue and its thread."""

import math
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ._ranks import rank_and_size
from ._sinks import Record, Sink
from ._warn import warn

MAX_QUEUED = 4096

Row = tuple[str, str, float, float, int]  # kind, name, sum, weight, nonfinite
Sums = dict[tuple[str, str], tuple[float, float, int]]
_PREFIXES = {"step": "step_ms", "host": "host_ms/", "device": "device_ms/", "count": "rate/"}


def scalars_of(sums: Sums) -> dict[str, float]:
    scalars: dict[str, float] = {}
    step_s = sums.get(("step", ""), (0.0,))[0] / 1e3
    # Meters go last, so that one named like another tag is the one that gives way.
    for kind, name in sorted(sums, key=lambda key: (key[0] == "meter", key[0] != "step")):
        total, weight, nonfinite = sums[kind, name]
        tag = _PREFIXES.get(kind, "") + name
        while tag in scalars:
            tag = "meter/" + tag
        divisor = step_s if kind == "count" else weight
        if divisor > 0 and math.isfinite(total / divisor):
            scalars[tag] = total / divisor
        if nonfinite:
            scalars["nonfinite/" + tag] = float(nonfinite)
    return scalars


class Outlet:
    def __init__(self, sink: Callable[..., Any], every: int, all_ranks: bool) -> None:
        self.every = every
        self.first_problem = ""
        self._sink = sink
        self._all_ranks = all_ranks
        self._sums: Sums = {}
        self._end = (0, 0.0)
        self._overflowed = 0  # each of these two has one writer
        self._failed = 0
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="torchpace-sink", daemon=True).start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._failed

    def add(self, index: int, steps: int, wall_time: float, rows: Iterable[Row]) -> None:
        for kind, name, total, weight, nonfinite in rows:
            old = self._sums.get((kind, name), (0.0, 0.0, 0))
            self._sums[kind, name] = (old[0] + total, old[1] + weight, old[2] + nonfinite)
            self._end = (index, wall_time)
        if steps % self.every == 0:
            self._end = (index, wall_time)
            self.end_window()

    def end_window(self) -> None:
        sums, self._sums = self._sums, {}
        if not sums or (rank_and_size()[0] != 0 and not self._all_ranks):
            return
        if self._queue.qsize() < MAX_QUEUED:
            self._queue.put((*self._end, sums))
        else:
            self._overflowed += 1
            self.complain(f"is {MAX_QUEUED} windows behind; raise `every`")

    def ask_to_flush(self) -> threading.Event:
        done = threading.Event()
        self._queue.put(done)
        return done

    def stop(self) -> None:
        self._queue.put(None)

    def complain(self, problem: str) -> None:
        if not self.first_problem:
            name = getattr(self._sink, "__name__", type(self._sink).__name__)
            self.first_problem = f"the sink {name} {problem}"
            warn(f"{self.first_problem}. The run goes on, and the report counts what is dropped")

    def _run(self) -> None:
        while True:
            # Takes all that is waiting: each write may lose the GIL for a whole switch interval.
            records = []
            item = self._queue.get()
            while isinstance(item, tuple):
                records.append(Record(item[0], item[1], scalars_of(item[2])))
                item = self._queue.get() if not self._queue.empty() else "more to come"
            if not isinstance(self._sink, Sink):
                for record in records:
                    self._attempt(1, self._sink, record.step, record.scalars)
            elif records:
                self._attempt(len(records), self._sink._write, records)
            if item is None:
                return
            if isinstance(item, threading.Event):
                if isinstance(self._sink, Sink):
                    self._attempt(0, self._sink._flush)
                item.set()

    def _attempt(self, windows: int, call: Callable[..., Any], *args: Any) -> None:
        try:
            call(*args)
        except BaseException as error:
            self._failed += windows
            self.complain(f"failed with {type(error).__name__}: {error}")
