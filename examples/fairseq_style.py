"""A fairseq-style training loop. Only the import of the meters is torchpace's."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn

import torchpace.meters


def train(
    batches: Iterable[Any],
    train_step: Callable[[Any], torch.Tensor],
    meters: ModuleType = torchpace.meters,  # was: from fairseq import meters
) -> dict[str, float]:
    loss_meter = meters.AverageMeter(round=3)
    words_per_second = meters.TimeMeter()
    train_wall = meters.StopwatchMeter()
    for tokens in batches:
        train_wall.start()
        loss = train_step(tokens)
        train_wall.stop()
        loss_meter.update(loss, tokens.numel())  # the tensor itself: no .item()
        words_per_second.update(tokens.numel())
    return {
        "loss": loss_meter.smoothed_value,
        "wps": words_per_second.avg,
        "train_wall": train_wall.sum,
        "p90_ms": 1e3 * train_wall.p(90),
    }


def main() -> None:
    """Fits a model of the next byte to this file."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with open(__file__, "rb") as file:
        windows = torch.tensor(list(file.read())).unfold(0, 33, 1)
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def train_step(tokens: torch.Tensor) -> torch.Tensor:
        logits = model(tokens[:, :-1]).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    batches = [windows[torch.randint(len(windows), (16,))] for _ in range(200)]
    stats = train(torchpace.prefetch(batches, device), train_step)
    print(" | ".join(f"{name} {value:.6g}" for name, value in stats.items()))


if __name__ == "__main__":
    main()
