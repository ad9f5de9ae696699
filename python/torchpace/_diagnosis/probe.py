"""Traces one step: its syncs, its copies, and what its host does."""

import contextlib
import re
import threading
import time
import warnings
from typing import Any, cast

import torch

from .._caller import caller
from .._compile import keep_from_the_compiler
from .._core import native
from .recording import Sample, Step, Wait
from .stages import DRY_MS

_SYNC_WARNING = "called a synchronizing CUDA operation"
_MODE_WARNING = "Synchronization debug mode is a prototype"
_MOST_SYNCS = 1024


class Probe:
    """Sync debug mode warns of each sync. A filter, first in line, notes and hides the warning.

    `holds` maps a number of syncs to milliseconds. After that many, a kernel that only sleeps keeps
    the GPU back while the host runs ahead, so that the marks show the GPU's own time for the work.
    """

    pattern = _SYNC_WARNING  # this object stands where a filter has its regular expression

    def __init__(self, number: int, seconds: float, holds: dict[int, float]) -> None:
        self.number = number
        self.is_whole = False
        self._holds = holds
        self._held: list[tuple[native.Mark, native.Mark]] = []
        self._warned: list[tuple[float, str, str, int]] = []
        self._chances: list[float] = []
        self._thread = threading.get_ident()
        self._deadline = time.monotonic() + seconds
        self._tracer = native.Tracer(torch.Tensor, seconds, self._after_sync)
        self._filter: Any = ("ignore", self, UserWarning, None, 0)
        self._filters = cast(list[Any], warnings.filters)
        self._is_on = True
        self._sets_mode = False
        if native.device_in_use() >= 0:
            self._filters.insert(0, self._filter)
            self._sets_mode = torch._C._cuda_get_sync_debug_mode() == 0
            if self._sets_mode:
                torch._C._cuda_set_sync_debug_mode(1)
            self._hold()
        self._tracer.start()

    def __reduce__(self) -> tuple[Any, ...]:  # some libraries send the filters to their workers
        return re.compile, (self.pattern,)

    def match(self, message: str) -> bool:
        now = time.perf_counter() * 1e3
        if not message.startswith(_SYNC_WARNING):
            return self._sets_mode and message.startswith(_MODE_WARNING)
        if time.monotonic() > self._deadline:  # the loop has ended
            self._restore_mode()
        elif threading.get_ident() == self._thread and len(self._warned) < _MOST_SYNCS:
            self._warned.append((now, self._tracer.torch_call(), *self._after_sync()))
        return self._sets_mode

    def _after_sync(self) -> tuple[str, int]:
        self._chances.append(time.perf_counter() * 1e3)
        self._hold()
        return caller()

    def _hold(self) -> None:
        ms = self._holds.get(len(self._chances))
        if ms is None or (device := native.device_in_use()) < 0:
            return
        # The user's next launch reports any error.
        with contextlib.suppress(RuntimeError), torch.cuda.device(device):
            cycles_per_ms = getattr(torch.cuda.get_device_properties(), "clock_rate", 0) or 2.5e6
            begin = native.Mark()
            if not begin.captured:
                torch.cuda._sleep(int(ms * cycles_per_ms))
                self._held.append((begin, native.Mark()))
                self._tracer.mark_every(max(sum(self._holds.values()) / 64, 0.25), begin)

    def _restore_mode(self) -> None:
        if self._is_on and self._sets_mode and torch._C._cuda_get_sync_debug_mode() == 1:
            torch._C._cuda_set_sync_debug_mode(0)
        self._is_on = False

    def stop(self) -> None:
        self.is_whole = self._tracer.stop() and bool(self._held) == bool(self._holds)
        self._restore_mode()
        filters: Any
        for filters in (self._filters, warnings.filters):
            with contextlib.suppress(ValueError):
                filters.remove(self._filter)

    def sample(self, step: Step) -> Sample:
        """Call it once the GPU has finished the step."""
        tracer = self._tracer
        waits = [Wait(begin, end, *place, "synchronize") for begin, end, place in tracer.syncs]
        stalls = tracer.stalls
        for at, call, file, line in self._warned:
            # The warning comes as the call returns, so the wait is the stall just before it.
            # A name that only syncs have allows for the thread being preempted in between.
            slack_ms = 0.5 if call in ("", "to") else 20
            near = [
                stall for stall in stalls if at - slack_ms < stall[1] <= at and stall[2] == call
            ]
            begin, end, _ = max(near, key=lambda s: s[1] - s[0], default=(at, at, ""))
            stalls = [stall for stall in stalls if stall[1] > at]
            if not any(wait.begin <= at <= wait.end for wait in waits):
                waits.append(Wait(begin, end, file, line, call))
        holds = [(begin.moment(), end.moment()) for begin, end in self._held]
        copies = []
        for start, stop, place in tracer.copies():
            if start[1] is None or stop[1] is None:
                continue
            copies.append((start, stop))
            # A non_blocking copy from pageable memory blocks too, and torch does not warn of it.
            # It is a slow call that leaves the queue empty. In a loader, so is a cast on the CPU.
            drained = stop[0] - start[0] > 0.2 and stop[1] - stop[0] < DRY_MS
            could_be_a_cast = start[1] - start[0] < DRY_MS and any(
                "data" in name.split("/") and a[0] <= start[0] <= b[0] for name, a, b in step.spans
            )
            is_known = any(start[0] <= wait.end <= stop[0] for wait in waits)
            if place and drained and not (could_be_a_cast or is_known):
                waits.append(Wait(start[0], stop[0], *place, "to"))
        marks = [moment for moment in tracer.marks() if moment[1] is not None]
        found = tracer.foreign, tracer.collectives, self._chances, marks
        return Sample(step, sorted(waits), copies, holds, *found)


# A sync at a graph break calls these while the compiler is looking for frames to compile.
keep_from_the_compiler(Probe, "match", "_after_sync")
