"""Lets `run` and the callbacks see the batches that `watch` and `prefetch` deliver."""

from collections.abc import Callable
from typing import Any

# Takes an epoch's iterator, its loader and a function that gets the next batch, and calls that.
around: Callable[[object, object, Callable[[], Any]], Any] | None = None


class HoldsABatch:
    """By which the batches that `prefetch` keeps are found, once memory has run out."""

    on_device: list[Any]
