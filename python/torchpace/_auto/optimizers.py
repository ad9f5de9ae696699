"""Times each optimizer's step, through torch's hooks."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._runtime import torch_compat
from .._runtime.core import native
from .._util.warn import hide_this_frame


class _Running(NamedTuple):
    """It holds no object of the program's, which may want the memory back after an error."""

    optimizer_id: int
    frame_id: int  # of its `step`
    code: CodeType
    span: native.Span

    def is_in(self, frame: FrameType | None) -> bool:
        """Or in a caller of it. A step that raises calls no hook."""
        while frame is not None and (id(frame) != self.frame_id or frame.f_code is not self.code):
            frame = frame.f_back
        return frame is not None


class OptimizerTimer:
    def __init__(self) -> None:
        self.running: _Running | None = None

    def abandon(self) -> None:
        running, self.running = self.running, None
        if running is not None:
            running.span._discard()

    def abandon_if_it_raised(self) -> None:
        if self.running is not None and not self.running.is_in(sys._getframe()):
            self.abandon()

    def begin(
        self, optimizer: object, frame: FrameType, closure: Callable[[], Any] | None
    ) -> Callable[[], Any] | None:
        """Returns the closure to use in place of that one."""
        if self.running is not None:
            self.abandon()
        span = native.gpu_timer("optimizer")
        self.running = _Running(id(optimizer), id(frame), frame.f_code, span.__enter__())
        if closure is None:
            return None

        def outside_the_span() -> Any:  # Lightning runs the whole step in here
            span._discard()
            try:
                return closure()
            except BaseException as error:
                hide_this_frame(error)
                raise
            finally:
                span.__enter__()

        torch_compat.never_compile(outside_the_span)
        return outside_the_span

    def end(self, optimizer: object) -> bool:
        """False where that is not the one being timed."""
        if self.running is None or self.running.optimizer_id != id(optimizer):
            return False
        span, self.running = self.running.span, None
        span.__exit__(None, None, None)
        return True
