"""summarize."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass
from typing import Any

from .. import _checks, _trace
from .._progress import Progress
from ._source import opened
from ._summary_text import render


@dataclass(frozen=True)
class Stream:
    device: int
    stream: int
    used: bool
    kernels: int
    copies: int
    memsets: int
    bytes_copied: int
    waits: int
    syncs: int
    busy_us: float
    share: float  # of the span


@dataclass(frozen=True)
class Total:
    count: int
    time_us: float


@dataclass(frozen=True)
class Gap:
    start_us: float  # from the trace's first event
    length_us: float
    host: str | None  # the innermost host event that covers half of the gap, or else most of it
    timer: str | None  # the innermost annotation that covers half of it


@dataclass(frozen=True, repr=False)
class Summary:
    """Busy times are unions, over all devices. Copy time includes memsets."""

    events: int
    span_us: float
    busy_us: float
    idle_us: float
    compute_us: float
    copy_us: float
    communication_us: float
    copy_overlap_us: float  # with compute
    communication_overlap_us: float
    streams: list[Stream]
    top_kernels: dict[str, Total]
    gaps: list[Gap]
    timers: dict[str, Total]  # GPU busy time of the work launched under each annotation
    host_syncs: dict[str, Total]
    pageable_copies: Total
    pageable_bytes: int
    sync_events: dict[str, int]
    repairs: dict[str, int]
    salvaged: str | None

    def to_dict(self) -> dict[str, Any]:
        return {"format": "torchpace.trace-summary", "version": 1, **asdict(self)}

    def __repr__(self) -> str:
        return render(self)


def _text(raw: bytes) -> str:
    text = raw.decode(errors="replace")
    if "\\" not in text:
        return text
    try:
        return str(json.loads(f'"{text}"', strict=False))
    except ValueError:  # its writer escaped nothing
        return text


def _longest_first(rows: list[tuple[bytes, int, int]], most: int | None = None) -> dict[str, Total]:
    rows.sort(key=lambda row: -row[2])
    return {_text(name): Total(count, ns / 1e3) for name, count, ns in rows[:most]}


def summarize(
    source: Any, *, top: int = 10, salvage: bool = False, progress: bool | None = None
) -> Summary:
    """Where the GPU's time went in `source`, a path or a profile. Lists `top` kernels and gaps."""
    top = min(_checks.integer("summarize", "top", top, 0), 2**31)
    with (
        opened("summarize", source) as file,
        tempfile.TemporaryFile() as scratch,
        Progress(
            os.path.basename(file.name), os.fstat(file.fileno()).st_size, "B", progress
        ) as bar,
    ):
        found = _trace.summarize(file.fileno(), scratch.fileno(), min(top, 100), salvage, bar.add)
    times = found["times"]
    times["idle"] = times["span"] - times["busy"]
    streams = []
    for row in found["streams"]:
        busy = row.pop("busy")
        streams.append(Stream(**row, busy_us=busy / 1e3, share=busy / (times["span"] or 1)))
    copies, copy_ns, copied = found["pageable"]
    return Summary(
        events=found["events"],
        **{f"{name}_us": ns / 1e3 for name, ns in times.items()},
        streams=streams,
        top_kernels=_longest_first(found["kernels"], top),
        gaps=[
            Gap(start / 1e3, length / 1e3, _text(host) or None, _text(timer) or None)
            for start, length, host, timer in found["gaps"]
        ],
        timers=_longest_first(found["annotations"]),
        host_syncs=_longest_first(found["host_syncs"]),
        pageable_copies=Total(copies, copy_ns / 1e3),
        pageable_bytes=copied,
        sync_events={_text(kind): count for kind, count in found["sync_events"]},
        repairs=found["repairs"],
        salvaged=found["salvaged"] or None,
    )
