"""A batch of many small tensors, set aside at a fraction of the cost of staging it.

Staging costs microseconds for each tensor. When the training thread is waiting anyway, it takes
that work over, and the next fetch starts sooner.
"""

import ctypes
from typing import Any

import torch

from . import tensors
from .batch import Batch

_FEWEST_TENSORS = 32
_MOST_BYTES = 1 << 20


class Frozen:
    """Shares nothing that the loader could change."""

    def __init__(self, parts: Batch) -> None:
        self._containers = parts.rebuild(parts.tensors, (), ())
        self._contents = [
            (ctypes.string_at(t.data_ptr(), t.nbytes), t.dtype, t.shape) for t in parts.tensors
        ]

    @staticmethod
    def is_worthwhile(parts: Batch) -> bool:
        if len(parts.tensors) < _FEWEST_TENSORS or parts.kept or parts.objects:
            return False
        return tensors.are_plain_bytes(parts.tensors) and tensors.size(parts.tensors) <= _MOST_BYTES

    def thaw(self) -> Any:
        copies = [
            torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
            for data, dtype, shape in self._contents
        ]
        return Batch(self._containers, frozenset()).rebuild(copies, (), ())
