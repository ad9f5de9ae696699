"""Times data, forward, backward, optimizer and pauses in code that knows nothing of us.

It acts on the thread that started it, through the default registry.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._analysis.inputs import BATCH_WAIT, REPLAY
from .._metrics.registry import default_recorder
from .._runtime import autograd_compat, fetches, process, torch_compat
from .._runtime.compilations import compilations
from .._runtime.core import native
from .._util.warn import excuse, harmless, hide_this_frame
from .._values.pace import CHECKPOINT, COMPILE
from . import checkpoints
from .flops.counter import FlopCounter
from .graphs import Captured
from .modules.found import FoundModels
from .optimizers import OptimizerTimer
from .patches import Patches, Wrap
from .samples import BatchSizes
from .steps import Epoch, Steps

_is_compiling = torch.compiler.is_dynamo_compiling
_LOSS = "some steps or times are missing from the report"
_hook = harmless(_LOSS)
_UNTIMED = contextlib.nullcontext()


def _key_of(thing: object) -> object:
    """Something that stands for it, and keeps nothing alive."""
    try:
        hash(key := weakref.ref(thing))
    except TypeError:
        return id(thing)
    return key


class Instruments:
    """Patches torch from `install` to `remove`. One may be installed at a time."""

    installed: "Instruments | None" = None

    def __init__(self, module_depth: int | None = None) -> None:
        self.steps = Steps()
        self._flops = FlopCounter()
        self._models = FoundModels(module_depth) if module_depth else None
        self._thread: int | None = None
        self._inside = False  # one of the timed calls
        self._backward: native.Span | None = None
        self._optimizer = OptimizerTimer()
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        self._capture: Captured | None = None
        self._graphs: weakref.WeakKeyDictionary[Any, Captured] = weakref.WeakKeyDictionary()
        self._patches = Patches()

    def install(self) -> None:
        Instruments.installed, self._thread = self, threading.get_ident()
        patches, timed, followed = self._patches, self._timed, self._followed
        if torch_compat.LoaderIterator is not None:
            patches.add(
                torch_compat.LoaderIterator, "__next__", timed(self._fetching, self._fetched)
            )
        patches.add(torch.nn.Module, "__call__", timed(self._going_forward, self._gone_forward))
        patches.add(torch.autograd, "backward", timed(self._going_backward, self._gone_backward))
        patches.add(torch.amp.GradScaler, "step", followed(self._scaled))
        patches.add(torch.cuda.CUDAGraph, "capture_begin", followed(self._capturing))
        patches.add(torch.cuda.CUDAGraph, "capture_end", followed(self._captured))
        patches.add(torch.cuda.CUDAGraph, "replay", timed(self._replaying, self._replayed))
        for module, path in checkpoints.WRITERS:
            patches.add_once_imported(module, path, timed(self._saving))
        patches.add_once_imported(*autograd_compat.GRAPH_COMPILER, self._tracing)
        default_recorder.count_flops = self._flops.take
        fetches.around = timed(self._delivering, self._fetched)(_deliver)
        compilations.open_pause = self._compiling

        def before_optimizer(optimizer: object, args: Any, kwargs: Any) -> Any:
            if _is_compiling() or self._inside or threading.get_ident() != self._thread:
                return None
            return self._optimizer_begins(optimizer, sys._getframe(1), args, kwargs)

        def after_optimizer(optimizer: object, args: Any, kwargs: Any) -> None:
            if not _is_compiling() and threading.get_ident() == self._thread:
                self._optimizer_ends(optimizer)

        torch_compat.never_compile(before_optimizer, after_optimizer, _deliver)
        # Every `_hook` has the same code as the first of these.
        torch_compat.never_compile(self._exhausted, excuse, nor_its_callees=True)
        patches.on_removal(register_optimizer_step_pre_hook(before_optimizer).remove)
        patches.on_removal(register_optimizer_step_post_hook(after_optimizer).remove)

    def abandon(self) -> None:
        Instruments.installed = self._thread = fetches.around = None
        default_recorder.count_flops = None
        if self._models is not None:
            self._models.remove()
        self._patches.remove()

    def remove(self) -> None:
        self._optimizer.abandon()
        self.steps.finish()
        self.abandon()

    def _timed(
        self,
        before: Callable[[Any, Any], native.Span | None],
        after: Callable[[Any, Any], None] | None = None,
    ) -> Wrap:
        """Errors in `before` and `after` are harmless."""
        torch_compat.never_compile(*filter(None, [before, after]), nor_its_callees=True)

        def wrap(original: Any) -> Any:
            def patched(*args: Any, **kwargs: Any) -> Any:
                if _is_compiling():
                    return original(*args, **kwargs)
                is_outermost = not self._inside and threading.get_ident() == self._thread
                try:
                    if not is_outermost:
                        return original(*args, **kwargs)
                    self._inside = True
                    try:
                        span = before(args, kwargs)
                    except Exception as error:
                        span = None
                        excuse(error, _LOSS, before)
                    with span or _UNTIMED:
                        try:
                            result = original(*args, **kwargs)
                        except StopIteration:
                            self._exhausted(span)
                            raise
                    if after is not None:
                        try:
                            after(args, result)
                        except Exception as error:
                            excuse(error, _LOSS, after)
                    return result
                except BaseException as error:
                    hide_this_frame(error)
                    raise
                finally:
                    if is_outermost:
                        self._inside, self._backward = False, None

            return patched

        return wrap

    def _followed(self, after: Callable[[Any, Any], None]) -> Wrap:
        def wrap(original: Any) -> Any:
            def patched(*args: Any, **kwargs: Any) -> Any:
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    hide_this_frame(error)
                    raise
                finally:
                    if not (
                        _is_compiling() or self._inside or threading.get_ident() != self._thread
                    ):
                        after(args, kwargs)

            return patched

        return wrap

    def _tracing(self, original: Any) -> Any:
        def compile_graph(tracer: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._flops.note_traced(graph)
            try:
                return original(tracer, graph, *args, **kwargs)
            except BaseException as error:
                hide_this_frame(error)
                raise

        return compile_graph

    def _span(self, name: str) -> native.Span | None:
        if self._optimizer.running is not None:
            self._optimizer.abandon_if_it_raised()
        return None if native.is_inside(name) else native.gpu_timer(name)  # the script's own

    def _epoch_of(self, iterator: object, loader: object, sampler: object) -> Epoch:
        epoch = self._epochs[iterator] = Epoch(_key_of(loader), BatchSizes(sampler))
        return epoch

    def _fetching(self, args: Any, kwargs: Any) -> native.Span | None:
        iterator = args[0]
        epoch, position = self._epochs.get(iterator), torch_compat.batches_yielded(iterator)
        if epoch is None or position == 0:  # with persistent workers, all epochs have one iterator
            epoch = self._epoch_of(iterator, sampler := torch_compat.sampler_of(iterator), sampler)
        epoch.position = position or epoch.position
        self.steps.before_fetch(epoch)
        return self._span(BATCH_WAIT)

    def _delivering(self, args: Any, kwargs: Any) -> None:
        """`watch` and `prefetch` time their batches themselves."""
        iterator, loader, _ = args
        if (epoch := self._epochs.get(iterator)) is None:
            sampler = getattr(loader, "batch_sampler", torch_compat.sampler_of(loader))
            epoch = self._epoch_of(iterator, loader, sampler)
        self.steps.before_fetch(epoch)

    def _fetched(self, args: Any, batch: Any) -> None:
        self.steps.after_fetch(batch)

    @_hook
    def _exhausted(self, span: native.Span | None) -> None:
        if span is not None:
            span._discard()
        self.steps.end_epoch()

    def _going_forward(self, args: Any, kwargs: Any) -> native.Span | None:
        if self._capture is not None:
            self._capture.forward((args, kwargs))
            return None
        is_loss = isinstance(args[0], torch_compat.LOSSES)
        in_optimizer = self._optimizer.running is not None
        self.steps.before_forward(args[0], (args, kwargs), is_loss, in_optimizer)
        if self._flops.is_on and not is_loss:
            self._flops.before_forward(args, kwargs)
        if self._models is not None:
            self._models.note(args[0])
        return self._span("loss" if is_loss else "forward")

    def _gone_forward(self, args: Any, result: Any) -> None:
        steps = self.steps
        if (steps.evaluations.pause or not steps.has_trained) and self._capture is None:
            steps.after_forward(args[0])

    def _going_backward(self, args: Any, kwargs: Any) -> native.Span | None:
        roots = args[0] if args else kwargs.get("tensors")
        if self._capture is not None:
            self._capture.backward(roots)
            return None
        self.steps.before_backward(roots, 0, self._optimizer.running is not None)
        if self._flops.is_on:
            keeps = [*args[2:4], kwargs.get("retain_graph"), kwargs.get("create_graph")]
            self._flops.before_backward(roots, any(keeps))
        self._backward = self._span("backward")
        return self._backward

    def _gone_backward(self, args: Any, result: Any) -> None:
        if self._capture is None and self._optimizer.running is None:
            self.steps.after_backward()

    @_hook
    def _optimizer_begins(self, optimizer: object, frame: FrameType, args: Any, kwargs: Any) -> Any:
        if self._capture is not None:
            self._capture.update(optimizer)
            return None
        timer, evaluations = self._optimizer, self.steps.evaluations
        if timer.running is not None and timer.running.is_in(frame.f_back):
            return None  # another optimizer wraps this one
        if evaluations.pause is not None:
            evaluations.end()
        closure = timer.begin(optimizer, frame, kwargs.get("closure"))
        return None if closure is None else (args, {**kwargs, "closure": closure})

    @_hook
    def _optimizer_ends(self, optimizer: object) -> None:
        if self._optimizer.end(optimizer):
            self.steps.after_optimizer(optimizer)

    @_hook
    def _scaled(self, args: Any, kwargs: Any) -> None:
        if self._capture is None:
            self.steps.after_scaler(args[1] if len(args) > 1 else kwargs["optimizer"])

    @_hook
    def _capturing(self, args: Any, kwargs: Any) -> None:
        if torch.cuda.is_current_stream_capturing():
            self._capture = self._graphs[args[0]] = Captured()

    @_hook
    def _captured(self, args: Any, kwargs: Any) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            capture.end()

    def _replaying(self, args: Any, kwargs: Any) -> native.Span | None:
        self._graphs.setdefault(args[0], Captured()).before_replay(self.steps)
        self._flops.note_uncounted("CUDA graphs")
        return self._span(REPLAY)

    def _replayed(self, args: Any, result: Any) -> None:
        self._graphs[args[0]].after_replay(self.steps)

    def _saving(self, args: Any, kwargs: Any) -> native.Span | None:
        if checkpoints.is_to_memory(args, kwargs):
            return None
        self.steps.catch_up()
        self.steps.evaluations.end()
        return (
            None if native.default_registry.is_paused else native.gpu_timer(CHECKPOINT, pause=True)
        )

    def _compiling(self) -> native.Span | None:
        """A backward pass is compiled in another context or thread, while ours waits for it."""
        pause = native.gpu_timer(COMPILE, pause=True)
        if (backward := self._backward) is not None:
            return pause._enter_inside(backward)
        return pause.__enter__() if threading.get_ident() == self._thread else None


def _deliver(iterator: object, loader: object, fetch: Callable[[], Any]) -> Any:
    return fetch()


def _leave_workers_alone() -> None:
    if Instruments.installed is not None:
        Instruments.installed._thread = None


process.in_forked_child(_leave_workers_alone)
