"""What was run, and on what."""

import functools
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._analysis.recording import LoaderFacts
from .._analysis.shapes import Shapes
from .._observers import machine
from .._observers.precision import Autocasts
from .._runtime import process, torch_compat
from .._runtime.core import native
from .._util import ranks
from .._util.secrets import masked_command
from .._util.warn import harmless

_GIT_TIMEOUT_S = 2.0
_FIRST_FOLDER = os.path.abspath(sys.path[0]) if os.path.isdir(sys.path[0] or ".") else os.sep


class Sightings:
    """What only the code that handles batches or models can see."""

    def __init__(self, is_on: bool) -> None:
        self.shapes = Shapes()
        self.weights: torch.dtype | None = None
        self.products: torch.dtype | None = None  # FSDP casts weights only while they are in use
        self.convolves = False  # cuDNN does so in TF32, unless told otherwise
        self.autocasts = Autocasts() if is_on else None
        self._batches = 0

    def add_batch(self, batch: Any) -> None:
        """Looks at ever fewer."""
        self._batches = count = self._batches + 1
        if not count & (count - 1):
            self.add_shapes(batch)

    @harmless("the report lacks the batches' shapes")
    def add_shapes(self, batch: Any) -> None:
        self.shapes |= Shapes.of(batch)

    def precision(self) -> str | None:
        if self.autocasts and (dtype := self.autocasts.dtype()):
            return f"autocast {dtype}".replace("torch.", "")
        dtype = self.products or self.weights
        return str(dtype).removeprefix("torch.") if dtype else None


@functools.cache
def _commit() -> str | None:
    """Of the script's repository, as it was when this process began, where the reflog says."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    began = time.time() - (time.perf_counter_ns() - process.began_ns()) / 1e9 + 1
    folder = os.path.dirname(script) if script and "-packages/" not in script else ""
    command = ["git", "-C", folder or _FIRST_FOLDER, "rev-parse", "HEAD", f"HEAD@{{@{began:.0f}}}"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.findall(rb"^[0-9a-f]{40,64}$", done.stdout, re.MULTILINE)
    return found[-1].decode() if found else None


@functools.cache
def _cpu() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def arithmetic_of(seen: Sightings) -> dict[str, Any]:
    device = native.device_in_use()
    return {
        "gpu": None if device is None else torch.cuda.get_device_name(device),
        "precision": seen.precision(),
        "tf32": None if device is None else torch.backends.cuda.matmul.fp32_precision == "tf32",
    }


@harmless("the report lacks its context")
def context_of(seen: Sightings, loader: LoaderFacts | None, is_prefetched: bool) -> dict[str, Any]:
    """Only JSON's types. None stands for what was not seen."""
    loader = loader if loader and loader.per_step else None
    shapes = (loader and loader.batch_shapes) or seen.shapes.by_name
    return {
        "command": masked_command(list(map(str, sys.argv))),
        "commit": _commit(),
        "torchpace": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cpu": _cpu(),
        "cores": machine.cores(),
        "threads": torch.get_num_threads(),
        **arithmetic_of(seen),
        "world_size": ranks.rank_and_size()[1],
        "batch_shapes": shapes or None,
        **(loader.settings if loader else {}),
        "prefetch": is_prefetched,
        "compiled": torch_compat.has_compiled(),
        "cuda_graphs": torch_compat.has_cuda_graphs(),
    }
