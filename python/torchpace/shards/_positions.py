"""Saved positions, and how other readers take over from them.

A position's `after` is JSON. It lists the groups of earlier readers whose remains make up its line,
and is empty for a whole epoch. A group has its own `after`, and the `readers` of its first rank.
Each further one of its `ranks` has the same readers, `stride` samples further along.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .._util import checks
from ._plan import Epoch, Line, Reader

FORMAT, VERSION = "torchpace.shard-position", 1
WHOLE = "[]"

State = dict[str, Any]
Group = dict[str, Any]


def check(operation: str, state: Any, settings: dict[str, Any]) -> None:
    checks.versioned(operation, state, FORMAT, VERSION, "a saved position")
    for name, value in settings.items():
        if state.get(name) != value:
            raise ValueError(
                f"{operation}: {name} was {state.get(name)} and is now {value}; resume with the "
                "same shards and options"
            )
    match [state.get(name) for name in ("stretch", "position", "epoch")]:
        case [[int(begin), int(end)], int(position), int(epoch)] if (
            0 <= begin <= begin + position <= end and epoch >= 0
        ):
            return
    raise ValueError(f"{operation}: the saved position is damaged; use an earlier checkpoint")


def found_in(operation: str, value: Any) -> Iterator[State]:
    """Wherever a loader or a trainer has put them."""
    if isinstance(value, Mapping):
        if str(value.get("format")) == FORMAT:
            yield dict(value)
            return
        if steps := value.get("_steps_since_snapshot"):
            raise ValueError(
                f"{operation}: the loader's last snapshot is {steps} batches old, and those would "
                "come again; save it with snapshot_every_n_steps=1"
            )
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from found_in(operation, item)


def group_of(states: list[State]) -> Group:
    """Of readers of one line. Ranks that agree stand for all, since they train in step."""

    def readers(stride: int) -> list[tuple[int, ...]]:
        return sorted(
            {
                (*(edge - state.get("rank", 0) * stride for edge in state["stretch"]), position)
                for state in states
                for position in [state["position"]]
            }
        )

    ranks, stride = states[0].get("ranks", 1), states[0].get("stride", 0)
    if len({reader[:2] for reader in readers(stride)}) < len(readers(stride)):
        ranks, stride = 1, 0
    after = json.loads(states[0].get("after", WHOLE))
    return {"after": after, "readers": readers(stride), "ranks": ranks, "stride": stride}


def _readers(group: Group) -> list[Reader]:
    return [
        Reader(begin + rank * group["stride"], end + rank * group["stride"], position)
        for rank in range(group["ranks"])
        for begin, end, position in group["readers"]
    ]


def line_after(epoch: Epoch, groups: list[Group]) -> Line:
    if not groups:
        return epoch.whole()
    lines = [line_after(epoch, group["after"]) for group in groups]
    pairs = zip(lines, groups, strict=True)
    return epoch.rest([(line, reader) for line, group in pairs for reader in _readers(group)])


def taken(groups: list[Group]) -> int:
    """How many samples each rank has had."""
    earlier = max((taken(group["after"]) for group in groups), default=0)
    return earlier + sum(position for group in groups for *_, position in group["readers"])


def taken_over(operation: str, epoch: Epoch, states: list[State], drop_last: bool) -> list[Group]:
    """Raises unless the states account for every sample of the epoch, once."""
    by_line: dict[str, list[State]] = {}
    for state in states:
        by_line.setdefault(state.get("after", WHOLE), []).append(state)
    groups = [group_of(by_line[after]) for after in sorted(by_line)]
    for group in groups:
        readers = _readers(group)
        edges = [0, *(reader.end for reader in readers)]
        left_out = line_after(epoch, group["after"]).size - edges[-1]
        if [reader.begin for reader in readers] != edges[:-1] or left_out >= (
            len(readers) if drop_last else 1
        ):
            raise ValueError(
                f"{operation}: these {len(states)} positions do not make up one epoch; pass a "
                "list with the loader's state from each rank, all saved at one step"
            )
    return groups
