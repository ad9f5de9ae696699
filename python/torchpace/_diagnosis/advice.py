"""The next step for each verdict, in words."""

import math
import os

from .._report import UNTIMED, Sync
from .recording import Recording
from .stages import Stage

RUN_MORE_STEPS = "Call torchpace.step() at the end of each step, and run 20 steps or more."
ADD_DATA_TIMER = (
    'Nothing marks the input: wrap the loader in torchpace.watch(), or put a timer named "data" '
    "around getting a batch."
)
ADD_TIMERS = (
    'Add timers there that separate the model\'s work, the input (named "data") and the rest.'
)
RUN_LONGER = "Run 20 steps or more, with no profiling hook of your own, so that some are sampled."
TURN_SAMPLING_ON = "Only sampled steps can tell, and sampling is off."
LENGTHEN_STEPS = "Steps under 1 ms are too short to tell: call step() once for several."
LOADER_IS_NEXT = "The loader then sets the pace."
OVERLAP_COPIES = (
    "Copies to the GPU run between its kernels. Wrap the loader in torchpace.prefetch(), which "
    "overlaps them with compute."
)
SEND_LESS = (
    "The link to the GPU is full. Halve the bytes or better: send uint8 or half precision, and "
    "convert on the device with prefetch(transform=...)."
)
LOADER_USES_THE_GPU = (
    "Steps wait for the loader's own work on the GPU. Make that cheaper, or move it to workers."
)


def _where(timer: str) -> str:
    return "outside any timer" if timer == UNTIMED else f'under "{timer}"'


def for_input(recording: Recording, cpu: float | None, shortfall: float) -> str:
    """`shortfall` is how many times too slow the loader is."""
    workers = recording.workers
    who = f"The loader's {workers} workers are" if workers > 1 else "The loader is"
    if cpu is None:
        return "Steps wait for the loader. Give it more workers, until batches are ready in time."
    if cpu < 0.5:
        return (
            f"{who} off the CPU {1 - cpu:.0%} of the time, so it waits on storage. Pack the "
            "raw samples with torchpace.shards.pack() and shuffle=True, or add workers."
        )
    cores = len(os.sched_getaffinity(0))
    # Workers beyond the cores only take turns.
    needed = math.ceil(max(min(workers, cores), 1) * shortfall)
    if needed < cores:
        fix = f"Raise num_workers from {workers} to {max(needed, workers + 1)}."
    else:
        first = f"raise num_workers to {cores}, and " * (workers < cores)
        fix = (
            f"Keeping up takes about {needed + 1} cores and this process has {cores}: {first}make "
            "decoding and transforms cheaper, or get more cores."
        )
    return f"{who} short of CPU: busy {min(cpu, 1):.0%} of the time. {fix}"


def for_sync(syncs: list[Sync]) -> str:
    first = syncs[0]
    if first.call in ("to", "cuda", "copy_"):
        fix = "Copy batches with torchpace.prefetch(), and keep constants on the device"
    elif first.call == "synchronize":
        fix = "Remove it; gpu_timer needs none"
    else:
        fix = "Pass the tensor to torchpace.meter() instead of reading it"
    others = ", and remove the other syncs too" * (len(syncs) > 1)
    return (
        f"The sync at {first.file}:{first.line} keeps the host from working ahead of the GPU. "
        f"{fix}{others}."
    )


def for_launch(timer: str) -> str:
    return (
        f"Kernels {_where(timer)} finish faster than the host launches them. Capture them in a "
        'CUDA graph, as torch.compile(mode="reduce-overhead") does.'
    )


def for_host(timer: str) -> str:
    return (
        f"The GPU waits for host work {_where(timer)}. Do that work rarely, or in another thread "
        "or process."
    )


def for_compute(stages: dict[str, Stage]) -> str:
    timer = max(stages, key=lambda name: stages[name].device)
    return (
        f"The GPU is kept busy, mostly {_where(timer)}. Only less work for it will help: try mixed "
        "precision or torch.compile."
    )


def compute_on_a_cpu(input_share: float) -> str:
    hide = (
        "More workers or prefetch() can hide that; beyond it, only" if input_share > 0.1 else "Only"
    )
    return (
        f"Input is {input_share:.0%} of a typical step, and the rest is computing with no GPU "
        f"timed. {hide} less work or a faster device will help."
    )


def for_mixed(timer: str, has_input: bool) -> str:
    if not has_input:
        return f"The GPU waits {_where(timer)}. {ADD_DATA_TIMER}"
    return (
        f"The GPU waits {_where(timer)}, where launches and other host work are mixed. Add a "
        "timer around each."
    )


def for_unknown(timer: str, remedy: str) -> str:
    return f"The GPU may wait {_where(timer)}. {remedy}"


def for_next_cause(cause: str) -> str:
    what = "launching kernels" if cause == "launch" else "a sync"
    return f"The step is as limited by {what}, so fix both."


def for_straggler(rank: int, timer: str, excess_ms: float, own: str) -> str:
    return (
        f"The other ranks wait for rank {rank}, which takes {excess_ms:.3g} ms more "
        f"{_where(timer)}. {own or 'Check its machine and its share of the work.'}"
    )
