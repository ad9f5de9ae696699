"""Knows nothing of torchpace: two optimizers, gradient accumulation, a teacher and evaluation."""

import os
import signal
import sys

os.environ["SET_BEFORE_TORCH"] = str("torch" not in sys.modules)

import torch
from torch import nn
from torch.utils.data import DataLoader

if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    teacher = nn.Linear(4, 1).eval()
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model[::2]]
    train, test = DataLoader(torch.randn(48, 4), 4, shuffle=True), DataLoader(torch.randn(12, 4), 4)
    for _ in range(2):
        model.eval()
        with torch.no_grad():
            score = sum(model(x).sum() for x in test)
        model.train()
        for i, x in enumerate(train):
            with torch.no_grad():
                target = teacher(x)
            (model(x) - target).square().mean().backward()
            if i % 2:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    print(sys.argv[1:], os.environ["SET_BEFORE_TORCH"], score.item().hex(), torch.rand(()).item())
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
    if "crash" in sys.argv:
        raise KeyError("the script's own")
    if "interrupt" in sys.argv:
        signal.raise_signal(signal.SIGINT)
    sys.exit(7 if "exit" in sys.argv else 0)
