"""`Trainer(callbacks=[PaceCallback()])`, for Lightning."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ._auto import Instruments
from ._callback import Pace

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


class PaceCallback(Pace, _callback_class()):  # type: ignore[misc]
    __doc__ = Pace.__doc__

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._start()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *rest: Any) -> None:
        self._note_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._is_running and Instruments.installed is not None:
            Instruments.installed.steps.pause()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._finish(crashed=True)
