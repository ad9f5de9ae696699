"""Decides which steps get a closer look, and keeps what was seen."""

import os
import statistics
import threading
from collections import deque
from itertools import pairwise

from .._core import native
from .._warn import warn
from .loader_load import LoaderLoad
from .probe import Probe
from .recording import Recording, Sample, Step, step_from
from .rules import SHORTEST_HELD_MS, WORTH_FIXING, input_timers
from .stages import pace_before_a_full_queue, segments

# After these steps the next is traced. Primes, so as not to fall in with what recurs every N.
_FIRST = (7, 17, 43, 149, 601)
_THEN_EVERY = 1999
_MOST_STEPS = 200
_LONGEST_HOLD_MS = 1000.0
_NEVER = 2**62

_one_at_a_time = threading.Lock()  # sync debug mode belongs to the whole process
_sampling: set["Sampler"] = set()


def _plan_holds(sample: Sample, steps: list[Step]) -> dict[int, float]:
    """Holds for the stretches between syncs in which the GPU may idle for an unknown cause."""
    parts = [part for part in segments(sample.step, sample) if part.kind == "host"]
    inputs = input_timers([part.timer for part in parts])
    syncs = sample.chances
    edges = [sample.step.begin[0], *syncs, sample.step.end[0]]
    # What happens in only some steps, such as a checkpoint, counts towards the first stretch.
    usual = sum(
        part.exposed for step in steps for part in segments(step) if part.timer not in inputs
    ) / max(len(steps), 1)
    holds = {}
    for number, (begin, end) in enumerate(pairwise(edges)):
        inside = [part for part in parts if begin < part.end[0] <= end]
        unknown = sum(part.exposed for part in inside if part.timer not in inputs)
        if max(unknown, 0 if syncs else usual) > WORTH_FIXING / 2 * sample.step.ms:
            host_ms = sum(part.host for part in inside)
            holds[number] = min(1.25 * host_ms + 0.3, _LONGEST_HOLD_MS)
    return dict(sorted(holds.items(), key=lambda hold: -hold[1])[:3])


def _fell_short(sample: Sample) -> bool:
    """Whether the host was slower than planned for, so that the GPU caught up with it."""
    if pace_before_a_full_queue(sample) is not None:  # a longer hold would cover no more
        return False
    parts, is_held = [], False
    for part in segments(sample.step, sample):
        if part.kind in ("hold", "wait", "blocking copy"):  # a sync ends what a hold covers
            is_held = part.kind == "hold"
        elif is_held:
            parts.append(part)
    return sum(part.exposed for part in parts) > 0.2 * sum(part.host for part in parts)


def _disagree(held: deque[Sample]) -> bool:
    """Whether the GPU's work varies so much from step to step that another hold is worth it."""
    busy = [
        sum(part.device for part in segments(sample.step, sample) if part.kind == "host")
        for sample in held
    ]
    return len(busy) == 1 or max(busy) > 1.1 * min(busy) + 0.1


class Sampler:
    def __init__(self, core: native.Registry, is_on: bool) -> None:
        self._core = core
        self._is_on = is_on
        self.held_steps = 0
        self._steps = -core.warmup_left
        self.countdown = self._planned = 2 - self._steps if is_on and core.enabled else _NEVER
        self._probe: Probe | None = None
        self._unread: deque[Probe] = deque(maxlen=4)
        self._traced: deque[Sample] = deque(maxlen=4)
        self._held: deque[Sample] = deque(maxlen=8)
        self._disturbed: deque[int] = deque(maxlen=64)
        self.load = LoaderLoad()
        self._holds: dict[int, float] = {}
        self._last_holds: dict[int, float] = {}
        self._steps_vary = False

    def tick(self) -> None:
        """Call it after a step, when the countdown gets to zero."""
        self._steps += self._planned
        try:
            self.stop()
            self._read(plans=True)
            if self._holds and not native.is_profiling():  # a hold would be in the user's trace
                self._start(self._holds)
                self._last_holds, self._holds = self._holds, {}
            elif self._steps in _FIRST or self._steps % _THEN_EVERY == 0:
                self.load.look()
                self._start({})
            elif self._steps == 2:
                self.load.look()
        except Exception as error:
            self.stop()
            self.countdown = _NEVER
            warn(f"sampling has stopped, so the diagnosis will know less: {error!r}")
            return
        due = next((n for n in _FIRST if n > self._steps), None)
        wait = due - self._steps if due else _THEN_EVERY - self._steps % _THEN_EVERY
        self.countdown = self._planned = (
            1 if self._probe else min(wait, 2 if self._unread else wait)
        )

    def _start(self, holds: dict[int, float]) -> None:
        if not _one_at_a_time.acquire(blocking=False):
            return
        try:
            recent = [step_from(row).ms for row in self._core.recent_steps(3)]
            seconds = 2 + statistics.median(recent or [0]) / 100
            number = self._core.current_step
            self._probe = Probe(number, seconds, holds)
        except BaseException:
            _one_at_a_time.release()
            raise
        _sampling.add(self)
        self.held_steps += bool(holds)
        self._disturbed.extend(range(number, number + (3 if holds else 2)))

    def stop(self) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.stop()
            _sampling.discard(self)
            _one_at_a_time.release()
            if probe.is_whole and probe.number < self._core.current_step:
                self._unread.append(probe)

    def _read(self, plans: bool) -> None:
        if not self._unread:
            return
        behind = self._core.current_step - self._unread[0].number
        steps = {row[0]: step_from(row) for row in self._core.recent_steps(behind + 6)}
        while self._unread and self._unread[0].number <= max(steps, default=-1):
            probe = self._unread.popleft()
            if probe.number not in steps:  # it had a pause in it
                continue
            sample = probe.sample(steps[probe.number])
            (self._held if sample.holds else self._traced).append(sample)
            is_due = not self._held or self._steps > _THEN_EVERY
            if plans and is_due and sample.step.on_gpu and not sample.holds:
                calm = [step for step in steps.values() if step.number not in self._disturbed]
                times = [step.ms for step in calm[-5:]] or [sample.step.ms]
                if statistics.median(times) >= SHORTEST_HELD_MS:
                    self._holds = _plan_holds(sample, calm[-5:])
                self._steps_vary = max(times) > 1.15 * min(times) + 0.1
            elif plans and sample.holds and len(self._held) != self._held.maxlen:
                if _fell_short(sample):
                    longer = {
                        n: min(1.5 * ms, _LONGEST_HOLD_MS) for n, ms in self._last_holds.items()
                    }
                    self._holds = longer
                elif self._steps_vary or _disagree(self._held):  # two may agree by chance
                    self._holds = self._last_holds
        # A step that the GPU never finishes must not keep us looking.
        if self._unread and behind > _MOST_STEPS:
            self._unread.popleft()

    def recording(self) -> Recording:
        self.stop()
        self._read(plans=False)
        self.load.look()
        rows = self._core.recent_steps(_MOST_STEPS)
        return Recording(
            [step_from(row) for row in rows if row[0] not in self._disturbed],
            [*self._traced, *self._held],
            starts_the_run=sum(point[0] for point in self._core.trend()) <= len(rows) + 10,
            workers=self.load.workers,
            loader_cpu=self.load.cpu,
            is_sampled=self._is_on,
        )


def _stop_all() -> None:
    for sampler in list(_sampling):
        sampler.stop()


os.register_at_fork(after_in_child=_stop_all)
