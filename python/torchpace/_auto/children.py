"""Times the ranks that a script starts itself, through `mp.spawn` or Lightning."""

import base64
import copy
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch.multiprocessing

from .._analysis.ranks.folder import read_folder
from .._analysis.ranks.merge import report_of
from .._metrics.registry import default_recorder
from .._publishing.gathering import wait_for_ranks
from .._runtime import process
from .._util import ranks
from .._util.warn import harmless, hide_this_frame
from .._values.report import Report
from .instruments import Instruments
from .patches import Patches
from .session import Session

_LOSS = "the ranks that the script starts are not timed"
_PATIENCE_S = 3.0  # they have mostly ended by then
_LIGHTNING = ("lightning.fabric", "lightning_fabric")
_LIGHTNINGS_COMMANDS = ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")

MakeWatch = Callable[[Any], AbstractContextManager[None]]


@dataclass
class _Rank:
    """Stands in for the function that `mp.spawn` runs."""

    function: Callable[..., Any]
    watch: MakeWatch
    options: Any
    count: int

    def __call__(self, index: int, *args: Any) -> Any:
        if Instruments.installed is not None:  # the parent's, after a fork
            Instruments.installed.abandon()
        ranks.assume(index, self.count)
        with self.watch(self.options):
            try:
                return self.function(index, *args)
            except BaseException as error:
                hide_this_frame(error)
                raise


class Children:
    def __init__(
        self, options: Any, watch: MakeWatch, session: Session, merge_ranks: Callable[[], object]
    ) -> None:
        self._options, self._watch = options, watch
        self._session, self._merge_ranks = session, merge_ranks
        self._pid = os.getpid()
        self._folder: str | None = None  # where spawned ranks publish
        self._is_temporary = False
        self._patches = Patches()
        spawning = sys.modules["torch.multiprocessing.spawn"]
        self._patches.add(spawning, "start_processes", self._spawning, torch.multiprocessing)
        self._patches.add(spawning.ProcessContext, "join", self._joining)
        for package in _LIGHTNING:
            name = f"{package}.strategies.launchers.subprocess_script"
            process.when_imported(name, lambda name=name: self._follow_lightning(name))  # type: ignore[misc]

    def remove(self) -> None:
        self._patches.remove()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder and self._is_temporary:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _for_a_rank(self, publish: str | None, all_ranks: bool) -> Any:
        """The report is this process's to print and save."""
        outputs = copy.copy(self._options.outputs)
        outputs.save, outputs.publish = [], publish
        return replace(self._options, outputs=outputs, all_ranks=all_ranks, prints=False)

    @harmless(_LOSS)
    def _as_a_rank(self, function: Any, count: int) -> _Rank | None:
        if os.getpid() != self._pid or ranks.has_group():  # a rank's helpers are no ranks
            return None
        self._folder = self._folder or self._options.outputs.publish
        if self._folder is None:
            self._folder, self._is_temporary = tempfile.mkdtemp(prefix="torchpace-"), True
        if not default_recorder.core.steps:
            self._session.stop_publishing()
        self._session.instead = self._report
        return _Rank(function, self._watch, self._for_a_rank(self._folder, False), count)

    def _spawning(self, original: Any) -> Any:
        def start(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **named: Any) -> Any:
            try:
                return original(self._as_a_rank(fn, nprocs) or fn, args, nprocs, *rest, **named)
            except BaseException as error:
                hide_this_frame(error)
                raise

        return start

    def _joining(self, original: Any) -> Any:
        def join(*args: Any, **kwargs: Any) -> Any:
            try:
                have_ended = original(*args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise
            steps = self._options.steps
            if have_ended and steps and (report := self._report()) and report.steps >= steps:
                raise SystemExit(0)  # the ranks have, and the script may wait for their results
            return have_ended

        return join

    @harmless("the report lacks the ranks that the script started")
    def _report(self) -> Report | None:
        """None where this process has trained, or the others have not."""
        folder = self._folder
        if folder is None or not os.path.isdir(folder) or os.getpid() != self._pid:
            return None
        job = wait_for_ranks(lambda _: read_folder("run", folder), _PATIENCE_S)
        report = report_of(job) if job.results() else None
        own_steps = default_recorder.core.steps * (
            default_recorder.is_stepped_by_hand or default_recorder.has_trained
        )
        return report if report and report.steps > own_steps else None

    @harmless(_LOSS)
    def _follow_lightning(self, module: str) -> None:
        """Without these names, only rank 0 is timed."""
        for name in _LIGHTNINGS_COMMANDS:
            if hasattr(sys.modules[module], name):
                self._patches.add(sys.modules[module], name, self._commanding)

    def _commanding(self, original: Any) -> Any:
        def command(*args: Any, **kwargs: Any) -> Any:
            found = original(*args, **kwargs)
            if isinstance(found, tuple):  # with Hydra's folder
                return self._under_run(found[0]) or found[0], *found[1:]
            return self._under_run(found) or found

        return command

    @harmless(_LOSS)
    def _under_run(self, command: list[str]) -> list[str]:
        """This process is rank 0, and all meet in the store."""
        options = self._for_a_rank(self._options.outputs.publish, all_ranks=True)
        self._merge_ranks()
        text = base64.b64encode(pickle.dumps(options)).decode()
        return [command[0], "-m", "torchpace._cli.rank", text, *command[1:]]
