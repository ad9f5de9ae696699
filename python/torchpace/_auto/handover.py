"""Gets a report from a spawned rank 0 to the process that made its callback."""

import contextlib
import multiprocessing
import os
import secrets
import tempfile
import weakref
from pathlib import Path

from .._util import ranks
from .._util.warn import harmless
from .._values.report import Report


def _remove(path: Path, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            path.unlink()


class Handover:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._name = f"torchpace-{secrets.token_hex(16)}.json"
        self._watch()

    @property
    def _path(self) -> Path:
        return Path(tempfile.gettempdir(), self._name)

    @harmless("a report may stay in the temporary folder")
    def _watch(self) -> None:
        weakref.finalize(self, _remove, self._path, self._pid)

    @property
    def is_in_a_child(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._pid

    @harmless("the parent's callback gets no report")
    def give(self, report: Report) -> None:
        if self.is_in_a_child and ranks.rank_and_size()[0] == 0:
            report.save(self._path)

    @harmless("the spawned ranks' report is lost")
    def take(self) -> Report | None:
        if os.getpid() != self._pid or not self._path.exists():
            return None
        report = Report.load(self._path)
        self._path.unlink()
        return report
