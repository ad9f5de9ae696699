"""The simulator must punish the mistakes that hardware punishes."""

import threading

import pytest
import torch

import simcuda
from helpers import blocking_stream, gpu_work, script

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("waits", [False, True])
def test_a_read_is_right_only_after_a_stream_wait(waits):
    target = torch.zeros(1000).cuda()
    source = torch.ones(1000).pin_memory()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        gpu_work(200)
        target.copy_(source, non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert target.cpu().sum() == (1000 if waits else 0)


def test_a_pinned_buffer_overwritten_in_flight_gives_the_new_bytes():
    source = torch.ones(10).pin_memory()
    gpu_work(200)
    target = source.cuda(non_blocking=True)
    source.fill_(2)
    assert target.cpu().tolist() == [2] * 10


@pytest.mark.parametrize("where", ["same thread", "other thread"])
def test_a_query_during_capture_breaks_the_capture(where):
    done = script(
        """
        event = torch.cuda.Event()
        event.record()
        def query():
            try:
                event.query()
            except RuntimeError:
                pass
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                if sys.argv[1] == "same thread":
                    query()
                else:
                    thread = threading.Thread(target=query)
                    thread.start()
                    thread.join()
        except RuntimeError as error:
            result(str(error))
        os._exit(0)
        """,
        where,
    )
    assert "previous error during capture" in done.result


def test_pageable_copies_and_item_count_as_blocking_and_pinned_copies_do_not():
    pinned = torch.ones(4).pin_memory()
    with simcuda.counting("blocking_calls") as grown:
        on_device = pinned.cuda(non_blocking=True)
    assert grown["blocking_calls"] == 0
    for blocks in (lambda: torch.ones(4).cuda(non_blocking=True), on_device[0].item):
        with simcuda.counting("blocking_calls") as grown:
            blocks()
        assert grown["blocking_calls"] > 0


def test_blocking_calls_are_counted_by_thread():
    with simcuda.counting("blocking_calls", "blocking_calls_all_threads") as grown:
        thread = threading.Thread(target=torch.cuda.synchronize)
        thread.start()
        thread.join()
    assert grown == {"blocking_calls": 0, "blocking_calls_all_threads": 1}


def test_a_full_launch_queue_holds_the_host_back():
    with simcuda.counting("queue_stalls") as grown:
        gpu_work(300)
        for _ in range(1100):
            gpu_work(0.001)
    assert grown["queue_stalls"] > 0


def test_a_blocking_stream_keeps_in_order_with_the_default_one():
    stream = blocking_stream()
    with torch.cuda.stream(stream):
        gpu_work(50)
    gpu_work(1)
    assert simcuda.tail_ms(torch.cuda.default_stream()) - simcuda.tail_ms(stream) > 0.99


def test_streams_share_the_link_in_each_direction():
    host, device = torch.ones(250).pin_memory(), torch.ones(250).cuda()
    streams = [torch.cuda.Stream() for _ in range(3)]
    with simcuda.settings(bytes_per_second=5000):
        for stream, ends in zip(streams, [(device, host)] * 2 + [(host, device)], strict=True):
            with torch.cuda.stream(stream):
                torch.Tensor.copy_(*ends, non_blocking=True)
    first, second, back = map(simcuda.tail_ms, streams)
    assert second - first == pytest.approx(200, abs=0.1) and back < second


def test_device_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(17 << 30, dtype=torch.uint8, device="cuda")


def test_a_careless_thread_creates_a_context_on_gpu_0():
    done = script("""
        torch.cuda.set_device(1)
        before = sorted(simcuda.contexts())
        thread = threading.Thread(target=lambda: torch.cuda.Event().record())
        thread.start()
        thread.join()
        result([before, sorted(simcuda.contexts())])
    """)
    assert done.result == [[1], [0, 1]]
