"""A stretch of automatic timing that ends in a report: for `torchpace run` and the callbacks."""

import os
import sys
from pathlib import Path

from . import _ranks
from ._auto import Instruments
from ._dispatch import SinkHandle
from ._registry import default
from ._report import Report
from ._sinks import TensorBoardSink
from ._text import warn

_GPU_TIMEOUT_S = 10.0

StrPath = str | os.PathLike[str]


class Session:
    def __init__(
        self, tensorboard: StrPath | None, every: int, save: list[StrPath], prints: bool = True
    ) -> None:
        for path in save:
            if Path(path).suffix.lower() not in (".json", ".html"):
                raise ValueError(f"save: {os.fspath(path)!r} must end in .json or .html")
        self._tensorboard = None if tensorboard is None else Path(tensorboard).absolute()
        self._every = every
        self._save = [Path(path).absolute() for path in save]
        self._prints = prints
        self._instruments: Instruments | None = None
        self._sink: SinkHandle | None = None

    def start(self) -> None:
        if self._tensorboard is not None:
            self._sink = default.add_sink(TensorBoardSink(self._tensorboard), every=self._every)
        if Instruments.installed is None and default._core.enabled:
            self._instruments = Instruments()
            self._instruments.install()

    def finish(self, all_ranks: bool = False) -> Report:
        """Never hangs on the GPU, and turns a failure to save into a warning."""
        if self._instruments is not None:
            self._instruments.remove()
            self._instruments = None
        has_finished = default._core.settle(_GPU_TIMEOUT_S)
        report = default.report(wait=False, all_ranks=all_ranks)
        if self._sink is not None and has_finished:
            self._sink.remove()
        if _ranks.rank_and_size()[0] == 0:
            if self._prints:
                print(f"\n{report}", file=sys.stderr, flush=True)
            for path in self._save:
                try:
                    report.save(path)
                except OSError as error:
                    warn(f"the report was not saved: {error}")
        return report
