"""Trains a small network on scikit-learn's digits, prints the report and logs to TensorBoard."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchpace as tp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--logs", default="runs/digits")
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train_set, test_set = random_split(digits, [0.8, 0.2])
train_loader = tp.prefetch(DataLoader(train_set, batch_size=32, shuffle=True), device)
test_loader = tp.prefetch(DataLoader(test_set, batch_size=128), device)

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

tp.add_sink(tp.TensorBoardSink(args.logs), every=20)
for _ in range(args.epochs):
    for x, y in train_loader:
        with tp.gpu_timer("train"):
            with tp.gpu_timer("forward"):
                loss = nn.functional.cross_entropy(model(x), y)
            with tp.gpu_timer("backward"):
                optimizer.zero_grad()
                loss.backward()
            with tp.gpu_timer("optimizer"):
                optimizer.step()
        tp.meter("loss").update(loss, n=len(x))
        tp.step(samples=len(x))
    tp.meter("accuracy").reset()  # so that the report shows the last epoch's
    with tp.gpu_timer("eval", pause=True), torch.no_grad():
        for x, y in test_loader:
            tp.meter("accuracy").update((model(x).argmax(1) == y).float().mean(), n=len(x))

print(tp.report())
print(f"\nTo see the logs: tensorboard --logdir {args.logs}")
