"""`report.memory`, and what the report says of it."""

import json
import mmap

import pytest
import torch

import simcuda
import torchpace as tp
from helpers import script
from jobs import MadeUp

MB = 1 << 20


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def words(report):
    return " ".join(str(report).split())


@pytest.fixture
def gpu():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    tp.reset()
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_the_figures_are_the_allocators_and_its_peaks_are_left_alone(gpu):
    weights = block(64 * MB)
    for _ in range(40):
        block(256 * MB)
        tp.step()
    peak = torch.cuda.max_memory_allocated()
    report = tp.report()
    memory = report.memory
    assert memory.peak_bytes == peak == torch.cuda.max_memory_allocated() >= 256 * MB + len(weights)
    assert memory.allocated_bytes == torch.cuda.memory_allocated()
    assert memory.reserved_bytes == torch.cuda.memory_reserved()
    assert memory.total_bytes == torch.cuda.mem_get_info()[1]
    assert (memory.retries, memory.growth_bytes_per_step, memory.steps_until_full) == (0, 0, None)
    assert "room for a larger batch" in words(report) and "Memory</h2>" in report._repr_html_()


@pytest.mark.gpu
def test_a_peak_outlives_the_users_reset(gpu):
    block(512 * MB)
    tp.step()
    torch.cuda.reset_peak_memory_stats()
    assert tp.report().memory.peak_bytes >= 512 * MB


@pytest.mark.simulator
def test_readings_never_wait_for_the_gpu(gpu):
    with simcuda.counting("cudaStreamSynchronize", "cudaDeviceSynchronize", "kernels") as calls:
        for _ in range(100):
            tp.step()
    assert not any(calls.values())


@pytest.mark.simulator
@pytest.mark.parametrize(("gb", "room"), [(3, "about 4.5 times"), (12, None)])
def test_room_for_a_larger_batch_follows_the_peak(gpu, gb, room):
    for _ in range(40):
        block(gb << 30)
        tp.step()
    text = words(tp.report())
    assert room in text if room else "There is room" not in text


@pytest.mark.gpu
def test_a_leak_on_the_gpu_has_its_rate_and_the_steps_left(gpu, tmp_path):
    kept = []
    for _ in range(120):
        kept.append(block(4 * MB))
        tp.step()
    report = tp.report()
    assert report.memory.growth_bytes_per_step == pytest.approx(4 * MB, rel=0.02)
    left = torch.cuda.mem_get_info()[0] / (4 * MB)
    assert report.memory.steps_until_full == pytest.approx(left, rel=0.05)
    assert "GPU memory leaks 4.19 MB a step" in words(report) and "There is room" not in words(
        report
    )
    report.save(tmp_path / "run.json")
    assert tp.Report.load(tmp_path / "run.json").memory == report.memory


def test_a_leak_on_the_host_is_found_and_a_mapped_file_is_none(tmp_path):
    with open(tmp_path / "data", "w+b") as file:
        file.truncate(100 * MB)
        mapped = mmap.mmap(file.fileno(), 0)
    for step in range(100):
        assert not any(mapped[step * MB : (step + 1) * MB : 4096])
        tp.step()
    assert tp.report().memory.steps_until_full is None
    tp.reset()
    kept = []
    for _ in range(100):
        kept.append(mmap.mmap(-1, MB, mmap.MAP_PRIVATE))
        kept[-1].write(bytes(MB))
        tp.step()
    memory = tp.report().memory
    assert memory.growth_bytes_per_step == pytest.approx(MB, rel=0.1)
    assert memory.steps_until_full > 0 and "Host memory leaks" in words(tp.report())


def test_without_a_gpu_only_the_host_is_read():
    source = """
    tp.step()
    result([tp.report().to_dict()["memory"], torch.cuda.is_initialized()])
    """
    memory, has_used_cuda = script(source).result
    assert memory["host_bytes"] > 50 * MB and not has_used_cuda
    fields = "allocated_bytes", "peak_bytes", "reserved_bytes", "total_bytes", "retries"
    assert [memory[name] for name in fields] == [None] * 5


@pytest.mark.simulator
@pytest.mark.parametrize(("held_gb", "cause"), [(0, "fragmentation"), (7, "nearly full")])
def test_retries_get_their_cause(gpu, held_gb, cause):
    held = block(held_gb << 30)
    for gb in 6, 7, 8:  # none fits into a block that the one before has left
        block(gb << 30)
        tp.step()
    report = tp.report()
    assert report.memory.retries >= 1 and cause in words(report) and held is not None
    tp.reset()
    assert tp.report().memory.retries == 0


@pytest.mark.gpu
def test_sinks_get_the_levels(gpu, logged):
    rows, held = logged(every=10), block(8 * MB)
    for _ in range(20):
        tp.step()
    tp.flush()
    assert len(rows) == 2
    for _, scalars in rows:
        assert scalars["memory/allocated_bytes"] == torch.cuda.memory_allocated() >= len(held)
        assert {"memory/peak_bytes", "memory/reserved_bytes", "memory/host_bytes"} < set(scalars)


def test_a_merged_report_shows_the_rank_that_is_worst_off(tmp_path):
    job = MadeUp(tmp_path, 3).write_all()
    beat, status, *lines = job.write(1).read_bytes().splitlines()
    outline, state, report = map(json.loads, lines)
    outline["memory_urgency"], report["memory"] = 3.5, {"host_bytes": 7 * 10**9, "rank": 1}
    lines = [json.dumps(each).encode() for each in (outline, state, report)]
    job.write(1).write_bytes(b"\n".join([beat, status, *lines, b""]))
    assert "Memory of rank 1: 7 GB on the host" in words(tp.Report.load(tmp_path))
