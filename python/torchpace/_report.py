"""The report: a plain value, which needs neither torch nor the native module."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ._files import replacing

_FORMAT, _VERSION = "torchpace.report", 1


def whole(value: float) -> float:
    """An int where the value is one, as counts usually are."""
    return int(value) if value.is_integer() else value


@dataclass(frozen=True)
class Statistics:
    """Percentiles are within 1%, and the rest is exact. While empty, mean to p99 are NaN."""

    count: float
    sum: float
    mean: float
    min: float
    max: float
    p50: float
    p90: float
    p99: float
    nonfinite: int = 0


@dataclass(frozen=True)
class TimerReport:
    count: int
    host_ms: Statistics
    device_ms: Statistics | None
    share: float | None  # of step time; on the device where that was timed
    slowest_rank: int | None = None
    fastest_rank: int | None = None


@dataclass(frozen=True)
class PrefetchReport:
    """Times and bytes are means for a batch. `empty` counts the batches that were not ready."""

    batches: int
    empty: int
    bytes: float
    fetch_ms: float
    staging_ms: float
    copy_ms: float


@dataclass(frozen=True, repr=False)
class Report:
    steps: int
    step_ms: Statistics
    timers: dict[str, TimerReport]
    meters: dict[str, Statistics]
    rates: dict[str, float]
    prefetch: PrefetchReport | None = None
    skipped: dict[str, int] = field(default_factory=dict)  # what was not measured, by reason
    notes: list[str] = field(default_factory=list)
    rank: int | None = 0  # None: all ranks, merged
    world_size: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values: what is NaN here is None there."""
        return {"format": _FORMAT, "version": _VERSION, **_json_safe(asdict(self))}

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != ".json":
            raise ValueError(f"report.save: {os.fspath(path)!r} must end in .json")
        with replacing(Path(path)) as file:
            file.write((json.dumps(self.to_dict(), indent=1) + "\n").encode())

    def __repr__(self) -> str:
        from ._report_text import render

        return render(self)


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
