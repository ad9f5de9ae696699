"""What the trainers' callbacks share."""

import os
import sys

from .._analysis.ranks.record import DONE
from .._metrics.registry import default, default_recorder
from .._runtime import process
from .._util.warn import harmless
from .._values.report import Report
from .handover import Handover
from .instruments import Instruments
from .outputs import Outputs, StrPath
from .session import Session
from .steps import Steps


class TrainerCallback:
    """Times data, forward, backward and optimizer while training, and ends with a report.

    tensorboard: a folder for logs, written each `every` steps.
    save: a .json or .html file for the report.
    all_ranks: merge the ranks' reports at the end. Ranks that the trainer spawns always are.
    publish: a folder in which each rank keeps its state, for `torchpace top`.
    The report is printed unless `verbose` is false, and kept as `.report`.
    """

    _running: "TrainerCallback | None" = None
    _starts = 0  # in this process
    _handover: Handover | None = None  # an older pickle has none

    def __init__(
        self,
        *,
        tensorboard: StrPath | None = None,
        every: int = 50,
        save: StrPath | None = None,
        all_ranks: bool = False,
        verbose: bool = True,
        publish: StrPath | None = None,
    ) -> None:
        self._handover = Handover()
        self._all_ranks = all_ranks
        outputs = Outputs("PaceCallback", tensorboard, every, [save] if save else [], publish)
        self._session = Session(outputs, verbose)

    @property
    def report(self) -> Report | None:
        """The report of the latest training, once that has ended."""
        if self._handover and (spawned := self._handover.take()):
            self.report = spawned
        if TrainerCallback._running is self and _has_run_out_of_memory():
            return default.report(wait=False)
        return vars(self).get("report")

    @report.setter
    def report(self, report: Report | None) -> None:
        vars(self)["report"] = report

    @harmless("nothing is timed")
    def _start(self, steps_so_far: int, began_ns: int | None = None) -> None:
        if TrainerCallback._running is not None:  # not every trainer says that it has failed
            TrainerCallback._running._finish("an error")
        if is_under_run := Instruments.installed is not None:
            Instruments.installed.steps.finish()
        default_recorder.reset(default_recorder.core.began_ns if is_under_run else began_ns)
        default_recorder.resume_at(steps_so_far)
        TrainerCallback._running, self._pid = self, os.getpid()
        self._session.start()
        process.at_exit(_finish_after_a_crash)
        if self._all_ranks or (self._handover and self._handover.is_in_a_child):
            TrainerCallback._starts += 1
            self._session.merge_ranks(f"callback{self._starts}", shares_the_report=True)
        if Instruments.installed is not None:
            Instruments.installed.steps = Steps(finds_ends=False)

    @property
    def _steps(self) -> Steps | None:
        """None unless this callback is running."""
        instruments = Instruments.installed if TrainerCallback._running is self else None
        return instruments.steps if instruments else None

    @harmless("there is no report")
    def _finish(self, ending: str = DONE, error: BaseException | None = None) -> None:
        if TrainerCallback._running is self:
            self._session.note(error)
            self.report = report = self._session.finish(ending)
            if self._handover:
                self._handover.give(report)
            TrainerCallback._running = None  # if that failed, the next start tries again


def _has_run_out_of_memory() -> bool:
    """In the step that is still open."""
    failure = default_recorder.memory and default_recorder.memory.failure
    return bool(failure and failure.step > default_recorder.core.index)


def _finish_after_a_crash() -> None:
    """For a trainer that does not say so."""
    running, error = TrainerCallback._running, getattr(sys, "last_value", None)
    if running is not None and running._pid == os.getpid():
        running._finish(type(error).__name__ if error else "an error", error)
