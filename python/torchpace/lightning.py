"""`Trainer(callbacks=[PaceCallback()])`, for Lightning."""

import sys
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch  # noqa: F401 (first, for `torchpace run`: see __init__.py)

from ._auto.callback import TrainerCallback
from ._auto.samples import GUESSED, BatchSizes
from ._metrics.registry import default, default_recorder
from ._util.warn import harmless

__all__ = ["PaceCallback"]


def _callback_class() -> Any:
    """Lightning has two names. The one that the program has imported wins."""
    names = sorted(["lightning.pytorch", "pytorch_lightning"], key=lambda n: n not in sys.modules)
    for name in names:
        try:
            return import_module(name).Callback
        except ModuleNotFoundError:
            continue
    raise ImportError('torchpace.lightning needs Lightning: pip install "torchpace[lightning]"')


class PaceCallback(TrainerCallback, _callback_class()):  # type: ignore[misc]
    __doc__ = TrainerCallback.__doc__

    _began_ns: int | None = None
    _sizes: BatchSizes | None = None
    _index = _samples = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._began_ns = time.perf_counter_ns()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._index, self._samples, self._sizes = trainer.global_step, 0, None
        self._start(self._index, self._began_ns)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._sizes = None

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, position: int
    ) -> None:
        self._meter_loss(trainer, module, outputs)
        self._count(trainer, batch, position)

    @harmless("some steps are missing from the report")
    def _count(self, trainer: Any, batch: Any, position: int) -> None:
        if self._sizes is None:
            self._sizes = BatchSizes(getattr(trainer.train_dataloader, "batch_sampler", None))
        self._samples += (size := self._sizes.of(batch, position))
        if size and self._sizes.is_guess:
            default_recorder.guesses.add(GUESSED)
        if trainer.global_step != self._index and (steps := self._steps):
            self._index, count, self._samples = trainer.global_step, self._samples, 0
            steps.end_step_of_trainer(self._index, count)

    @harmless("the loss is not metered")
    def _meter_loss(self, trainer: Any, module: Any, outputs: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is None or getattr(loss, "numel", lambda: 1)() != 1:
            return
        # Lightning hands over the loss as it was scaled for accumulation.
        batches = trainer.accumulate_grad_batches if module.automatic_optimization else 1
        default.meter("loss").update(loss * batches if batches > 1 else loss)

    @harmless("evaluation counts as training")
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if steps := self._steps:
            steps.catch_up()
            steps.evaluations.begin()

    @harmless("evaluation counts as training")
    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if steps := self._steps:
            steps.evaluations.extend()
            steps.evaluations.end()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._finish(type(exception).__name__, exception)
