"""The evidence: recent steps on one timeline, and a closer look at a few. Times are in ms."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Moment = tuple[float, float | None]  # when the host got there, and when the GPU did


class Span(NamedTuple):
    name: str
    begin: Moment
    end: Moment


class Step(NamedTuple):
    number: int
    begin: Moment
    end: Moment
    spans: list[Span]

    @property
    def on_gpu(self) -> bool:
        return self.begin[1] is not None and self.end[1] is not None

    @property
    def ms(self) -> float:
        if self.begin[1] is None or self.end[1] is None:
            return self.end[0] - self.begin[0]
        return self.end[1] - self.begin[1]


class Wait(NamedTuple):
    """The host waiting for the GPU."""

    begin: float
    end: float
    file: str
    line: int
    call: str


@dataclass
class Sample:
    """A step that was traced. If it has holds, the GPU was kept back while the host ran ahead."""

    step: Step
    waits: list[Wait] = field(default_factory=list)
    copies: list[tuple[Moment, Moment]] = field(default_factory=list)
    holds: list[tuple[Moment, Moment]] = field(default_factory=list)
    foreign: list[tuple[float, float, float]] = field(default_factory=list)  # and ms off the CPU
    collectives: list[float] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # the syncs after which a hold can start
    marks: list[Moment] = field(default_factory=list)  # further points in a step that has holds


@dataclass
class Recording:
    steps: list[Step]  # without those that sampling disturbed
    samples: list[Sample] = field(default_factory=list)
    starts_the_run: bool = True  # whether the first of the steps may be warm-up
    workers: int = 0  # processes that load
    loader_cpu: float | None = None  # how much of the time they, or the fetch thread, want a CPU
    prefetch_copy_ms: float | None = None  # a step's; None without prefetch
    prefetch_fetch_ms: float = 0.0  # a step's, on the fetch thread
    is_sampled: bool = True


def step_from(row: Any) -> Step:
    number, begin, end, spans = row
    return Step(number, begin, end, [Span(*span) for span in spans])
