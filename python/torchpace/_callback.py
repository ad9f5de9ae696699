"""What the trainers' callbacks share."""

from ._core import native
from ._outputs import Outputs, StrPath
from ._registry import default
from ._report import Report
from ._session import Session


class Pace:
    """Times data, forward, backward and optimizer while training, and ends with a report.

    tensorboard: a folder for logs, written each `every` steps.
    save: a .json or .html file for the report.
    all_ranks: merge the ranks' reports at the end, which is a collective.
    The report is printed unless `verbose` is false, and kept as `.report`.
    """

    _running: "Pace | None" = None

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
        outputs = Outputs("PaceCallback", tensorboard, every, [save] if save else [])
        self._session = Session(outputs, verbose)

    def _start(self, steps_so_far: int) -> None:
        if Pace._running is not None:  # not every trainer says that it has failed
            Pace._running._finish(crashed=True)
        default.reset()
        default._core.restore_steps(0, steps_so_far, native.Stats())  # logs go on after a resume
        self._session.start()
        Pace._running = self

    def _finish(self, crashed: bool = False) -> None:
        if Pace._running is self:
            Pace._running = None
            self.report = self._session.finish(self._all_ranks and not crashed)
