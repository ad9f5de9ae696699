"""Which rank this is."""

import contextlib
import os
import sys
import zlib

# What launchers set before a process group exists: torchrun, then srun, then mpirun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_OF_A_LAUNCH = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID")
_last_known: tuple[int, int] | None = None


def has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def assume(rank: int, size: int) -> None:
    """Until a process group says otherwise."""
    global _last_known
    _last_known = rank, size


def launch() -> int:
    """Tells one start of a job from another, where the launcher does."""
    return zlib.crc32(ascii(list(map(os.environ.get, _OF_A_LAUNCH))).encode())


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
