"""What every benchmark shares: where it runs, how it measures, and how it reports."""

import dataclasses
import importlib
import json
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
