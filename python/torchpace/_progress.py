"""A progress bar that costs nothing unless the work turns out to be long."""

import sys
import time
from typing import Any

from ._text import printable

_DELAY_S = 0.5


class Progress:
    """`show=None` shows the bar only on a terminal."""

    def __init__(self, label: str, total: int | None, unit: str, show: bool | None = None) -> None:
        self._options = {"desc": printable(label), "total": total, "unit": unit}
        self._show = sys.stderr is not None and sys.stderr.isatty() if show is None else show
        self._start = time.monotonic()
        self._done = 0
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def add(self, amount: int = 1) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self._show and time.monotonic() - self._start > _DELAY_S:
            from tqdm import tqdm

            options: Any = {**self._options, "unit_scale": self._options["unit"] == "B"}
            self._bar = tqdm(initial=self._done, leave=False, **options)
