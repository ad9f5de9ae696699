"""The diagnosis.

Each loop has a known bottleneck. It runs for 60 steps (36 where a step is 100 ms or more) and is
diagnosed; then the advised fix is applied, and the loop is measured again over the same steps with
sampling off, whose cost a long run pays only at its start. The first six are the signatures in
[the diagnosis page](diagnosis.md); the others vary the step (2 to 200 ms), the jitter (up to 30%),
the mix and where the timers are, and start with slow steps.
`python benchmarks/bench_diagnosis.py --record` also rewrites the timelines that the tests read.
"""

import contextlib
import dataclasses
import gzip
import itertools
import json
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

from harness import ROOT, emit, simcuda, use_gpu

KIND = use_gpu()

import torch  # noqa: E402

import torchpace as tp  # noqa: E402
from helpers import gpu_work, host_work  # noqa: E402
from torchpace import _plain  # noqa: E402

LINK = 1e9  # bytes a second


@dataclasses.dataclass(frozen=True)
class Loop:
    truth: str
    load: float = 0
    gpu: float = 10
    launches: int = 1
    launching: float = 0  # host time for all the launches
    logging: float = 0
    sync: str = ""
    copy: float = 0
    copies: str = "pageable"
    waits_on: str = "cpu"
    jitter: float = 0
    timers: str = "flat"
    slow_start: bool = False

    def fixed(self) -> "Loop":
        fixes: dict[str, dict[str, Any]] = {
            "compute": {},
            "input": {"load": 0},
            "host": {"logging": 0},
            "launch": {"launches": 1, "launching": 0},
            "sync": {"sync": ""},
            "transfer": {"copy": self.copy / 2}
            if self.copies == "prefetch"
            else {"copies": "prefetch"},
        }
        return dataclasses.replace(self, **fixes[self.truth])

    def scaled(self, factor: float, **changes: Any) -> "Loop":
        times = ("load", "gpu", "launching", "logging", "copy")
        return dataclasses.replace(self, **{n: getattr(self, n) * factor for n in times}, **changes)


SIGNATURES = [
    Loop("compute", load=4),
    Loop("input", load=15),
    Loop("launch", gpu=2, launches=100, launching=10),
    Loop("sync", load=4, sync="item"),
    Loop("sync", load=1, sync="cuda"),
    Loop("sync", load=8, sync="timers"),
]
OTHERS = [
    Loop("compute", load=2, launches=20, launching=4),
    Loop("compute", launches=20, launching=5, sync="item"),
    Loop("input", load=20, gpu=6, waits_on="storage"),
    Loop("input", load=16, gpu=6, sync="item"),
    Loop("launch", load=1, gpu=4, launches=20, launching=10, sync="item"),
    Loop("launch", gpu=4, launches=20, launching=10, sync="cuda"),
    Loop("host", load=1, gpu=6, logging=12),
    Loop("sync", load=2, logging=3, sync="float"),
    Loop("transfer", copy=6),
    Loop("transfer", copy=5, copies="pinned"),
    Loop("transfer", gpu=6, copy=16, copies="prefetch"),
]
VARIANTS = [
    {"factor": 0.3, "timers": "nested"},
    {"factor": 1, "jitter": 0.3, "timers": "data only", "slow_start": True},
    {"factor": 3, "jitter": 0.1, "slow_start": True},
]
LOOPS = SIGNATURES + [loop.scaled(**variant) for loop in OTHERS for variant in VARIANTS]
LOOPS += [SIGNATURES[0].scaled(0.2), SIGNATURES[1].scaled(13), SIGNATURES[3].scaled(14)]


def run(loop: Loop, sample: bool = True) -> tp.Registry:
    registry, rng = tp.Registry(sample=sample), random.Random(0)
    total = loop.load + loop.gpu + loop.logging
    loss, small = torch.ones(()).cuda(), torch.ones(4)
    batch = torch.empty(int(loop.copy / 1e3 * LINK), dtype=torch.uint8)
    batch = batch if loop.copies == "pageable" else batch.pin_memory()

    def vary(ms: float) -> float:
        return ms * rng.uniform(1 - loop.jitter, 1 + loop.jitter)

    def batches() -> Iterator[torch.Tensor]:
        for _ in range(36 if total >= 100 else 60):
            if loop.sync == "cuda":
                small.cuda()
            if loop.waits_on == "storage":
                time.sleep(vary(loop.load) / 1e3)
            else:
                host_work(vary(loop.load))
            yield batch

    @contextlib.contextmanager
    def timer(name: str) -> Iterator[None]:
        with contextlib.nullcontext() if loop.timers == "data only" else registry.gpu_timer(name):
            yield
            if loop.sync == "timers":
                torch.cuda.synchronize()

    if loop.copies == "prefetch":
        loader = tp.prefetch(batches(), registry=registry, reuses_buffers=False)
    else:
        loader = tp.watch(batches(), registry=registry)
    for step, x in enumerate(loader):
        with timer("step") if loop.timers == "nested" else contextlib.nullcontext():
            with timer("train"):
                if loop.slow_start and step < 2:
                    time.sleep(10 * total / 1e3)
                if loop.copy:
                    x.cuda(non_blocking=True)
                gpu, launching = vary(loop.gpu), vary(loop.launching)
                for _ in range(loop.launches):
                    host_work(launching / loop.launches)
                    gpu_work(gpu / loop.launches)
                if loop.sync == "item":
                    loss.item()
            with timer("log"):
                if loop.sync == "float":
                    float(loss)
                host_work(vary(loop.logging))
        registry.step()
    return registry


def steady_ms(report: tp.Report) -> float:
    points = report.trend[10:]
    return sum(point.mean_ms for point in points) / len(points)


def main() -> None:
    outcomes, errors, recordings = [], [], []
    for loop in LOOPS:
        registry = run(loop)
        found = registry.report().diagnosis
        recordings.append([loop.truth, _plain.dump(registry._recording(registry._snapshot(True)))])
        outcomes.append(found.bottleneck if found.bottleneck != loop.truth else "right")
        line = f"{outcomes[-1]:12} {loop}"
        if outcomes[-1] == "right":
            after = steady_ms(run(loop.fixed(), sample=False).report())
            errors.append(abs(found.predicted_step_ms / after - 1))
            line = f"{errors[-1]:5.1%} {found.predicted_step_ms:.2f} {after:.2f} {line}"
        print(line, file=sys.stderr)
    right, open_ = outcomes.count("right"), outcomes.count("undetermined")
    wrong = len(LOOPS) - right - open_
    result = f"{right} right, {open_} undetermined, {wrong} wrong"
    met = wrong == 0 and open_ <= len(LOOPS) / 10
    emit(
        f"Verdicts on {len(LOOPS)} loops", result, "", "", "none wrong, at most 10% open", met, KIND
    )
    errors.sort()
    result = f"median {errors[len(errors) // 2]:.1%}, worst {errors[-1]:.1%}"
    within = f"{sum(error <= 0.1 for error in errors)} of {len(errors)} within 10%"
    emit("Error of the predicted step", result, "", within, "within 10%", errors[-1] <= 0.1, KIND)
    if "--record" in sys.argv:
        chosen = itertools.compress(recordings, (outcome == "right" for outcome in outcomes))
        text = json.dumps(
            json.loads(json.dumps(list(chosen)), parse_float=lambda s: round(float(s), 3))
        )
        (ROOT / "tests/data/timelines.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    with simcuda.settings(bytes_per_second=LINK, move_limit=1000):
        main()
