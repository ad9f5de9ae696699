"""Times data, forward, backward and optimizer in code that knows nothing of us, and finds steps.

It acts on the thread that started it, through the default registry.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ._core import native
from ._registry import default

_is_compiling = torch.compiler.is_dynamo_compiling


def _batch_size(batch: Any, depth: int = 0) -> int:
    """The length of the first tensor in it, or 0."""
    if isinstance(batch, torch.Tensor):
        return batch.shape[0] if batch.dim() and not batch.is_nested else 0
    if depth > 3 or not isinstance(batch, Mapping | list | tuple):
        return 0
    parts = batch.values() if isinstance(batch, Mapping) else batch[:8]
    return next(filter(None, (_batch_size(part, depth + 1) for part in parts)), 0)


def _loader_of(iterator: Any) -> object:
    """Something that is equal for a loader's iterators, and keeps nothing alive."""
    try:
        sampler = weakref.ref(iterator._index_sampler)
        hash(sampler)
    except (AttributeError, TypeError):
        return id(getattr(iterator, "_dataset", None))
    return sampler


def _is_inside(timer: str) -> bool:
    return default._core.innermost().rpartition("/")[2] == timer


def _is_loss(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.loss._Loss)


def _remember(loaders: set[object], loader: object) -> None:
    if len(loaders) >= 64:  # some programs make a new one for each epoch
        loaders.clear()
    loaders.add(loader)


class Steps:
    """Where steps end and evaluations lie, from the order of the calls.

    A step ends when the optimizer steps; with several, when the first one seen does. Until the
    first backward pass the program may be inference, and each batch, or else each forward pass, is
    a step. Evaluation is a trained model in eval mode, without gradients or on other data.
    """

    def __init__(self) -> None:
        self.samples = 0
        self._has_trained = False
        self._has_inferred = False  # since the last fetch
        self._sees_fetches = False
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._leader: int | None = None
        self._followers: set[int] = set()
        self._loader: object = None  # stands for that of the latest batch
        self._training_loaders: set[object] = set()
        self._evaluation_loaders: set[object] = set()
        self._pause: native.Span | None = None
        self._expected_step = default._core.current_step
        self._script_steps = False

    def pause(self) -> None:
        if self._pause is None:
            self._pause = default.gpu_timer("eval", pause=True).__enter__()

    def resume(self) -> None:
        if self._pause is not None:
            self._pause.__exit__(None, None, None)
            self._pause = None

    def _end_step(self) -> None:
        # Under prefetch we see only each epoch's first batch.
        samples, self.samples = 0 if default._loader.batches else self.samples, 0
        core = default._core
        self._script_steps |= core.steps > 0 and core.current_step != self._expected_step
        if not self._script_steps:
            default.step(**{"samples": samples} if samples else {})
            self._expected_step = default._core.current_step

    def before_fetch(self, loader: object) -> None:
        self._loader = loader
        # Under `watch` or `prefetch` we are inside their span, where nothing should begin or end.
        self._sees_fetches = not _is_inside("data")
        if not self._has_trained:
            default._core.begin_loop()
            if self._has_inferred:
                self._has_inferred = False
                self._end_step()
        elif loader in self._training_loaders:
            if torch.is_grad_enabled():
                self.resume()
        elif self._sees_fetches and (
            loader in self._evaluation_loaders or not torch.is_grad_enabled()
        ):
            self.pause()

    def after_fetch(self, batch: Any) -> None:
        if self._pause is None:
            self.samples += _batch_size(batch)

    def before_forward(self, module: torch.nn.Module) -> None:
        has_grad, is_new_data = torch.is_grad_enabled(), self._loader not in self._training_loaders
        if self._has_trained and not module.training and (is_new_data or not has_grad):
            if module in self._trained and self._pause is None:
                if is_new_data:
                    _remember(self._evaluation_loaders, self._loader)
                self.samples = 0
                self.pause()
        elif has_grad and not _is_loss(module):
            self.resume()
            if type(module).__hash__ is not None:
                self._trained.add(module)

    def after_forward(self, module: torch.nn.Module) -> None:
        infers = not (self._has_trained or (module.training and torch.is_grad_enabled()))
        if infers and next(module.parameters(), None) is not None:  # not a loss or a transform
            self._has_inferred = self._sees_fetches
            if not self._sees_fetches:
                self._end_step()

    def before_backward(self) -> None:
        self.resume()
        _remember(self._training_loaders, self._loader)
        self._begin_training()

    def _begin_training(self) -> None:
        if not self._has_trained:
            self._has_trained = True
            core = default._core
            if core.steps and core.current_step == self._expected_step and not self._script_steps:
                default.reset()  # what looked like inference was a first evaluation

    def after_optimizer(self, optimizer: object) -> None:
        self._begin_training()
        if self._leader is None or id(optimizer) in self._followers:  # the leader has retired
            self._leader = id(optimizer)
        if id(optimizer) == self._leader:
            self._followers.clear()
            self._end_step()
        else:
            self._followers.add(id(optimizer))


class Instruments:
    """Patches torch from `install` to `remove`. One may be installed at a time."""

    installed: "Instruments | None" = None

    def __init__(self) -> None:
        self.steps = Steps()
        self._thread: int | None = threading.get_ident()
        self._inside = False  # a fetch, a forward pass or a backward pass
        self._optimizing: tuple[object, native.Span] | None = None
        self._undo: list[Callable[[], object]] = []

    def install(self) -> None:
        Instruments.installed = self
        self._patch(_BaseDataLoaderIter, "__next__", self._fetch)
        self._patch(torch.nn.Module, "__call__", self._forward)
        self._patch(torch.autograd, "backward", self._backward)
        self._undo.append(register_optimizer_step_pre_hook(self._before_optimizer).remove)
        self._undo.append(register_optimizer_step_post_hook(self._after_optimizer).remove)

    def remove(self) -> None:
        Instruments.installed = self._thread = None
        self.steps.resume()
        while self._undo:
            self._undo.pop()()

    def _patch(self, owner: Any, name: str, timed: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or self._inside or threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            return timed(original, args, kwargs)

        def undo() -> None:
            if getattr(owner, name) is patched:  # else it stays, and passes calls on
                setattr(owner, name, original)

        setattr(owner, name, patched)
        self._undo.append(undo)

    def _timed(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._inside = True
        try:
            if _is_inside(name):  # the script times it already
                return call(*args, **kwargs)
            with native.gpu_timer(name) as span:
                try:
                    return call(*args, **kwargs)
                except StopIteration:
                    span._discard()
                    raise
        finally:
            self._inside = False

    def _fetch(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.steps.before_fetch(_loader_of(args[0]))
        batch = self._timed("data", call, args, kwargs)
        self.steps.after_fetch(batch)
        return batch

    def _forward(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.steps.before_forward(args[0])
        result = self._timed("loss" if _is_loss(args[0]) else "forward", call, args, kwargs)
        self.steps.after_forward(args[0])
        return result

    def _backward(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.steps.before_backward()
        return self._timed("backward", call, args, kwargs)

    def _before_optimizer(self, optimizer: object, args: Any, kwargs: Any) -> Any:
        if _is_compiling() or threading.get_ident() != self._thread:
            return None
        # An optimizer may wrap another. The same one twice means that it raised last time.
        if self._optimizing is not None and self._optimizing[0] is not optimizer:
            return None
        self._optimizing = None
        self.steps.resume()
        span = native.gpu_timer("optimizer")
        self._optimizing = optimizer, span.__enter__()
        closure = kwargs.get("closure")
        if closure is None:
            return None

        def outside_the_span() -> Any:  # Lightning runs the whole step in here
            span._discard()
            try:
                return closure()
            finally:
                span.__enter__()

        return args, {**kwargs, "closure": outside_the_span}

    def _after_optimizer(self, optimizer: object, args: Any, kwargs: Any) -> None:
        if _is_compiling() or self._optimizing is None or self._optimizing[0] is not optimizer:
            return
        self._optimizing[1].__exit__(None, None, None)
        self._optimizing = None
        self.steps.after_optimizer(optimizer)


def _leave_workers_alone() -> None:
    if Instruments.installed is not None:
        Instruments.installed._thread = None


os.register_at_fork(after_in_child=_leave_workers_alone)
