"""What the trainers' callbacks share."""

from typing import Any

from . import _checks
from ._registry import default
from ._report import Report
from ._session import Session, StrPath


class Pace:
    """Times data, forward, backward and optimizer while training, and ends with a report.

    tensorboard: a folder for logs, written each `every` steps.
    save: a .json or .html file for the report.
    all_ranks: merge the ranks' reports at the end, which is a collective.
    The report is printed unless `verbose` is false, and kept as `.report`.
    """

    def __init__(
        self,
        *,
        tensorboard: StrPath | None = None,
        every: int = 50,
        save: StrPath | None = None,
        all_ranks: bool = False,
        verbose: bool = True,
    ) -> None:
        self.report: Report | None = None
        self._all_ranks = all_ranks
        every = _checks.integer("PaceCallback", "every", every, 1)
        self._session = Session(tensorboard, every, [save] if save else [], verbose)
        self._is_running = False

    def _start(self) -> None:
        self._finish(crashed=True)
        default.reset()
        self._session.start()
        self._is_running = True

    def _finish(self, crashed: bool = False) -> None:
        if self._is_running:
            self._is_running = False
            self.report = self._session.finish(self._all_ranks and not crashed)

    def _note_loss(self, loss: Any) -> None:
        if loss is not None and getattr(loss, "numel", lambda: 1)() == 1:
            default.meter("loss").update(loss)
