"""Hands a registry's finished windows to its sinks, and the last one at exit."""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ._core import native
from ._outlet import Outlet
from ._warn import warn

_GPU_TIMEOUT_AT_EXIT_S = 10.0
SINK_TIMEOUT_S = 30.0

_with_sinks: set["Dispatcher"] = set()


class SinkHandle:
    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove = remove

    def remove(self) -> None:
        """Flushes, and then stops writing to the sink."""
        self._remove()


class Dispatcher:
    def __init__(self, core: native.Registry) -> None:
        self._core = core
        self._lock = threading.RLock()
        self._outlets: list[Outlet] = []

    def add(self, sink: Callable[..., Any], every: int, all_ranks: bool) -> SinkHandle:
        if not self._core.enabled:
            return SinkHandle(lambda: None)
        outlet = Outlet(sink, every, all_ranks)
        self._set_outlets([*self._outlets, outlet])
        # Registered last, so that it runs before the exit hook of whatever the sink writes to.
        atexit.unregister(_flush_at_exit)
        atexit.register(_flush_at_exit)
        if multiprocessing.parent_process() is not None:  # a forked process skips atexit
            multiprocessing.util.Finalize(None, _flush_at_exit, exitpriority=0)
        return SinkHandle(lambda: self._remove(outlet))

    def _remove(self, outlet: Outlet) -> None:
        if outlet in self._outlets:
            self.flush(float("inf"), SINK_TIMEOUT_S)
            self._set_outlets([other for other in self._outlets if other is not outlet])
            outlet.stop()

    def _set_outlets(self, outlets: list[Outlet]) -> None:
        self._outlets = outlets
        self._core.set_periods([outlet.every for outlet in outlets])
        (_with_sinks.add if outlets else _with_sinks.discard)(self)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self.flush(float("inf"), SINK_TIMEOUT_S)
        outlets = self._outlets
        self._set_outlets([])
        try:
            yield
        finally:
            self._set_outlets(outlets + self._outlets)

    def deliver(self, partial: bool = False) -> None:
        with self._lock:
            for window in self._core.take_windows():
                for outlet in self._outlets:
                    outlet.add(*window)
            if partial:
                for outlet in self._outlets:
                    outlet.end_window()

    def flush(self, gpu_timeout_s: float, sink_timeout_s: float) -> None:
        if not self._outlets:
            return
        self._core.close_window()
        if not self._core.settle(gpu_timeout_s):
            warn(f"the GPU did not finish in {gpu_timeout_s:g} s, so the last window is incomplete")
            self._core.reset(0)  # lets go of the windows that it held back
        self.deliver(partial=True)
        deadline = time.monotonic() + sink_timeout_s
        for outlet, done in [(outlet, outlet.ask_to_flush()) for outlet in self._outlets]:
            if not done.wait(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)):
                outlet.complain(f"did not finish writing in {sink_timeout_s:g} s")

    def dropped(self) -> tuple[int, str]:
        """How many windows were not written, and the first cause."""
        failing = [outlet for outlet in self._outlets if outlet.dropped]
        return sum(o.dropped for o in failing), failing[0].first_problem if failing else ""


def _flush_at_exit() -> None:
    while _with_sinks:
        _with_sinks.pop().flush(_GPU_TIMEOUT_AT_EXIT_S, SINK_TIMEOUT_S)


def _forget_sinks() -> None:
    for dispatcher in list(_with_sinks):
        dispatcher._lock = threading.RLock()
        dispatcher._set_outlets([])


os.register_at_fork(after_in_child=_forget_sinks)
