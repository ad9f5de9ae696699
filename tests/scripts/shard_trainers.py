"""Under torchrun: which samples each trainer sees, with default arguments and with the advised."""

import json
import sys
import warnings

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

from torchpace._util import warn
from torchpace.shards import ShardDataset


class Model(lightning.LightningModule):
    def __init__(self, sets_epochs=False):
        super().__init__()
        self.weight, self.seen, self.sets_epochs = (
            torch.nn.Parameter(torch.ones(1)),
            [],
            sets_epochs,
        )
        self.dataset = ShardDataset(sys.argv[1])

    def forward(self, index, labels=None):
        self.seen += index.tolist()
        return {"loss": self.weight.sum()}

    def training_step(self, batch):
        return self(**batch)

    def train_dataloader(self):
        if self.sets_epochs:
            self.dataset.set_epoch(self.current_epoch)
        return DataLoader(self.dataset, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_lightning(is_advised):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": int(is_advised)}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options, **quiet)
    trainer.fit(model := Model(is_advised))
    return model.seen


def dataset(is_advised):
    return ShardDataset(sys.argv[1], **({"rank": 0, "world_size": 1} if is_advised else {}))


def under_accelerate(is_advised):
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(dataset(is_advised), 2))
    return [index for _ in range(2) for batch in loader for index in batch["index"].tolist()]


def under_transformers(is_advised):
    options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=2, **options
    )
    transformers.Trainer(model := Model(), arguments, train_dataset=dataset(is_advised)).train()
    return model.seen


found = {}
for train in under_lightning, under_accelerate, under_transformers:
    for is_advised in False, True:
        warn._told.clear()
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            seen = train(is_advised)
        said = " ".join(str(each.message) for each in heard if "torchpace" in str(each.message))
        found[f"{train.__name__} {is_advised}"] = {"seen": seen, "said": said}
print(f"\nRESULT {json.dumps(found)}\n", end="", flush=True)
