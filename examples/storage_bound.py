"""A loop that waits for many small files, and the same loop on shards.

Give it a new folder on the storage in question. To model slow storage on a fast disk:

    python benchmarks/slow_storage.py /tmp/slow examples/storage_bound.py /tmp/slow
"""

import io
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchpace as tp
from torchpace import shards

SAMPLES, FEATURES = 1280, 5000  # 20 kB each


class Files(Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = [folder / f"{index}.npy" for index in range(SAMPLES)]
        folder.mkdir(parents=True)
        for path in self.paths:
            np.save(path, np.random.standard_normal(FEATURES).astype(np.float32))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        x = torch.from_numpy(np.load(io.BytesIO(self.paths[index].read_bytes())))
        return x, int(x[0] > 0)


def train(loader: DataLoader) -> tp.Report:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tp.reset(warmup=2)
    for x, y in tp.prefetch(loader, device):
        with tp.gpu_timer("train"):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        tp.step(samples=len(x))
    return tp.report()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    files = Files(folder / "files")
    before = train(DataLoader(files, batch_size=32, shuffle=True, num_workers=2))
    print(f"From files:\n{before}\n")

    shards.pack(files, folder / "shards", shuffle=True)
    after = train(DataLoader(shards.ShardDataset(folder / "shards"), batch_size=32))
    print(f"From shards:\n{after}\n\n{tp.compare(before, after)}")
