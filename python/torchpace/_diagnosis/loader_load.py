"""Whether the processes or thread that load want a CPU, or wait for something else."""

import multiprocessing
import threading
import time
from collections import deque
from pathlib import Path

FETCH_THREAD = "torchpace-fetch"
_LEAST_INTERVAL_S = 0.01


def _wanted_cpu_s(folder: str) -> float | None:
    """Time spent running, plus time spent in line for a CPU."""
    try:
        return sum(map(int, Path(folder, "schedstat").read_text().split()[:2])) / 1e9
    except (OSError, ValueError):
        return None


class LoaderLoad:
    def __init__(self) -> None:
        self.workers = 0
        self.cpu: float | None = None
        self.fetches_ms: deque[float] = deque(maxlen=200)  # the latest on a fetch thread
        self._before: dict[str, float] = {}
        self._time = 0.0

    def look(self) -> None:
        """Measures since the last look. Loaders that have ended leave the last result standing."""
        now = time.monotonic()
        if now - self._time < _LEAST_INTERVAL_S:
            return
        processes = [f"/proc/{c.pid}" for c in multiprocessing.active_children() if c.daemon]
        threads = [
            f"/proc/self/task/{thread.native_id}"
            for thread in threading.enumerate()
            if thread.name == FETCH_THREAD
        ]
        seen = {key: s for key in processes + threads if (s := _wanted_cpu_s(key)) is not None}
        shares = {
            key: (seconds - self._before[key]) / (now - self._time)
            for key, seconds in seen.items()
            if seconds > self._before.get(key, seconds)  # idle ones belong to another loader
        }
        workers = [share for key, share in shares.items() if key in processes]
        if active := workers or list(shares.values()):
            self.workers, self.cpu = len(workers), sum(active) / len(active)
        self._before, self._time = seen, now
