"""Cuts steps into segments, and adds those up by the timer that they fall under.

Between two marks the GPU first works off its lag. Only the host time beyond that is *exposed*: the
GPU may have idled then, and at no other time.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from .._report import UNTIMED
from .recording import Moment, Recording, Sample, Step

DRY_MS = 0.05  # a lag below this is an empty queue
_RETURN_MS = 0.2  # from the end of a sync to the next line of the script


class Segment(NamedTuple):
    timer: str
    kind: str  # "host", or in a sample also "wait", "copy", "blocking copy" or "hold"
    begin: tuple[float, float]
    end: tuple[float, float]

    @property
    def host(self) -> float:
        return self.end[0] - self.begin[0]

    @property
    def device(self) -> float:
        return self.end[1] - self.begin[1]

    @property
    def exposed(self) -> float:
        return max(self.end[0] - self.begin[1], 0.0)

    @property
    def ends_dry(self) -> bool:
        return self.end[1] - self.end[0] < max(DRY_MS, 0.1 * self.exposed)


def _special_parts(sample: Sample) -> Iterator[tuple[str, Moment, Moment]]:
    for begin, end in sample.holds:
        yield "hold", begin, end
    inside = set()
    for begin, end in sample.copies:
        waits = {wait for wait in sample.waits if begin[0] <= wait.end <= end[0]}
        inside |= waits
        yield "blocking copy" if waits else "copy", begin, end
    for wait in sample.waits:
        if wait not in inside:  # the GPU gets to the start of a wait when it ends
            yield "wait", (wait.begin, wait.end), (wait.end, wait.end)


def segments(step: Step, sample: Sample | None = None) -> list[Segment]:
    """Without a GPU, the device's clock is the host's."""
    marks: list[tuple[Moment, int, str, bool]] = []
    for name, begin, end in step.spans:
        if not step.on_gpu or end[1] is not None:
            marks += [(begin, 1, name, True), (end, -1, name, True)]
    for kind, begin, end in _special_parts(sample) if sample and step.on_gpu else ():
        marks += [(begin, 1, kind, False), (end, -1, kind, False)]
    marks += [(moment, 0, "", False) for moment in (sample.marks if sample else ())]
    marks = [mark for mark in marks if step.begin[0] <= mark[0][0] <= step.end[0]]
    marks.sort(key=lambda mark: mark[0][0])

    timers, kinds = [UNTIMED], ["host"]
    points, labels = [], []
    reached = float("-inf")
    for (host, device), change, name, is_timer in [
        (step.begin, 0, "", True),
        *marks,
        (step.end, 0, "", True),
    ]:
        reached = max(reached, host, device or 0.0) if step.on_gpu else host
        stack = timers if is_timer else kinds
        if change > 0:
            stack.append(name)
        elif change < 0 and name in stack[1:]:
            stack.remove(name)
        points.append((host, reached))
        labels.append((timers[-1], kinds[-1]))
    return [Segment(*label, *ends) for label, ends in zip(labels, pairwise(points), strict=False)]


def steady_steps(recording: Recording) -> list[Step]:
    """Leaves out warm-up, and slow steps that do not recur, such as compilations."""
    steps = recording.steps
    if recording.starts_the_run:
        steps = steps[min(max(2, len(steps) // 10), len(steps) // 2) :]
    if not steps:
        return []
    steps = [step for step in steps if step.on_gpu == steps[-1].on_gpu]
    # The median of the later half, because warm-up may have filled the earlier one.
    usual = statistics.median(step.ms for step in steps[len(steps) // 2 :])
    slow = [i for i, step in enumerate(steps) if step.ms > 3 * usual]
    if slow and slow[-1] < len(steps) / 2:
        return steps[slow[-1] + 1 :]
    return [step for i, step in enumerate(steps) if i not in slow] if len(slow) == 1 else steps


@dataclass
class Stage:
    """Means for a step, of what lies under one timer and under none of its children."""

    host: float = 0.0
    device: float = 0.0
    exposed: float = 0.0
    dry: float = 0.0  # the part of `exposed` after which the GPU's queue was empty
    # From traced steps:
    working: float = 0.0  # host time other than waits
    working_exposed: float = 0.0
    waiting: float = 0.0
    waiting_exposed: float = 0.0
    copying: float = 0.0  # device time
    foreign: float = 0.0
    idle_after_sync: float = 0.0  # a sync empties the queue, and nothing is launched for this long
    off_cpu: float = 0.0
    communicates: bool = False
    # From held steps: the GPU's own time for the stage's work, as an estimate and as a bound.
    busy: float | None = None
    busy_at_most: float = math.inf

    @property
    def sure_idle(self) -> float:
        return max(self.device - self.busy_at_most - self.copying, self.idle_after_sync)


def _overlap(segment: Segment, begin: float, end: float) -> float:
    return max(min(segment.end[0], end) - max(segment.begin[0], begin), 0.0)


def _add_traced(stages: dict[str, Stage], sample: Sample, weight: float) -> None:
    for segment in segments(sample.step, sample):
        stage = stages[segment.timer]
        if segment.kind in ("wait", "blocking copy"):
            stage.waiting += segment.host * weight
        if segment.kind == "blocking copy":
            stage.copying += segment.device * weight
        elif segment.kind == "copy":
            stage.copying += max(segment.device - segment.exposed, 0) * weight
        if segment.kind in ("host", "copy"):
            stage.working += segment.host * weight
            stage.working_exposed += segment.exposed * weight
        for begin, end, off_cpu in sample.foreign:
            share = _overlap(segment, begin, end) * weight
            if end - begin > 0.15 * sample.step.ms:  # short ones are the cost of launching
                stage.foreign += share
            if any(0 <= begin - wait.end < _RETURN_MS for wait in sample.waits):
                stage.idle_after_sync += share
            stage.off_cpu += share * off_cpu / (end - begin)
        stage.communicates |= any(
            segment.begin[0] <= time <= segment.end[0] for time in sample.collectives
        )
    for segment in segments(sample.step):
        stages[segment.timer].waiting_exposed += segment.exposed * weight


def pace_before_a_full_queue(sample: Sample) -> float | None:
    """The GPU's time for a millisecond of launching, where the host got stuck behind a hold.

    The driver queues only about a thousand launches, so a hold can cover no more than that.
    """
    parts = [part for part in segments(sample.step, sample) if part.kind == "host"]
    for (begin, _), (_, end) in sample.holds:
        stuck = next((part for part in parts if end and part.begin[0] < end < part.end[0]), None)
        if end is None or stuck is None or end - stuck.begin[0] < 0.1 * (end - begin):
            continue
        covered = [part for part in parts if begin < part.end[0] <= stuck.begin[0]]
        if launching := [part for part in covered if part.device > 0.02 * part.host]:
            host = sum(part.host for part in launching)
            if host > 1 and len(launching) > 1:
                return sum(part.device for part in launching) / host
    return None


def _add_held(stages: dict[str, Stage], samples: Sequence[Sample]) -> None:
    found: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for sample in samples:
        pace = pace_before_a_full_queue(sample)
        by_timer: dict[str, list[Segment]] = defaultdict(list)
        own = {begin[0] for begin, _ in sample.holds}  # what leads up to a hold is our own work
        for part in segments(sample.step, sample):
            if part.kind == "host" and part.timer in stages and part.end[0] not in own:
                by_timer[part.timer].append(part)
        for timer, parts in by_timer.items():
            bound = sum(part.device for part in parts)
            if pace is not None:
                kept_up = [part for part in parts if part.exposed and part.ends_dry]
                idle = sum(min(part.device, part.exposed) for part in kept_up) * max(1 - pace, 0)
                found[timer].append((bound - idle, bound))
            # A hold that was too short still gives a bound, if it covered most of the stage.
            elif sum(part.exposed for part in parts) <= 0.3 * stages[timer].working + DRY_MS:
                found[timer].append((bound, bound))
    for timer, values in found.items():
        # A collective also waits out the holds of other ranks, which may be longer than ours.
        stage = stages[timer]
        stage.busy, stage.busy_at_most = (
            min(ms) if stage.communicates else statistics.mean(ms)
            for ms in zip(*values, strict=True)
        )


def add_up(steps: Sequence[Step], samples: Sequence[Sample]) -> dict[str, Stage]:
    stages: dict[str, Stage] = defaultdict(Stage)
    for step in steps:
        for segment in segments(step):
            stage = stages[segment.timer]
            stage.host += segment.host / len(steps)
            stage.device += segment.device / len(steps)
            stage.exposed += segment.exposed / len(steps)
            if segment.ends_dry:
                stage.dry += segment.exposed / len(steps)
    traced = [sample for sample in samples if not sample.holds]
    for sample in traced:
        _add_traced(stages, sample, 1 / len(traced))
    for stage in stages.values():
        stage.waiting_exposed = max(stage.waiting_exposed - stage.working_exposed, 0.0)
    _add_held(stages, [sample for sample in samples if sample.holds])
    return dict(stages)
