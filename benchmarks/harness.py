"""What every benchmark shares: where it runs, how it measures, and how it reports."""

import dataclasses
import importlib
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]

import simcuda  # noqa: E402


@dataclasses.dataclass
class Figure:
    work: str
    ours: str
    peers: str
    result: str
    target: str = ""
    met: bool | None = None
    kind: str = "real"


def emit(*fields: Any, **named: Any) -> None:
    print("FIGURE", json.dumps(dataclasses.asdict(Figure(*fields, **named))), flush=True)


def use_gpu() -> str:
    """Starts CUDA, on the simulator where there is no GPU. Returns the label for figures."""
    if simcuda.is_wanted():
        simcuda.restart()
    import torch

    torch.cuda.synchronize()
    return "simulated" if simcuda.ACTIVE else f"real: {torch.cuda.get_device_name()}"


def peer(module: str) -> Any:
    """An installed peer, or None. Peers that are missing are named in the output."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        print(f"{module} is left out: {error!r}", file=sys.stderr)
        return None


def interleaved(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each contender's own measurement, taking turns after one warm-up round."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


@dataclasses.dataclass
class Ratio:
    """The median over rounds, and its 95% interval by the sign test."""

    median: float
    low: float
    high: float

    def times(self, digits: int = 2) -> str:
        return f"{self.median:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"

    def extra(self) -> str:
        return f"{self.median - 1:+.2%} ({self.low - 1:+.2%} to {self.high - 1:+.2%})"


class Paired:
    """Rounds in which each contender has one turn, in a random order, after one to warm up.

    The contender `twice` has a second turn, as a control: its ratio to itself is pure noise.
    """

    def __init__(self, contenders: dict[str, Callable[[], float]], rounds: int, twice: str) -> None:
        turns, rng = [*contenders.items(), ("control", contenders[twice])], random.Random(0)
        self._samples: dict[str, list[float]] = {name: [] for name, _ in turns}
        for _ in range(rounds + 1):
            for name, measure in rng.sample(turns, len(turns)):
                self._samples[name].append(measure())
        self.medians = {name: statistics.median(self._samples[name][1:]) for name in contenders}
        self.control = self.ratio("control", twice)

    def ratio(self, name: str, to: str) -> Ratio:
        pairs = zip(self._samples[name][1:], self._samples[to][1:], strict=True)
        ratios = sorted(a / b for a, b in pairs)
        count, outside = len(ratios), 0
        while sum(math.comb(count, k) for k in range(outside + 2)) <= 0.025 * 2**count:
            outside += 1
        return Ratio(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def seconds(work: Callable[[], object], per: float = 1) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) / per

    return measure


def hold_the_gil(ms: float) -> None:
    """A fixed amount of this thread's CPU time, so that time lost to other threads shows."""
    end = time.thread_time() + ms / 1e3
    while time.thread_time() < end:
        pass


def show(value_s: float) -> str:
    unit, scale = next(
        (unit, scale)
        for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 0))
        if value_s >= scale
    )
    value = value_s / (scale or 1e-9)
    return f"{value:.{2 if value < 100 else 0}f} {unit}"


def listed(times: dict[str, float], form: Callable[[float], str] = show) -> str:
    return "; ".join(f"{name} {form(value)}" for name, value in times.items())
