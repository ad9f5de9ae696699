"""Shards.

Samples are a 20 kB array and a label, shuffled, in batches of 64; each figure is a whole epoch,
start-up included. Modelled storage adds 2 ms to each open and read and caps all readers together at
110 MB/s, through `benchmarks/slow_storage.cpp`; the share of the cap counts the samples' own bytes.
"Random" arrays do not compress; "smooth" ones shrink about threefold. From the page cache no reader
has workers or batches, and each decodes to arrays. Mixing packs 200,000 samples of 4 kB, sorted
into 100 classes, and counts the distinct classes in a batch of 256; a full shuffle gives 92.4.
"""

import io
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

import slow_storage
from harness import ROOT, emit, interleaved, listed, peer, seconds
from torchpace import shards

SIZE, COUNT = 20_000, 30_000


class Made(Dataset):
    def __init__(self, count: int, size: int = SIZE, levels: int = 256) -> None:
        self.count, self.size, self.levels = count, size, levels

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        x = np.random.default_rng(index).integers(self.levels, size=self.size, dtype=np.uint8)
        x = x if self.levels == 256 else np.repeat(x[::2], 2)
        return {"x": x, "y": index * 100 // self.count}


class Files(Made):
    def __init__(self, folder: Path) -> None:
        super().__init__(2000)
        self.folder = folder

    def __getitem__(self, index: int) -> dict[str, Any]:
        with open(self.folder / f"{index}.npy", "rb", buffering=0) as file:  # one open, one read
            return {"x": np.load(io.BytesIO(file.read(2 * SIZE))), "y": index}


def rate(value: float) -> str:
    return f"{value:,.0f}/s"


def on_slow_storage(folder: Path) -> None:
    def samples_a_second(loader: DataLoader) -> float:
        start = time.perf_counter()
        return sum(len(batch["y"]) for batch in loader) / (time.perf_counter() - start)

    files = DataLoader(Files(folder / "files"), 64, shuffle=True, num_workers=2)
    ours = DataLoader(shards.ShardDataset(folder / "random"), 64, num_workers=2)
    rates = interleaved(
        {"ours": lambda: samples_a_second(ours), "files": lambda: samples_a_second(files)}, 3
    )
    gain, share = rates["ours"] / rates["files"], rates["ours"] * SIZE / 110e6
    row = rate(rates["ours"]), f"a file a sample {rate(rates['files'])}"
    result, met = f"{gain:.1f} times; {share:.0%} of the cap", gain >= 8 and share >= 0.85
    emit("20 kB samples, 2 workers", *row, result, "at least 8, and 85%", met, "modelled")


def from_the_page_cache(folder: Path, kind: str, dataset: Made) -> None:
    def epoch(samples: Iterable[Any]) -> Any:
        return seconds(lambda: sum(1 for _ in samples), len(dataset))

    contenders = {"ours": epoch(shards.ShardDataset(folder / kind))}
    if webdataset := peer("webdataset"):
        tars = sorted(map(str, (folder / kind).glob("*.tar")))
        contenders["webdataset"] = epoch(
            webdataset.WebDataset(tars, shardshuffle=10).shuffle(1000).decode()
        )
    if litdata := peer("litdata"):
        cache = litdata.streaming.Cache(str(folder / f"{kind}-litdata"), chunk_bytes="64MB")
        for index in range(len(dataset)):
            cache[index] = dataset[index]
        cache.done()
        cache.merge()
        own = litdata.StreamingDataset(str(folder / f"{kind}-litdata"), shuffle=True)
        contenders["litdata (its own format, uncompressed)"] = epoch(own)
    rates = {name: 1 / each for name, each in interleaved(contenders, 3).items()}
    ours = rates.pop("ours")
    gain = ours / rates.get("webdataset", float("nan"))
    row = rate(ours), listed(rates, rate), f"{gain:.1f} times webdataset", "at least 3", gain >= 3
    emit(f"From the page cache, {kind} arrays", *row)


def mixing(folder: Path) -> None:
    for shuffle in (False, True):
        shards.pack(
            Made(200_000, 4000), folder / f"sorted{shuffle}", shuffle=shuffle, compress=False
        )
        labels = np.array(
            [sample["y"] for sample in shards.ShardDataset(folder / f"sorted{shuffle}")]
        )
        distinct = np.mean([len(set(batch)) for batch in labels[: 781 * 256].reshape(-1, 256)])
        emit(f"Mixing, packed with `shuffle={shuffle}`", f"{distinct:.1f} classes a batch", "", "")


def training_loop(folder: Path) -> None:
    command = [sys.executable, ROOT / "examples/storage_bound.py", folder / "example"]
    output = subprocess.check_output(command, env=slow_storage.environment(folder), text=True)
    verdicts = re.findall(r"Bottleneck: (\w+)", output)
    steps = re.findall(r"([\d.]+ ms) a step \(p50", output)
    row = f"{verdicts[1]}, {steps[1]} a step", f"from files: {verdicts[0]}, {steps[0]}", ""
    met = verdicts == ["input", "compute"]
    emit("`examples/storage_bound.py`", *row, "from `input` to `compute`", met, "modelled")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "files").mkdir()
        for index in range(2000):
            np.save(folder / "files" / f"{index}.npy", Made(2000)[index]["x"])
        datasets = {"random": Made(COUNT), "smooth": Made(COUNT // 3, levels=16)}
        for kind, dataset in datasets.items():
            shards.pack(dataset, folder / kind)
        subprocess.run(
            [sys.executable, __file__, folder], env=slow_storage.environment(folder), check=True
        )
        for kind, dataset in datasets.items():
            from_the_page_cache(folder, kind, dataset)
        mixing(folder)
        training_loop(folder)


if __name__ == "__main__":
    on_slow_storage(Path(sys.argv[1])) if sys.argv[1:] else main()
