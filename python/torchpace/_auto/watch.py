"""`torchpace run` inside one process: the script's own, or a rank that the script has started."""

import functools
import os
import sys
from dataclasses import dataclass
from typing import Any

from .._util.terminal import say
from .._util.warn import harmless
from .outputs import Outputs


@dataclass
class Options:
    outputs: Outputs
    all_ranks: bool
    warmup: int
    steps: int | None
    samples: bool
    prints: bool = True
    module_depth: int | None = None


def _failure(error: BaseException | None) -> str | None:
    if isinstance(error, SystemExit):
        return None if error.code in (None, 0) else f"exit code {error.code}"[:80]
    return None if error is None else type(error).__name__


class Watch:
    """A context manager around the script. It does not import torch."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._pid = os.getpid()
        self._session: Any = None
        self._limit: Any = None
        self._children: Any = None
        self._has_finished = self._merges = False

    @harmless("nothing is timed")
    def _start(self) -> None:
        """Runs once the script has imported torch, so that what it sets first still counts."""
        from .._metrics.registry import default, default_recorder
        from .._runtime import process
        from .children import Children
        from .limit import StepLimit
        from .session import Session

        options = self._options
        default.reset(warmup=options.warmup, sample=options.samples)
        self._session = Session(options.outputs, options.prints)
        self._session.start(options.module_depth)
        default_recorder.core.began_ns = process.began_ns()
        self._limit = options.steps and StepLimit(options.steps)
        if options.all_ranks:
            self._merge_ranks()
        if default_recorder.core.enabled:
            self._children = Children(options, Watch, self._session, self._merge_ranks)

    def _merge_ranks(self) -> None:
        import torch.distributed as dist

        if not dist.is_available() or self._merges:
            return
        self._merges = True
        self._session.merge_ranks("run")
        destroy = dist.destroy_process_group

        @functools.wraps(destroy)
        def report_then_destroy(group: Any = None) -> None:
            if group is None or group is dist.group.WORLD:
                self._finish(sys.exc_info()[1])
            destroy(group)

        dist.destroy_process_group = report_then_destroy

    @harmless("there is no report")
    def _finish(self, error: BaseException | None) -> None:
        if self._has_finished or os.getpid() != self._pid:
            return
        self._has_finished = True
        if self._limit:
            self._limit.remove()
        if self._session is not None:
            self._session.note(error)
            self._session.finish(*filter(None, [_failure(error)]))
        elif "torch" not in sys.modules:
            say("torchpace: the script did not import torch, so nothing was timed")
        if self._children is not None:
            self._children.remove()

    def __enter__(self) -> None:
        from .._runtime.process import when_imported

        when_imported("torch", self._start)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error)
