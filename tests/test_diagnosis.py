"""Diagnosing live loops, and what sampling must leave alone."""

import cProfile
import json
import pickle
import sys
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import simcuda
import torchpace as tp
from helpers import PRELUDE, gpu_work, host_work, script, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def loop(body, steps=25, load_ms=4):
    for _ in tp.watch(host_work(load_ms) for _ in range(steps)):
        with tp.gpu_timer("train"):
            gpu_work(20)
            body()
        tp.step()
    return tp.report().diagnosis


@pytest.mark.gpu
def test_each_hidden_sync_is_found_with_its_line_and_how_often():
    value, on_host = torch.ones(1).cuda(), torch.ones(1)

    def body():
        value.item()
        on_host.cuda(), value.cpu()
        float(value)
        torch.cuda.synchronize()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        filters = list(warnings.filters)
        found = loop(body)
        assert warnings.filters == filters
    first = body.__code__.co_firstlineno
    assert {(s.file, s.line - first): s.per_step for s in found.syncs} == {
        (__file__, 1): 1,
        (__file__, 2): 2,
        (__file__, 3): 1,
        (__file__, 4): 1,
    }
    assert (found.bottleneck, found.syncs[0].call) == ("sync", "item")
    assert f"{__file__}:{first + 1}" in found.advice
    assert (torch.cuda.get_sync_debug_mode(), sys.getprofile()) == (0, None)


@pytest.mark.gpu
def test_the_users_own_sync_warnings_and_profiler_stay():
    value = torch.ones(1).cuda()
    with pytest.warns(UserWarning, match="synchroniz") as caught:
        torch.cuda.set_sync_debug_mode(1)
        try:
            loop(value.item, steps=10)
        finally:
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode(0)
    assert (mode, sum("called a" in str(warning.message) for warning in caught)) == (1, 10)
    tp.reset()
    with cProfile.Profile() as profile:
        loop(lambda: pickle.dumps(warnings.filters), steps=10)
    calls = [
        e.callcount for e in profile.getstats() if getattr(e.code, "co_name", "") == "gpu_work"
    ]
    assert calls == [10]


@pytest.mark.simulator
def test_diagnosing_adds_no_sync_and_a_busy_gpu_is_never_held():
    gpu_work(300)
    with simcuda.counting("blocking_calls", "busy_ns") as grown:
        found = loop(lambda: None, steps=50, load_ms=1)
    assert (found.bottleneck, found.syncs, found.idle_ms) == ("compute", [], 0)
    assert grown == {"blocking_calls": 0, "busy_ns": 1e9}


@pytest.mark.simulator
@pytest.mark.parametrize(("sample", "verdict"), [(True, "launch"), (False, "undetermined")])
def test_launch_overhead_takes_sampling_to_see(sample, verdict):
    registry, x = tp.Registry(sample=sample), torch.ones(8).cuda()
    with simcuda.counting("blocking_calls") as grown:
        for _ in range(100):
            with registry.gpu_timer("train"):
                for _ in range(400):
                    x = x + 1
            registry.step()
    found = registry.report().diagnosis
    assert (found.bottleneck, grown["blocking_calls"]) == (verdict, 0), found.advice


def launches(count, host_ms, gpu_ms):
    for _ in range(count):
        host_work(host_ms)
        gpu_work(gpu_ms)


@pytest.mark.simulator
def test_a_step_with_more_launches_than_the_queue_holds_is_diagnosed():
    with simcuda.settings(queue_limit=100), simcuda.counting("busy_ns") as grown:
        for _ in range(25):
            for name in ("forward", "backward"):
                with tp.gpu_timer(name):
                    launches(400, 0.05, 0.01)
            tp.step()
        report = tp.report()
    found = report.diagnosis
    assert found.bottleneck == "launch", found.advice
    assert found.predicted_step_ms < 0.5 * report.step_ms.p50
    assert found.idle_ms <= report.step_ms.mean - 8
    assert grown["busy_ns"] / 1e6 - 25 * 8 < 8 * 2 * report.step_ms.max  # the holds


@pytest.mark.simulator
def test_holds_do_not_grow_for_what_follows_a_sync():
    value = torch.ones(1).cuda()
    with simcuda.counting("busy_ns") as grown:
        for _ in range(60):
            launches(20, 0.1, 0.05)
            value.item()
            with tp.gpu_timer("data"):
                host_work(2)
            tp.step()
    assert 0 < grown["busy_ns"] / 1e6 - 60 < 60  # eight that grew would add up to 140 ms


@pytest.mark.simulator
def test_a_gpu_that_was_never_made_current_is_diagnosed():
    done = script("""
        from helpers import host_work
        x = torch.ones(8).to("cuda:1")
        for _ in range(60):
            with tp.gpu_timer("train"):
                for _ in range(300):
                    x = x.add(1)
                    host_work(0.02)
            tp.step()
        result([tp.report().diagnosis.bottleneck, sorted(simcuda.contexts())])
    """)
    assert done.result == ["launch", [1]]


@pytest.mark.simulator
def test_no_hold_gets_into_the_users_profile():
    def steps(count):
        with simcuda.counting("busy_ns") as grown:
            for _ in range(count):
                launches(50, 0.1, 0.01)
                tp.step()
        return grown["busy_ns"] / 1e6 / count

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert steps(15) == 0.5
    assert steps(15) > 0.5


@pytest.mark.gpu
def test_a_sync_at_a_graph_break_is_found_and_nothing_more_is_compiled():
    value = torch.ones(1).cuda()

    @torch.compile(backend="eager")
    def body():
        torch._dynamo.graph_break()
        return value.tolist() if value.is_nonzero() else None

    body()
    with torch.compiler.set_stance("fail_on_recompile"):
        found = loop(body)
    assert (found.bottleneck, found.syncs[0].file) == ("sync", __file__)


@pytest.mark.simulator
@pytest.mark.parametrize(("load_ms", "verdict"), [(4, "compute"), (40, "input")])
def test_streams_that_share_one_hardware_queue_get_the_same_verdict(load_ms, verdict):
    with simcuda.settings(one_queue=1):
        assert loop(lambda: None, steps=80, load_ms=load_ms).bottleneck == verdict


class Slow(Dataset):
    def __init__(self, work):
        self.work = work

    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.04) if self.work == "storage" else host_work(40)
        return index


@pytest.mark.parametrize(("wrap", "workers"), [(tp.watch, 0), (tp.watch, 2), (tp.prefetch, 0)])
@pytest.mark.parametrize("work", ["storage", "CPU"])
def test_a_loader_that_waits_on_storage_is_told_from_one_short_of_cpu(wrap, workers, work):
    for _ in wrap(DataLoader(Slow(work), num_workers=workers)):
        tp.step()
    found = tp.report().diagnosis
    assert found.bottleneck == "input"
    assert {"storage": "waits on storage", "CPU": "short of CPU"}[work] in found.advice


def test_input_that_the_verdict_leaves_out_is_noted():
    for _ in tp.watch(time.sleep(0.5 * (step == 0)) for step in range(30)):
        time.sleep(0.01)
        tp.step()
    report = tp.report()
    assert report.diagnosis.bottleneck == "compute" and "persistent_workers" in report.notes[-1]


@pytest.mark.simulator
def test_held_steps_are_noted_and_a_prefetched_loader_limits_the_prediction():
    for _ in tp.prefetch(time.sleep(0.008) for _ in range(45)):
        for _ in range(100):
            time.sleep(0.0001)
            gpu_work(0.01)
        tp.step()
    report = tp.report()
    assert report.diagnosis.predicted_step_ms >= 8 and "sample=False" in " ".join(report.notes)


def test_too_few_steps_are_undetermined():
    tp.step()
    assert tp.report().diagnosis.bottleneck == "undetermined"


@pytest.mark.slow
def test_a_straggler_is_named_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(f"""{PRELUDE}
import torch.distributed as dist
dist.init_process_group("gloo")
for _ in tp.watch(time.sleep(0.04 if dist.get_rank() == 1 else 0) for _ in range(25)):
    with tp.gpu_timer("train"):
        dist.all_reduce(torch.ones(1))
    tp.step()
tp.report(all_ranks=True).save(f"{{dist.get_rank()}}.json")
dist.destroy_process_group()
""")
    torchrun(2, "train.py", cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["diagnosis"] == second["diagnosis"]
    report = tp.Report.load(tmp_path / "0.json")
    found = report.diagnosis
    assert (found.bottleneck, found.straggler.rank, found.straggler.stage) == (
        "straggler",
        1,
        "data",
    )
    assert "1 (straggler)" in report._repr_html_()
