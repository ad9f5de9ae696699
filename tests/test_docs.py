"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex
import sys
import types
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from helpers import TESTS
from torchpace._cli import _parser
from torchpace._dispatch import _with_sinks

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(b, id=p.stem) for p in PAGES for b in pattern.findall(p.read_text())]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.filterwarnings("error:torchpace")
@pytest.mark.parametrize("source", blocks("python"))
def test_python_blocks_run(source, tmp_path, monkeypatch):
    if "lightning" in source:
        pytest.importorskip("lightning")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(4, 1).to(device)
    dataset = TensorDataset(torch.rand(64, 4), torch.rand(64, 1))

    def train_step(x, y):
        loss = (model(x) - y).square().mean()
        loss.backward()
        return loss

    services = {name: mock.MagicMock(types.ModuleType(name)) for name in ("wandb", "mlflow")}
    for name, service in services.items():  # these would reach for a network
        service.mock_add_spec(["init", "start_run", "log_metrics"])
        monkeypatch.setitem(sys.modules, name, service)
    monkeypatch.chdir(tmp_path)
    given = {"model": model, "dataset": dataset, "device": device, "train_step": train_step}
    try:
        exec(source, {**given, "loader": DataLoader(dataset, 8)})
    finally:
        for dispatcher in list(_with_sinks):
            for outlet in dispatcher._outlets:
                dispatcher._remove(outlet)
    if "wandb" in source:
        services["wandb"].init().log.assert_called_once_with({"loss": 0.5, "step": 0})
        assert services["mlflow"].log_metrics.call_args.args == ({"loss": 0.5},)


@pytest.mark.parametrize("source", [b for b in blocks("sh") if "torchpace " in b.values[0]])
def test_commands_parse(source):
    for line in source.splitlines():
        words = shlex.split(line, comments=True)
        if "torchpace" in words:
            assert callable(_parser().parse_args(words[words.index("torchpace") + 1 :]).command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
