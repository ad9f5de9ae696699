"""Runs Python with a folder slowed to modelled network storage: 2 ms a call, and 110 MB/s.

python benchmarks/slow_storage.py /tmp/slow examples/storage_bound.py /tmp/slow
"""

import os
import sys
from pathlib import Path

from harness import simcuda


def environment(folder: str | Path) -> dict[str, str]:
    library = simcuda.compile_library("slow_storage", [Path(__file__).with_suffix(".cpp")])
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()
    return {**os.environ, "LD_PRELOAD": preload, "SLOW_STORAGE": os.path.abspath(folder)}


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], environment(sys.argv[1]))
