"""Under torchrun: gradients of DDP and FSDP2, with and without `time_modules`."""

import json

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchpace as tp
from models import Transformer, gradients


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for each in *model.blocks, model:
        fully_shard(each, mesh=mesh)
    return model


def run(wrap, is_timed):
    tp.reset()
    torch.manual_seed(0)
    model = wrap(Transformer(dropout=0.3, checkpoints="plain"))
    handle = is_timed and tp.time_modules(model, 2)
    model(torch.arange(16).reshape(2, 8) + dist.get_rank()).sum().backward()
    if handle:
        handle.remove()
    return gradients(model)


def outcome(wrap):
    is_same, timers = run(wrap, False) == run(wrap, True), tp.report().timers
    return [is_same, timers["forward/blocks.*"].count, timers["backward/blocks.*"].count]


dist.init_process_group("gloo")
found = {"ddp": outcome(torch.nn.parallel.DistributedDataParallel), "fsdp": outcome(sharded)}
print(f"RESULT {json.dumps(found)}\n", end="", flush=True)
dist.destroy_process_group()
