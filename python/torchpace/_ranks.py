"""Which rank this is, and the one collective: gathering every rank's state."""

import contextlib
import json
import os
import sys
import zlib
from typing import Any

# What launchers set before a process group exists: torchrun, then srun, then mpirun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_last_known: tuple[int, int] | None = None


def has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def rank_and_size() -> tuple[int, int]:
    """Still right after destroy_process_group(), when the last window is written."""
    global _last_known
    if has_group():
        dist = sys.modules["torch.distributed"]
        with contextlib.suppress(RuntimeError, ValueError):  # another thread has just destroyed it
            _last_known = dist.get_rank(), dist.get_world_size()
    if _last_known is not None:
        return _last_known
    for rank_name, size_name in _LAUNCHERS:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def encode(state: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(state, separators=(",", ":")).encode())


def decode(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def gather(state: dict[str, Any]) -> list[Any]:
    """Every rank's state, on every rank. The same two collectives run whatever the states hold."""
    import torch
    import torch.distributed as dist

    from ._core import native

    # NCCL moves the bytes through the current device, which must be this rank's own.
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    device = bound.index if bound is not None and bound.type == "cuda" else native.device_in_use()
    local = os.environ.get("LOCAL_RANK", "")
    if bound is None and device <= 0 and local.isdecimal() and native.has_context(int(local)):
        device = int(local)  # a stray call has put a context on GPU 0
    gathered: list[Any] = [None] * dist.get_world_size()
    with torch.cuda.device(device) if device >= 0 else contextlib.nullcontext():
        dist.all_gather_object(gathered, encode(state))
    return [decode(data) for data in gathered]
