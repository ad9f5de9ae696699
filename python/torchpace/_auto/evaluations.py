"""Finds the evaluations of a program that knows nothing of us."""

import threading
import weakref
from typing import Any

import torch

from .._metrics.registry import default_recorder
from .._runtime.core import native
from .._values.pace import EVAL

_NO_LOADER = (
    "evaluations are a guess: the model ran in eval mode with no loader; "
    f'if those were rollouts, "{EVAL}" is training time too'
)


def _remember(known: set[object], thing: object) -> None:
    if len(known) >= 64:  # some programs make a new one for each epoch
        known.clear()
    known.add(thing)


class Evaluations:
    """An evaluation runs a trained model in eval mode, or any without gradients on other data.

    So does a rollout, which is part of its step. It differs in running on a training batch that has
    yet to be trained on, or in coming before every step from the first on.
    """

    def __init__(self) -> None:
        self.pause: native.Span | None = None
        self._thread = threading.get_ident()
        self._trained: dict[int, weakref.ref[Any]] = {}  # by id, as a module may be unhashable
        self._loader: object = None  # stands for that of the latest batch
        self._fetches = 0  # from that loader in a row, since the last backward pass
        self._trained_on: object = None  # the loader of the latest backward pass
        self._helpers: set[object] = set()  # ids of what infers on training batches, as a teacher
        self._suspect: int | None = None  # the id of what has inferred on an unknown loader's batch
        self._training_loaders: set[object] = set()
        self._evaluation_loaders: set[object] = set()
        self.has_new_batch = False  # since the last backward pass
        self._has_training_batch = False  # likewise
        self._is_new_epoch = False  # likewise
        self._has_inferred_on_it = False  # on that batch
        self._has_inferred = False  # in this step
        self._rolls_out = True  # in every step so far

    def begin(self) -> None:
        if self.pause is None and not default_recorder.core.is_paused:  # by the script itself
            self.pause = native.gpu_timer(EVAL, pause=True).__enter__()
            default_recorder.end_found_pause = self._end_for_step

    def _end_for_step(self) -> None:
        if threading.get_ident() == self._thread:
            self.end()

    def extend(self) -> None:
        """The evaluation has lasted until now. What follows the last such call is not its time."""
        if self.pause is not None:
            self.pause._extend()

    def end(self) -> None:
        pause, self.pause = self.pause, None
        if pause is not None:
            default_recorder.end_found_pause = None
            pause.__exit__(None, None, None)

    def _is_in_eval_mode(self) -> bool:
        modules = [module for ref in list(self._trained.values()) if (module := ref()) is not None]
        return bool(modules) and not any(module.training for module in modules)

    def turn_to(self, loader: object, is_new_epoch: bool, is_as_before: bool) -> None:
        self._fetches = self._fetches + 1 if is_as_before else 1
        self._loader = loader
        if is_new_epoch and loader in self._training_loaders:
            self._is_new_epoch = True

    def before_fetch(self) -> None:
        """Once training has begun."""
        has_grad = torch.is_grad_enabled()
        if self._loader not in self._training_loaders:
            if self._loader in self._evaluation_loaders or not has_grad or self._is_in_eval_mode():
                self.begin()
            else:
                self.end()
        elif (
            self._is_new_epoch
            and not self._rolls_out
            and (not has_grad or (self._has_inferred_on_it and self._is_in_eval_mode()))
        ):
            self.begin()
        elif self.pause is not None and has_grad:
            self.end()

    def after_fetch(self) -> None:
        """Outside an evaluation."""
        self.has_new_batch = True
        if self._loader in self._training_loaders:
            self._has_training_batch = True

    def before_forward(self, module: torch.nn.Module, has_trained: bool, is_loss: bool) -> bool:
        """Whether an evaluation begins here. If so, the caller begins it."""
        has_grad, is_new_data = torch.is_grad_enabled(), self._loader not in self._training_loaders
        infers = not has_grad or (not module.training and is_new_data and has_trained)
        if not infers:
            if not is_loss:
                self._note_training(module)
            return False
        if self.pause is not None:
            if is_new_data:
                _remember(self._evaluation_loaders, self._loader)
            return False
        if not has_grad and has_trained and self._is_on_other_data(module):
            return next(module.parameters(), None) is not None and self._take_as_evaluation()
        if module.training or (has_trained and id(module) not in self._trained):
            return False
        self._has_inferred = True
        self._has_inferred_on_it = self.has_new_batch and not is_new_data
        return not (self._rolls_out or self._has_inferred_on_it) and self._take_as_evaluation()

    def _note_training(self, module: torch.nn.Module) -> None:
        if self.pause is not None:
            self.end()
        if (key := id(module)) not in self._trained:
            self._trained[key] = weakref.ref(module, lambda _: self._trained.pop(key, None))
            if len(children := list(module.children())) == 1:  # such as the model inside DDP
                self._note_training(children[0])

    def before_replayed_inference(self, graph: object) -> bool:
        """As `before_forward`, once training has begun."""
        return self.pause is None and self._is_on_other_data(graph) and self._take_as_evaluation()

    def _is_on_other_data(self, model: object) -> bool:
        if not self.has_new_batch or id(model) in self._helpers:
            return False
        if self._loader in self._training_loaders:
            _remember(self._helpers, id(model))
            return False
        self._suspect = id(model)
        return True

    def _take_as_evaluation(self) -> bool:
        if self._loader not in self._training_loaders:
            _remember(self._evaluation_loaders, self._loader)
        elif not default_recorder.core.is_paused:
            default_recorder.guesses.add(_NO_LOADER)
        return True

    def train(self) -> None:
        """A backward pass or an optimizer has run."""
        if self.pause is not None:
            self.end()
        if self._loader not in self._training_loaders:
            was_evaluated = self._has_training_batch or self._fetches > 1
            if was_evaluated and self._loader in self._evaluation_loaders:
                self._loader = self._trained_on
            else:
                _remember(self._training_loaders, self._loader)
                _remember(self._helpers, self._suspect)
        self._trained_on, self._fetches, self._suspect = self._loader, 0, None
        self.has_new_batch = self._has_training_batch = False
        self._has_inferred_on_it = self._is_new_epoch = False

    def end_step(self) -> None:
        self._rolls_out, self._has_inferred = self._rolls_out and self._has_inferred, False
