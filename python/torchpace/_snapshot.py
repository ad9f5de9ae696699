"""A registry's contents at one moment, and their stored form."""

from dataclasses import asdict, dataclass, field
from typing import Any

from . import _checks
from ._core import native

_FORMAT, _VERSION = "torchpace.state", 1


@dataclass
class TimerData:
    host: native.Stats = field(default_factory=native.Stats)
    device: native.Stats = field(default_factory=native.Stats)
    host_in_steps: float = 0.0
    device_in_steps: float = 0.0


@dataclass
class LoaderTotals:
    """Sums over the batches that went through `prefetch`."""

    batches: int = 0
    empty: int = 0
    bytes: int = 0
    fetch_ms: float = 0.0
    staging_ms: float = 0.0
    copy_ms: float = 0.0
    timed_bytes: int = 0  # those in copy_ms: the latest copies may not have finished

    @property
    def all_copies_ms(self) -> float:
        return self.copy_ms * self.bytes / self.timed_bytes if self.timed_bytes else 0.0


@dataclass
class Snapshot:
    steps: int
    index: int
    step_ms: native.Stats
    timers: dict[str, TimerData]
    meters: dict[str, tuple[native.Stats, float | None]]  # with the latest value
    counts: dict[str, tuple[float, int]]  # the sum, and how many were not finite
    notes: dict[str, tuple[int, str]]  # how often, and the first case
    loader: LoaderTotals


def take(core: native.Registry, loader: LoaderTotals) -> Snapshot:
    steps, index, step_ms, timers, meters, counts, notes = core.snapshot()
    return Snapshot(
        steps,
        index,
        step_ms,
        {row[1]: TimerData(*row[2:]) for row in sorted(timers, key=lambda row: row[0])},
        {row[1]: row[2:] for row in sorted(meters, key=lambda row: row[0])},
        counts,
        notes,
        LoaderTotals(**asdict(loader)),
    )


def stats_to_state(stats: native.Stats) -> dict[str, Any]:
    keys, weights = stats.buckets()
    low, high = (stats.min, stats.max) if stats.count else (0.0, 0.0)
    return {
        "count": stats.count,
        "sum": stats.sum,
        "min": low,
        "max": high,
        "nonfinite": stats.nonfinite,
        "keys": keys,
        "weights": weights,
    }


def stats_from_state(state: dict[str, Any]) -> native.Stats:
    fields = ("count", "sum", "min", "max", "nonfinite", "keys", "weights")
    return native.Stats(*(state[name] for name in fields))


def to_state(snapshot: Snapshot) -> dict[str, Any]:
    """Only dicts, lists, strings, numbers and None, which `weights_only=True` loads."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "steps": snapshot.steps,
        "index": snapshot.index,
        "step_ms": stats_to_state(snapshot.step_ms),
        "timers": {
            name: {
                "host": stats_to_state(timer.host),
                "device": stats_to_state(timer.device),
                "in_steps": [timer.host_in_steps, timer.device_in_steps],
            }
            for name, timer in snapshot.timers.items()
        },
        "meters": {
            name: {**stats_to_state(stats), "last": last}
            for name, (stats, last) in snapshot.meters.items()
        },
        "counts": {name: list(count) for name, count in snapshot.counts.items()},
        "notes": {kind: list(note) for kind, note in snapshot.notes.items()},
        "loader": asdict(snapshot.loader),
    }


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name.encode():
        raise ValueError(f"{name!r} is no name")
    return name


def _int64(value: Any) -> int:
    if not isinstance(value, int) or abs(value) >= 2**62:
        raise ValueError(f"{value!r} is no count")
    return value


def from_state(state: Any) -> Snapshot:
    """Checks everything, so that restoring the result cannot fail halfway."""
    _checks.versioned("load_state_dict", state, _FORMAT, _VERSION, "what state_dict() returned")
    try:
        return Snapshot(
            _int64(state["steps"]),
            _int64(state["index"]),
            stats_from_state(state["step_ms"]),
            {
                _name(name): TimerData(
                    stats_from_state(timer["host"]),
                    stats_from_state(timer["device"]),
                    *map(float, timer["in_steps"]),
                )
                for name, timer in state["timers"].items()
            },
            {
                _name(name): (stats_from_state(m), None if m["last"] is None else float(m["last"]))
                for name, m in state["meters"].items()
            },
            {_name(name): (float(s), _int64(n)) for name, (s, n) in state["counts"].items()},
            {kind: (_int64(n), str(detail)) for kind, (n, detail) in state["notes"].items()},
            LoaderTotals(**{name: value + 0 for name, value in state["loader"].items()}),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise ValueError(
            f"load_state_dict: the state is damaged ({cause}), and nothing was loaded; pass what "
            "state_dict() returned, unchanged"
        ) from error


def restore(core: native.Registry, snapshot: Snapshot) -> None:
    """Fills a registry that has just been reset."""
    core.restore_steps(snapshot.steps, snapshot.index, snapshot.step_ms)
    for name, timer in snapshot.timers.items():
        core.restore_timer(
            name, timer.host, timer.device, timer.host_in_steps, timer.device_in_steps
        )
    for name, (stats, last) in snapshot.meters.items():
        native.meter_in(core, name)._state = (stats, last, 0.0)
    for name, (total, nonfinite) in snapshot.counts.items():
        core.restore_count(name, total, nonfinite)
