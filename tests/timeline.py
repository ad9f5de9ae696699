"""Runs a made-up program against a model of a GPU's queues, and writes its trace. Times are us."""

import contextlib
from collections import defaultdict

from traces import gpu, host

MAIN, SIDE = 7, 20
CALL, LATENCY, GAP = 5, 6, 1
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Timeline:
    def __init__(self, has_sync_events=False):
        self.events, self.clock, self.tid = [], 1000.0, 100
        self._tails, self._ids, self._has_sync_events = defaultdict(float), 0, has_sync_events

    def _call(self, name, until=0):
        self._ids += 1
        start, self.clock = self.clock, max(self.clock + CALL, until)
        call = host(
            name, start, self.clock - start, "cuda_runtime", self.tid, correlation=self._ids
        )
        self.events.append(call)

    def _queue(self, name, us, stream, cat="kernel", correlation=None):
        start = max(self.clock + LATENCY, self._tails[stream] + GAP)
        self._tails[stream] = start + us
        self.events.append(gpu(name, start, us, stream, correlation or self._ids, cat))

    @contextlib.contextmanager
    def inside(self, name, cat="user_annotation"):
        start = self.clock
        yield
        self.events.append(host(name, start, self.clock - start, cat, self.tid))

    def spend(self, us, name=None, cat="user_annotation"):
        with self.inside(name, cat) if name else contextlib.nullcontext():
            self.clock += us

    def kernels(self, count, us, name="gemm", host_us=10, stream=MAIN):
        for _ in range(count):
            with self.inside(f"aten::{name}", "cpu_op"):
                self.clock += host_us
                self._call("cudaLaunchKernel")
                self._queue(name, us, stream)

    def copy(self, us, name="Memcpy HtoD (Pinned -> Device)"):
        if "Pageable" not in name:
            self._call("cudaMemcpyAsync")
        self._queue(name, us, MAIN, "gpu_memcpy", self._ids + ("Pageable" in name))
        if "Pageable" in name:
            self._call("cudaMemcpyAsync", self._tails[MAIN])

    def item(self):
        with self.inside("aten::item", "cpu_op"):
            self.copy(2, "Memcpy DtoH (Device -> Pageable)")
            self._call("cudaStreamSynchronize", self._tails[MAIN])

    def wait(self, stream, other):
        self._call("cudaEventRecord")
        self._call("cudaStreamWaitEvent")
        self._tails[stream] = max(self._tails[stream], self._tails[other])
        if self._has_sync_events:
            awaited = {"wait_on_stream": other, "wait_on_cuda_event_record_corr_id": self._ids - 1}
            event = gpu(
                "Stream Wait Event", self.clock, 1, stream, self._ids, "cuda_sync", **awaited
            )
            self.events.append(event)

    def all_reduce(self, us):
        """It runs beside the training stream, until that waits for it."""
        self.wait(SIDE, MAIN)
        self.kernels(1, us, NCCL, stream=SIDE)

    def run(self, step, count=6, is_marked=True):
        """Returns the last step's milliseconds."""
        ends = []
        for number in range(count):
            with self.inside(f"ProfilerStep#{number}") if is_marked else contextlib.nullcontext():
                step(self)
            ends.append(max(self.clock, self._tails[MAIN]))
        return (ends[-1] - ends[-2]) / 1e3
