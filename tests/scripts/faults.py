"""DDP on gloo with one planted fault: `faults.py FOLDER FAULT RANK`, under torchrun or `jobs`."""

import ctypes
import os
import random
import signal
import sys
import time

import torch
import torch._dynamo  # else DDP imports it, which can take longer than a hang is allowed
import torch.distributed as dist

import torchpace as tp

AT_STEP = 25


def train(folder, fault, culprit, rendezvous=None):
    torch.set_num_threads(1)
    tp.publish(folder, every_s=0.25, hang_after_s=1.5)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)
    other_group = dist.new_group()

    def strikes(kind, step):
        return (fault, rank, step) == (kind, culprit, AT_STEP)

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 10**4

        def __getitem__(self, step):
            if strikes("loader", step) or strikes("worker", step):
                time.sleep(1000)
            return torch.ones(4)

    def evaluate_on_one_rank():
        time.sleep(1000)

    def over_a_slow_link(_, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: time.sleep(0.04) or done.value()[0])

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    if fault == "link":
        model.register_comm_hook(None, over_a_slow_link)
    turns = random.Random(0)
    worker = {"num_workers": 1, "multiprocessing_context": "fork"} if fault == "worker" else {}
    loader = torch.utils.data.DataLoader(Samples(), **worker)
    for step, batch in enumerate(tp.watch(loader)):
        is_late = rank == (turns.randrange(size) if fault == "turns" else culprit)
        is_late = is_late and fault in ("slow", "uneven", "turns")
        with tp.gpu_timer("train"):
            time.sleep(0.05 if is_late else 0.01)
            loss = model(batch).sum()
            if strikes("backward", step):
                loss.register_hook(lambda _: time.sleep(1000))
            if strikes("collective", step):
                dist.barrier(other_group)
            if strikes("receive", step):
                dist.recv(torch.ones(1), (rank + 1) % size, other_group)
            if strikes("gil", step):
                ctypes.PyDLL(None).sleep(1000)
            if strikes("killed", step) or strikes("stopped", step):
                os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            loss.backward()
        if strikes("checkpoint", step):
            with tp.gpu_timer("upload", pause=True):
                time.sleep(1000)
        if strikes("evaluation", step):
            evaluate_on_one_rank()
        tp.step(tokens=500 if is_late and fault == "uneven" else 100)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
