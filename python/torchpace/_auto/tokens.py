"""Counts the tokens and the padding that batches show, and shares them out among the steps."""

import functools
import operator
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from .._metrics.padding import PaddingTotals
from .._metrics.registry import default_recorder

_MASK, _IDS = "attention_mask", "input_ids"
_MOST_WAITING = 1024  # batches
_SPAN_EVERY = 16  # batches, once that many have been seen

Amount = int | torch.Tensor  # a tensor where it is on a GPU


class _Count(NamedTuple):
    samples: int
    tokens: Amount
    positions: int | None  # None where no mask shows the padding
    spanned: Any  # the share of the positions up to the longest sequence's end, or None


def _fields(batch: Any) -> Mapping[Any, Any]:
    for part in batch[:4] if isinstance(batch, (list, tuple)) else (batch,):
        if type(part) is not torch.Tensor and isinstance(part, Mapping):  # the second is slow
            return part
    return {}


def _is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    is_tensor = type(value) is torch.Tensor and value.layout == torch.strided
    return is_tensor and value.dim() >= 2 and not (value.is_nested or value.is_meta)


def _masks(fields: Mapping[Any, Any]) -> list[torch.Tensor]:
    """Those that mark tokens, and not pairs of them."""
    found = []
    for name in fields:
        if isinstance(name, str) and name.endswith(_MASK) and _is_plain(mask := fields[name]):
            ids = fields.get(name.removesuffix(_MASK) + _IDS)
            is_flat = mask.dim() == 2 and not mask.is_floating_point()
            if mask.numel() and (mask.shape == ids.shape if _is_plain(ids) else is_flat):
                found.append(mask)
    return found


def _nonzero(mask: torch.Tensor) -> Amount:
    if mask.is_cpu and not mask.is_floating_point():
        return int(np.count_nonzero(mask.numpy()))  # torch would wake its threads
    return mask.count_nonzero()


def _sum(amounts: list[Any]) -> Any:
    return functools.reduce(operator.add, amounts)


class Tokens:
    def __init__(self) -> None:
        self._waiting: deque[_Count] = deque(maxlen=_MOST_WAITING)
        self._batches = 0
        self.has_latest = False  # whether the latest batch showed any

    def add(self, batch: Any, samples: int) -> None:
        fields, self.has_latest = _fields(batch), False
        if not fields:
            return
        if masks := _masks(fields):
            positions, spanned = sum(mask.numel() for mask in masks), None
            self._batches += 1
            if self._batches < _SPAN_EVERY or self._batches % _SPAN_EVERY == 0:
                rows = [mask.flatten(0, -2) for mask in masks]
                spanned = _sum([_nonzero(each.any(0)) * len(each) for each in rows]) / positions
            count = _Count(samples, _sum(list(map(_nonzero, masks))), positions, spanned)
        elif _is_plain(ids := fields.get(_IDS)):
            count = _Count(samples, ids.numel(), None, None)
        else:
            return
        self._waiting.append(count)
        self.has_latest = True

    def drop_latest(self) -> None:
        if self.has_latest and self._waiting:
            self._waiting.pop()
        self.has_latest = False

    def drop_all(self) -> None:
        self._waiting.clear()

    def take(self, samples: int) -> dict[str, Any]:
        """The counts of a step that has trained on so many samples. A later batch may wait."""
        counts: dict[str, Any] = {"samples": samples} if samples else {}
        waiting, taken = self._waiting, []
        if not waiting:
            return counts
        spare = sum(each.samples for each in waiting) - waiting[-1].samples - samples
        while samples and spare >= waiting[0].samples > 0:  # those were skipped
            spare -= waiting.popleft().samples
        left = samples or 1
        while waiting and left > 0:
            taken.append(waiting.popleft())
            left -= taken[-1].samples * bool(samples)
        for each in taken:
            if each.positions:
                totals = default_recorder.padding = default_recorder.padding or PaddingTotals()
                totals.add("tokens", each.tokens)
                totals.add("positions", each.positions)
                if each.spanned is not None:
                    totals.add("spanned", each.spanned)
        return counts | {"tokens": _sum([each.tokens for each in taken])}
