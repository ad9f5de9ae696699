"""Runs out of GPU memory in the forward pass of step 4. The argument names who owns the loop."""

import sys

import torch
from torch import nn

MB = 1 << 20
DATA = [{"x": torch.ones(1024)}] * 40


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4 * MB))
        self.tied = self.weight
        self.calls = 0

    def forward(self, x, labels=None):
        self.calls += 1
        torch.cuda.empty_cache()
        activations = torch.empty(1000 * MB, dtype=torch.uint8, device="cuda")
        if self.calls == 4:
            torch.empty(torch.cuda.mem_get_info()[1] - 100 * MB, dtype=torch.uint8, device="cuda")
        del activations
        return {"loss": (self.weight * 2).sum()}


def plain():
    model = Model().cuda()
    optimizer = torch.optim.Adam([model.weight])
    for batch in torch.utils.data.DataLoader(DATA, 2):
        model(**batch)["loss"].backward()
        optimizer.step()


def lightning():
    import lightning

    from torchpace.lightning import PaceCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam([self.model.weight])

    callbacks = [PaceCallback(save="run.json")]
    trainer = lightning.Trainer(devices=1, logger=False, callbacks=callbacks, max_epochs=1)
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 2))


def transformers():
    import transformers

    from torchpace.transformers import PaceCallback

    torch.cuda.device_count = lambda: 1
    arguments = transformers.TrainingArguments("out", report_to=[], optim="adamw_torch")
    callbacks = [PaceCallback(save="run.json")]
    transformers.Trainer(Model(), arguments, train_dataset=DATA, callbacks=callbacks).train()


globals()[sys.argv[1]]()
