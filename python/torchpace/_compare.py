"""Which run is faster, and which stage explains it."""

import math
import os
import reprlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _plain
from ._report import Report
from ._text import milliseconds, number, paragraphs, table

_UNTIMED = "(untimed)"
_NOISE_FLOOR = 0.02  # two runs of the same thing differ by more than their steps suggest
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Entry:
    label: str
    setting: dict[str, Any] = field(default_factory=dict)
    throughput: float | None = None  # None where it failed
    spread: float | None = None  # the standard deviation between repeats, or parts of one run
    step_ms: float | None = None
    limiting_stage: str | None = None
    bottleneck: str | None = None
    change: float | None = None  # in throughput, against the reference: -0.1 is 10% lower
    within_noise: bool = True
    explained_by: str | None = None
    error: str | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    unit: str  # such as "samples/s"
    reference: str  # the label that changes are against
    entries: list[Entry]

    @property
    def best(self) -> Entry:
        return max(self.entries, key=lambda entry: entry.throughput or -1)

    def to_dict(self) -> dict[str, Any]:
        data = _plain.dump(self)
        for entry, row in zip(self.entries, data["entries"], strict=True):
            row["setting"] = {
                name: value if isinstance(value, str | int | float | None) else repr(value)
                for name, value in entry.setting.items()
            }
        return {"format": "torchpace.comparison", "version": 1, **data}

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, or as an HTML page with a plot."""
        from ._html import comparison_page

        _plain.save("comparison.save", path, self.to_dict, lambda: comparison_page(self))

    def _verdict(self) -> str:
        ran = [entry for entry in self.entries if entry.error is None]
        if len(ran) > 1 and all(entry.within_noise for entry in ran):
            return "No clear winner"
        return f"Fastest: {self.best.label}"

    def _rows(self) -> list[list[str]]:
        rows = [["run", self.unit, "spread", "step ms", "limited by", "bottleneck"]]
        rows[0].append(f"against {self.reference}")
        for entry in self.entries:
            if entry.error is not None:
                verdict = f"failed: {entry.error}"
            elif entry.label == self.reference:
                verdict = "-"
            elif entry.within_noise:
                verdict = f"{entry.change:+.1%}, within the noise"
            else:
                verdict = f"{entry.change:+.1%}, in {entry.explained_by}"
            figures = number(entry.throughput), number(entry.spread), milliseconds(entry.step_ms)
            limits = entry.limiting_stage or "-", entry.bottleneck or "-"
            rows.append([entry.label, *figures, *limits, verdict])
        return rows

    def __repr__(self) -> str:
        return f"{table(self._rows(), (0, 4, 5, 6))}\n\n{paragraphs([self._verdict() + '.'])}"

    def _repr_html_(self) -> str:
        from ._html import comparison_fragment

        return comparison_fragment(self)


def _stage_times(report: Report) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds a step, less children's: on its own path, and on other threads or streams."""
    typical = report.typical_step
    on_path = {bar.name.split("/")[0] for bar in typical.host} if typical else None
    path: dict[str, float] = {_UNTIMED: report.step_ms.mean}
    beside: dict[str, float] = {}
    for name, timer in sorted(report.timers.items()):
        if timer.share is None:
            continue
        ms = timer.share * report.step_ms.mean
        is_on_path = (
            on_path is None or name.split("/")[0] in on_path or timer.count < report.steps / 2
        )
        if not is_on_path and timer.device_ms and timer.device_ms.sum:
            ms *= max(timer.host_ms.sum / timer.device_ms.sum, 1)
        stages = path if is_on_path else beside
        parents = [other for other in stages if name.startswith(other + "/")]
        if parents or is_on_path:
            stages[max(parents, key=len, default=_UNTIMED)] -= ms
        stages[name] = ms
    return path, beside


class Measured:
    """One or more reports of the same thing."""

    def __init__(self, reports: Sequence[Report], rate: str | None) -> None:
        values = [r.rates[rate] if rate else 1e3 / r.step_ms.mean for r in reports]
        self.throughput = statistics.median(values)
        self.report = reports[values.index(statistics.median_low(values))]
        if len(values) == 1:
            values = self._parts_of_the_run()
        self.spread = statistics.stdev(values) if len(values) > 1 else 0.0
        self.error = self.spread / math.sqrt(len(values) or 1)
        self.path, self.beside = _stage_times(self.report)

    def _parts_of_the_run(self) -> list[float]:
        points = self.report.trend
        size = max(len(points) // 8, 1)
        parts = [points[i : i + size] for i in range(0, len(points), size)]
        means = [statistics.fmean(point.mean_ms for point in part) for part in parts]
        # The first part holds the start-up, which is no noise.
        return [self.throughput * self.report.step_ms.mean / ms for ms in means[1:] if ms > 0]

    def behind(self, stage: str) -> str:
        """A stage that only waits for another thread or stream gives way to what it waits for."""
        other = max(self.beside, key=self.beside.__getitem__, default=None)
        waits = stage == _UNTIMED or "data" in stage.split("/") or "wait" in stage
        return (
            other
            if other and waits and self.beside[other] > 0.6 * self.path.get(stage, 0)
            else stage
        )

    def cost(self, stage: str) -> float:
        """Seconds for a unit of throughput, so that batch sizes can differ."""
        return self.path.get(stage, 0.0) / self.report.step_ms.mean / self.throughput

    def entry(self, label: str, setting: dict[str, Any], reference: "Measured") -> Entry:
        change = self.throughput / reference.throughput - 1
        noise = _STANDARD_ERRORS * math.hypot(self.error, reference.error) / reference.throughput
        within_noise = abs(change) <= max(noise, _NOISE_FLOOR)
        slower, faster = (self, reference) if change < 0 else (reference, self)
        stage = max(slower.path, key=lambda name: slower.cost(name) - faster.cost(name))
        return Entry(
            label,
            setting,
            self.throughput,
            self.spread,
            self.report.step_ms.mean,
            self.behind(max(self.path, key=self.path.__getitem__)),
            self.report.diagnosis.bottleneck,
            change,
            within_noise,
            None if within_noise else slower.behind(stage),
        )


def common_rate(reports: Sequence[Report]) -> str | None:
    """The count that all of them have, tokens and samples first; None for steps."""
    names = [name for name in reports[0].rates if all(r.rates.get(name, 0) > 0 for r in reports)]
    return min(names, key=lambda name: (name != "tokens", name != "samples"), default=None)


def compare(*reports: Report | str | os.PathLike[str]) -> Comparison:
    """Reports, or saved ones, against the first."""
    if len(reports) < 2:
        raise ValueError(f"compare: it takes two reports or more, and got {len(reports)}")
    loaded: dict[str, Report] = {}
    for position, report in enumerate(reports):
        if not isinstance(report, Report | str | os.PathLike):
            raise TypeError(f"compare: expected a Report or a path, not {reprlib.repr(report)}")
        label = f"report {position}" if isinstance(report, Report) else os.fspath(report)
        label += f" ({position})" * (label in loaded)
        loaded[label] = report if isinstance(report, Report) else Report.load(report)
        if not loaded[label].step_ms.mean > 0:
            raise ValueError(f"compare: {label} has no timed steps; call step() in its loop")
    rate = common_rate(list(loaded.values()))
    measured = {label: Measured([report], rate) for label, report in loaded.items()}
    first = next(iter(measured))
    entries = [each.entry(label, {}, measured[first]) for label, each in measured.items()]
    return Comparison(f"{rate or 'steps'}/s", first, entries)
