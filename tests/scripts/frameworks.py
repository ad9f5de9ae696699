"""Under torchrun: records which samples each rank sees under Lightning and accelerate."""

import json
import os
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader

import torchpace as tp


def make_loader():
    return DataLoader(range(20), batch_size=2, shuffle=True)


def prefetched():
    batches = tp.report().prefetch
    tp.reset()
    return batches.batches if batches else 0


class Recorder(lightning.LightningModule):
    def __init__(self, makes_loader):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.epochs = [[], []]
        if makes_loader:
            self.train_dataloader = lambda: tp.prefetch(make_loader(), "cpu")

    def training_step(self, batch):
        self.epochs[self.current_epoch] += batch.tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(in_hook):
    model = Recorder(in_hook)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model, None if in_hook else tp.prefetch(make_loader(), "cpu"))
    return {"epochs": model.epochs, "prefetched": prefetched()}


def with_accelerate(prepare):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = prepare(accelerator)
    epochs, syncs = [[], []], []
    for epoch in epochs:
        for batch in loader:
            with accelerator.accumulate():
                epoch += batch.tolist()
                syncs.append(accelerator.sync_gradients)
    told = [str(warning.message) for warning in caught if "torchpace" in str(warning.message)]
    return {"epochs": epochs, "syncs": syncs, "prefetched": prefetched(), "warnings": told}


outcome = {
    "lightning": with_lightning(in_hook=False),
    "lightning hook": with_lightning(in_hook=True),
    "plain": with_accelerate(lambda a: a.prepare(make_loader())),
    "watch after": with_accelerate(lambda a: tp.watch(a.prepare(make_loader()))),
    "prefetch after": with_accelerate(lambda a: tp.prefetch(a.prepare(make_loader()))),
    "prefetch before": with_accelerate(lambda a: a.prepare(tp.prefetch(make_loader(), "cpu"))),
}
Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(outcome))
