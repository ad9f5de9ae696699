"""A stretch of automatic timing that ends in a report: for `torchpace run` and the callbacks."""

from collections.abc import Callable

from .._analysis.ranks.record import DONE
from .._metrics.registry import default, default_recorder
from .._publishing.gathering import gathered
from .._publishing.publisher import Publisher
from .._publishing.store import StoreBoard
from .._runtime import signals
from .._runtime.core import native
from .._sinks.dispatcher import SinkHandle
from .._sinks.writers import TensorBoardSink
from .._util import ranks
from .._util.terminal import say
from .._util.warn import harmless, warn
from .._values.report import Report
from .instruments import Instruments
from .outputs import Outputs

_GPU_TIMEOUT_S = 10.0
_PATIENCE_S = 60.0  # with the other ranks, once this one is done
_IN_A_HURRY_S = 2.0  # for each wait, after a crash or a signal


class Session:
    # A copy, as in a spawned worker, is not running. Older pickles lack the later of these.
    _instruments: Instruments | None = None
    _sink: SinkHandle | None = None
    _publisher: Publisher | None = None
    _shares_the_report = _is_nested = _is_finishing = False
    instead: Callable[[], Report | None] | None = None  # a report to show in place of its own

    def __init__(self, outputs: Outputs, prints: bool = True) -> None:
        self._outputs = outputs
        self._prints = prints

    def __getstate__(self) -> dict[str, object]:
        return {"_outputs": self._outputs, "_prints": self._prints}

    @harmless("TensorBoard gets no logs")
    def _start_logging(self) -> None:
        if (folder := self._outputs.tensorboard) is not None:
            self._sink = default.add_sink(TensorBoardSink(folder), every=self._outputs.every)

    def start(self, module_depth: int | None = None) -> None:
        self._start_logging()
        self._is_nested, self._is_finishing = Instruments.installed is not None, False
        self._publisher = None
        if not default_recorder.core.enabled:
            return
        if not self._is_nested:
            default_recorder.is_stepped_by_hand = False
            self._instruments = Instruments(module_depth)
            self._instruments.install()
        if self._outputs.publish is not None:
            self._start_publishing()
        signals.add(self._on_signal)

    @harmless("nothing is published")
    def _start_publishing(self) -> None:
        self._publisher = Publisher(self._outputs.publish)

    def stop_publishing(self) -> None:
        """This process turns out to be no rank."""
        if self._publisher is not None:
            self._publisher.stop()
            self._publisher = None

    def merge_ranks(self, name: str, shares_the_report: bool = False) -> None:
        """Every rank calls it with the same name. Rank 0 gets the report, or all do."""
        if self._publisher is None and default_recorder.core.enabled:
            self._start_publishing()
        if self._publisher is not None and self._publisher.board is None:
            self._publisher.board, self._shares_the_report = StoreBoard(name), shares_the_report

    @harmless("the ranks are not merged")
    def _merged(self, ending: str | None, signal: str = "") -> Report | None:
        if (publisher := self._publisher) is not None:
            publisher.finish(ending) if ending else publisher.note_signal(signal)
            if publisher.board and ending == DONE:
                return gathered(publisher, _PATIENCE_S, self._shares_the_report)
            if publisher.board:
                return gathered(publisher, _IN_A_HURRY_S, for_all=False)
        return None

    def _report(self, ending: str | None, signal: str = "") -> Report:
        own = default.report(wait=False)  # before any waiting for others
        return self._merged(ending, signal) or (self.instead and self.instead()) or own

    def _deliver(self, report: Report, is_the_end: bool) -> None:
        if ranks.rank_and_size()[0] != 0:
            return
        for path in self._outputs.save:
            try:
                report.save(path)
            except OSError as error:
                warn(f"the report was not saved: {error}")
        if is_the_end and self._prints and not self._is_nested:  # else `torchpace run` prints it
            say(f"\n{report}")

    def _on_signal(self, name: str, ends: bool) -> None:
        """If the script handles the signal, it may yet be killed before it ends."""
        if self._is_finishing and not ends:
            return
        default_recorder.core.settle(_IN_A_HURRY_S)
        report = self._report(name if ends else None, name)
        if ends or not self._is_finishing:
            self._deliver(report, ends)
        if ends:
            default_recorder.sinks.flush(0, _IN_A_HURRY_S)

    @harmless("the report will not say what held the memory")
    def note(self, error: BaseException | None) -> None:
        """The one that ends the run."""
        if error is not None:
            default_recorder.note_failure(error, native.innermost_timer(), is_the_end=True)

    def finish(self, ending: str = DONE) -> Report:
        """Never hangs on the GPU or another rank, and turns a failure to save into a warning."""
        self._is_finishing = True
        if self._instruments is not None:
            self._instruments.remove()
            self._instruments = None
        elif Instruments.installed is not None:
            Instruments.installed.steps.finish()
            Instruments.installed.steps.finds_ends = True  # the script may train on by itself
        has_finished = default_recorder.core.settle(_GPU_TIMEOUT_S)
        report = self._report(ending)
        if self._sink is not None and has_finished:
            self._sink.remove()
        self._deliver(report, is_the_end=True)
        signals.remove(self._on_signal)
        return report
