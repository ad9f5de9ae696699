"""The gate of `compare`.

The gate is that of `--fail-over 5`. Each run is a process, with 100 steps of about 20 ms.
The loops are matrix products on all cores, pure Python, a loader that limits with two workers, and
a sleep, as for a GPU. On the busy machine, up to three other processes spin, each for a random
stretch of up to 3 s at a time. Every ordered pair of 8 identical runs is compared. On the quiet
machine, 8 runs are also compared with 8 that do 18% more work for a sample, which is a loss of 15%.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchpace as tp
from harness import emit

RUNS, STEPS, MORE_WORK = 8, 100, 1 / 0.85
FORK = multiprocessing.get_context("fork")


def python(amount: float) -> int:
    return sum(abs(i) for i in range(int(400_000 * amount)))


def products(amount: float) -> Iterator[Any]:
    x = torch.rand(320, 320)
    return (sum(x @ x for _ in range(round(40 * amount))) for _ in range(STEPS))


LOOPS: dict[str, Callable[[float], Any]] = {
    "matrix products": products,
    "Python": lambda amount: (python(amount) for _ in range(STEPS)),
    "workers": lambda amount: DataLoader(
        range(STEPS), num_workers=2, collate_fn=lambda _: python(2 * amount)
    ),
    "a sleep": lambda amount: (time.sleep(0.02 * amount) for _ in range(STEPS)),
}


def run(loop: str, amount: float, path: Path) -> Path:
    def train() -> None:
        tp.reset()
        for _ in LOOPS[loop](amount):
            tp.step(samples=1)
        tp.report().save(path)

    (process := FORK.Process(target=train)).start()
    process.join()
    return path


def spin_now_and_then(seed: int, parent: int) -> None:
    rng = random.Random(seed)
    while os.getppid() == parent:
        end = time.monotonic() + rng.uniform(0, 3)
        while time.monotonic() < end:
            pass
        time.sleep(rng.uniform(0, 3))


@contextlib.contextmanager
def busy_machine() -> Iterator[None]:
    others = [FORK.Process(target=spin_now_and_then, args=(i, os.getpid())) for i in range(3)]
    for process in others:
        process.start()
    yield
    for process in others:
        process.kill()
        process.join()


def fails(pair: tuple[Path, Path]) -> bool:
    entry = tp.compare(*pair).entries[1]
    return not entry.within_noise and entry.change < -0.05


def main(folder: Path) -> None:
    tp.reset()
    outcomes: dict[str, dict[str, list[bool]]] = {"busy": {}, "quiet": {}, "loss": {}}
    for loop in LOOPS:
        with busy_machine():
            busy = [run(loop, 1, folder / f"{loop}-busy-{i}.json") for i in range(RUNS)]
        turns = [
            [
                run(loop, amount, folder / f"{loop}-{amount:.2f}-{i}.json")
                for amount in (1, MORE_WORK)
            ]
            for i in range(RUNS)
        ]
        usual, slower = zip(*turns, strict=True)
        outcomes["busy"][loop] = list(map(fails, itertools.permutations(busy, 2)))
        outcomes["quiet"][loop] = list(map(fails, itertools.permutations(usual, 2)))
        outcomes["loss"][loop] = list(map(fails, itertools.product(usual, slower)))
    for case, work in {
        "busy": "Identical runs that fail, on a busy machine",
        "quiet": "Identical runs that fail, on a quiet one",
        "loss": "A loss of 15% that is caught, on a quiet one",
    }.items():
        every = [outcome for found in outcomes[case].values() for outcome in found]
        detail = "; ".join(f"{loop} {sum(found)}" for loop, found in outcomes[case].items())
        target = (
            ("all", all(every))
            if case == "loss"
            else ("under 1 in 50", 50 * sum(every) < len(every))
        )
        emit(work, f"{sum(every)} of {len(every)} pairs", "", detail, *target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1] if sys.argv[1:] else name))
