"""`run --modules`: times the parts of each model that the program calls."""

from collections.abc import Callable

import torch

from .names import class_name, parts_of
from .timing import timing

_MOST_MODELS = 64


class FoundModels:
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._seen: set[int] = set()
        self._names: set[str] = set()
        self._removers: list[Callable[[], None]] = []

    def note(self, model: torch.nn.Module) -> None:
        """Where two models' parts have one name, the later model's class goes in front."""
        if id(model) in self._seen or len(self._seen) >= _MOST_MODELS:
            return
        self._seen.add(id(model))
        if timing.knows(model) or next(model.parameters(), None) is None:
            return
        parts = parts_of(model, self._depth)
        if self._names & {name for _, name in parts}:
            prefix = f"{class_name(model)}#{len(self._removers) + 1}"
            parts = [(module, f"{prefix}.{name}") for module, name in parts]
        self._names |= {name for _, name in parts}
        self._removers.append(timing.add(model, parts))

    def remove(self) -> None:
        while self._removers:
            self._removers.pop()()
