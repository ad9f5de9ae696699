"""The result of `compare` and `sweep`: a plain value."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

from . import _plain
from ._html import comparison_fragment, comparison_page
from ._text import milliseconds, number, paragraphs, table


def _in_json(value: Any) -> Any:
    is_plain = isinstance(value, str | int | None) or (
        isinstance(value, float) and math.isfinite(value)
    )
    return value if is_plain else repr(value)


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
        entries = [
            replace(entry, setting={name: _in_json(v) for name, v in entry.setting.items()})
            for entry in self.entries
        ]
        data = _plain.dump(replace(self, entries=entries))
        return {"format": "torchpace.comparison", "version": 1, **data}

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, or as an HTML page with a plot."""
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
        return comparison_fragment(self)
