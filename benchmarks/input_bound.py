"""Training scripts that wait for their loaders, each in its own way. None uses torchpace.

python benchmarks/input_bound.py KIND FOLDER
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

BATCH = 8


def compute(ms: float) -> None:
    end = time.thread_time() + ms / 1e3
    while time.thread_time() < end:
        pass


def sleep(ms: float) -> None:
    time.sleep(ms / 1e3)


def decode(folder: Path) -> object:
    return np.asarray(Image.open(folder / "image.jpg").resize((64, 64)))


@dataclass
class Samples(Dataset[torch.Tensor]):
    work: Callable[[], object]
    length: int
    width: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        self.work()
        return torch.zeros(self.width)


class Stream(IterableDataset[torch.Tensor]):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[i] for i in range(first, len(self.samples), stride))


@dataclass
class Kind:
    work: Callable[[Path], object]  # for a sample
    device_ms: float = 0  # a step's sleep, as for an accelerator
    host_ms: float = 0
    workers: int = 0
    batches: int = 10_000  # in an epoch
    start_ms: float = 0  # of a worker
    width: int = 4
    streams: bool = False
    most_workers: int = 99  # beyond that, one raises


KINDS = {
    "Python transforms": Kind(lambda _: compute(2), device_ms=5),
    "JPEG files": Kind(decode, device_ms=8),
    "slow storage": Kind(lambda _: sleep(5), device_ms=8),
    "storage and decoding": Kind(lambda _: (sleep(2), compute(1)), device_ms=6, workers=1),
    "short epochs": Kind(lambda _: compute(0.5), device_ms=8, workers=2, batches=10, start_ms=150),
    "short epochs, no workers": Kind(lambda _: compute(1.5), device_ms=8, batches=10),
    "a stream": Kind(lambda _: sleep(3), device_ms=7, streams=True),
    "training on the CPU": Kind(lambda _: compute(1.2), host_ms=10),
    "large batches": Kind(lambda _: sleep(0.7), device_ms=10, width=500_000),
    "a limit on connections": Kind(lambda _: sleep(4), device_ms=8, most_workers=2),
}


def write_files(folder: Path) -> None:
    noise = np.random.default_rng(0).integers(0, 255, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(folder / "image.jpg", quality=90)


def make_loader(kind: Kind, folder: Path, **changes: Any) -> DataLoader[Any]:
    def start(worker: int) -> None:
        if worker >= kind.most_workers:
            raise ConnectionError("too many connections")
        sleep(kind.start_ms)

    samples = Samples(lambda: kind.work(folder), kind.batches * BATCH, kind.width)
    options = {"num_workers": kind.workers, "worker_init_fn": start} | changes
    return DataLoader(Stream(samples) if kind.streams else samples, BATCH, **options)


def steps(kind: Kind, loader: Any) -> Iterator[None]:
    torch.set_num_threads(1)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.register_forward_hook(lambda *_: compute(kind.host_ms))
    while True:
        for batch in loader:
            model(batch[:, :4]).sum().backward()
            sleep(kind.device_ms)
            optimizer.step()
            yield


if __name__ == "__main__":
    chosen = KINDS[sys.argv[1]]
    for _ in steps(chosen, make_loader(chosen, Path(sys.argv[2]))):
        pass
