"""Small traces in the shape that Kineto writes."""

import gzip
import json
import os
from pathlib import Path

import pytest

from torchpace import trace

REAL = Path(os.environ.get("TORCHPACE_TRACES", ""))
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.name else {}
real_traces = pytest.mark.parametrize("name", EXPECTED)
HOST = 100


def host(name, ts, dur, cat="cpu_op", tid=HOST, **args):
    head = {"ph": "X", "cat": cat, "name": name, "pid": HOST, "tid": tid}
    return {**head, "ts": ts, "dur": dur, "args": args}


def gpu(name, ts, dur, stream, correlation, cat="kernel", device=0, tid=None, **args):
    head = {"ph": "X", "cat": cat, "name": name, "pid": device, "tid": tid or stream}
    args |= {"device": device, "stream": stream, "correlation": correlation}
    return {**head, "ts": ts, "dur": dur, "args": args}


def flow(phase, number, at, cat="ac2g"):
    place = {key: at[key] for key in ("pid", "tid", "ts")}
    return {"ph": phase, "id": number, **place, "cat": cat, "name": cat}


def launched(event, ts, call="cudaLaunchKernel", tid=HOST):
    """The host's call, the GPU's record of it, and the arrow between them."""
    number = event["args"]["correlation"]
    launch = host(call, ts, 1, "cuda_runtime", tid, correlation=number)
    return [launch, flow("s", number, launch), event, flow("f", number, event)]


def sync(kind, ts, stream, correlation, **options):
    return gpu(kind, ts, 1, stream, correlation, "cuda_sync", cuda_sync_kind=kind, **options)


def row(name, pid, tid=0, /, **args):
    return {"name": name, "ph": "M", "ts": 1, "pid": pid, "tid": tid, "args": args}


def gpu_rows(device):
    return [
        row("process_name", device, name="python"),
        row("process_labels", device, labels=f"GPU {device}"),
    ]


def lane_row(device, tid):
    return row("thread_name", device, tid, name=f"stream {tid} ")


def document(events):
    return {"schemaVersion": 1, "traceEvents": events, "baseTimeNanoseconds": 10**30}


def load(path):
    """Strictly: UTF-8, and no NaN or Infinity."""
    data = path.read_bytes()
    text = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode()
    return json.loads(text, parse_constant=pytest.fail)


def write(path, content):
    if isinstance(content, list):
        content = json.dumps(document(content), indent=1)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def filtered(folder, content, **options):
    """The output, parsed, and the result. Also checks that filtering again changes nothing."""
    once, twice = folder / "once.json", folder / "twice.json"
    result = trace.filter_streams(write(folder / "in.json", content), once, **options)
    again = trace.filter_streams(once, twice)
    assert twice.read_bytes() == once.read_bytes()
    assert (again.events, again.repairs) == (result.kept, {})
    return load(once), result
