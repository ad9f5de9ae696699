"""Tokens and padding, in programs that know nothing of us."""

import pytest
import torch
from torch.utils.data import DataLoader

import simcuda
import torchpace as tp
from helpers import as_under_run, host_work

WIDTH = 40


def sample(length):
    mask = (torch.arange(WIDTH) < length).long()
    return {"input_ids": mask * 3, "attention_mask": mask}


DATA = [sample(2 + i % 5) for i in range(60)]  # 240 tokens


class Model(torch.nn.Linear):
    def __init__(self, ms=0):
        super().__init__(1, 1)
        self.ms = ms

    def forward(self, input_ids, attention_mask=None, **rest):
        host_work(self.ms)
        return self.weight.sum()


def tokens(report):
    return round(report.rates.get("tokens", 0) * report.step_ms.sum / 1e3)


def looking_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def train(batches, call=lambda model, batch: model(**batch), every=1, epochs=1, ms=0, test=()):
    model = Model(ms)
    optimizer = torch.optim.SGD(model.parameters())
    with as_under_run() as reports:
        for _ in range(epochs):
            for i, batch in enumerate(batches(), 1):
                call(model.train(), batch).backward()
                if i % every == 0:
                    optimizer.step()
            with torch.no_grad():
                for batch in test:
                    call(model.eval(), batch)
    return reports[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"every": 3},
        {"call": lambda model, batch: model(batch["input_ids"], batch["attention_mask"])},
        {"call": lambda model, batch: model(**batch) + model(**batch)},
        {"batches": lambda: looking_ahead(DataLoader(DATA, 4))},
        {"batches": lambda: tp.prefetch(DataLoader(DATA, 4), "cpu")},
        {"batches": lambda: [torch.utils.data.default_collate(DATA[i::15]) for i in range(15)]},
        {"test": DataLoader([sample(WIDTH)] * 20, 4)},
    ],
    ids=[
        "plain",
        "accumulated",
        "by position",
        "two passes",
        "looking ahead",
        "prefetched",
        "no loader",
        "with an evaluation",
    ],
)
def test_each_trained_token_counts_once(options):
    report = train(**{"batches": lambda: DataLoader(DATA, 4), "epochs": 2} | options)
    assert (tokens(report), report.padding) == (480, pytest.approx(0.9))


def test_ids_with_no_mask_are_tokens_of_unknown_padding():
    report = train(lambda: DataLoader([{"input_ids": s["input_ids"]} for s in DATA], 4))
    assert (tokens(report), report.padding) == (60 * WIDTH, None)


def test_a_mask_over_pairs_of_tokens_or_a_bare_tensor_shows_nothing():
    pairs = [{"input_ids": 1, "attention_mask": torch.ones(1, 4, 4, dtype=torch.bool)}] * 20
    bare = train(lambda: DataLoader(torch.ones(20, 4).long(), 4), lambda model, x: model(x))
    for report in train(lambda: DataLoader(pairs, 4)), bare:
        assert ("tokens" in report.rates, report.padding) == (False, None)


def test_heavy_padding_is_the_advice_with_its_prediction():
    report = train(lambda: DataLoader(DATA, 5), epochs=3, ms=30)
    found = report.diagnosis
    assert found.bottleneck == "compute" and "90% of the tokens are padding" in found.advice
    assert "removes 85%" in found.advice and "A step would then take" in str(report)
    assert found.predicted_step_ms == pytest.approx(0.2 * report.step_ms.mean, rel=0.6)
    assert report.context["precision"] == "float32"


@pytest.mark.simulator
def test_a_mask_on_the_gpu_is_counted_with_no_sync():
    batches = [{name: t.cuda() for name, t in batch.items()} for batch in DataLoader(DATA, 4)]
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    with as_under_run() as reports:
        for counted in False, True:  # the first steps make pinned memory
            with simcuda.counting("blocking_calls") as grown:
                for batch in batches:
                    model(**batch).backward()
                    optimizer.step()
            assert not (counted and grown["blocking_calls"])
    assert reports[0].steps == 30 and "tokens" in reports[0].rates


@pytest.mark.filterwarnings("ignore")
def test_the_trainers_callbacks_count_them(tmp_path):
    lightning, transformers = map(pytest.importorskip, ("lightning", "transformers"))
    from accelerate.state import AcceleratorState

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch["input_ids"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class WithLoss(Model):
        def forward(self, input_ids, attention_mask):
            return {"loss": super().forward(input_ids)}

    first, second = (m.PaceCallback(verbose=False) for m in (tp.lightning, tp.transformers))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=first, **quiet)
    trainer.fit(Module(), DataLoader(DATA, 4))
    AcceleratorState._reset_state(reset_partial_state=True)
    options = {"save_strategy": "no", "report_to": [], "use_cpu": True, "num_train_epochs": 2}
    options |= {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    transformers.Trainer(WithLoss(), arguments, None, DATA, callbacks=[second]).train()
    for report in first.report, second.report:
        assert (tokens(report), report.padding) == (480, pytest.approx(0.9))
