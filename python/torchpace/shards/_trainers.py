"""Warnings of the ways in which a trainer would lose samples in silence."""

import sys
import traceback

from .._runtime import torch_compat
from .._util.warn import warn

_STOP_AT_LEN = ("lightning", "pytorch_lightning", "transformers.trainer")


def check_for_a_second_split(ranks: int) -> None:
    """A forked worker has the stack of the call that started it."""
    frames = traceback.walk_stack(sys._getframe())
    callers = (frame.f_globals.get("__name__") for frame, _ in frames)
    if ranks > 1 and "accelerate.data_loader" in callers:
        warn(
            f"ShardDataset: accelerate splits this rank's share among the {ranks} ranks again, "
            "so most samples are never read; under accelerate or the Hugging Face Trainer, "
            "pass rank=0, world_size=1",
            once=True,
        )


def check_partial_batches(shares: list[int]) -> None:
    """Given how many samples each worker has."""
    if size := torch_compat.batch_size_being_kept():
        batches = sum(-(-share // size) for share in shares)
        check_length(batches, -(-sum(shares) // size), f"pass batch_size={size} to ShardDataset")


def check_length(batches: int, length: int, fix: str) -> None:
    if batches > length and any(name in sys.modules for name in _STOP_AT_LEN):
        warn(
            f"ShardDataset: this epoch has {batches} batches, but len(loader) is {length}, and a "
            f"trainer that stops there loses the rest; {fix}"
        )
