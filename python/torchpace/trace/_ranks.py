"""The verdict on the traces of several ranks.

A collective ends on all ranks together, so its shortest time is that of the transfer, and the rest
is waiting for the last rank to arrive. That needs no common clock.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from .._util.text import brief
from ._evidence import Collective, Evidence
from ._verdict import Verdict, decide

_WORTH_NAMING = 0.1  # of a step
_ALWAYS = 0.7  # of the waiting, which one rank must have caused


class Waits(NamedTuple):
    """Milliseconds a step for which computing stood still."""

    late_ms: float  # for other ranks to arrive
    transfer_ms: float
    caused_ms: float  # on the mean other rank, by this one


def _by_call(evidence: Evidence) -> dict[tuple[int, str], list[Collective]]:
    found = defaultdict(list)
    for each in evidence.collectives:
        found[each.step, each.name].append(each)
    return found


def waits_of(ranks: Mapping[int, Evidence]) -> dict[int, Waits]:
    """Empty where the ranks have no collective in common."""
    calls = {rank: _by_call(each) for rank, each in ranks.items()}
    first = next(iter(calls.values()))
    shared = [
        key for key in first if all(len(c.get(key, ())) == len(first[key]) for c in calls.values())
    ]
    late, transfer, caused = (defaultdict[int, float](float) for _ in range(3))
    for key in shared:
        for uses in zip(*(each[key] for each in calls.values()), strict=True):
            shortest_ms, last = min((use.ms, rank) for use, rank in zip(uses, calls, strict=True))
            for use, rank in zip(uses, calls, strict=True):
                late[rank] += (ms := min(use.ms - shortest_ms, use.exposed_ms))
                transfer[rank] += use.exposed_ms - ms
                caused[last] += ms / max(len(ranks) - 1, 1)
    steps = len({step for step, _ in shared})
    return {
        r: Waits(late[r] / steps, transfer[r] / steps, caused[r] / steps) for r in calls if steps
    }


def across(ranks: Mapping[int, Evidence], waits: Mapping[int, Waits]) -> tuple[Verdict, int]:
    """Also returns the rank whose figures are shown."""
    own = {rank: decide(each) for rank, each in ranks.items()}
    commonest = Counter(each.bottleneck for each in own.values()).most_common(1)[0][0]
    usual = next(rank for rank, each in own.items() if each.bottleneck == commonest)
    if not waits:
        return own[usual], usual
    least_ms = _WORTH_NAMING * ranks[usual].step_ms
    last = max(waits, key=lambda rank: waits[rank].caused_ms)
    caused_ms = waits[last].caused_ms
    transfer_ms = statistics.fmean(each.transfer_ms for each in waits.values())
    late_ms = statistics.fmean(each.late_ms for each in waits.values())
    is_always = caused_ms >= _ALWAYS * sum(each.caused_ms for each in waits.values())
    if is_always and caused_ms >= max(least_ms, transfer_ms):
        has_a_fix = own[last].bottleneck in ("input", "host", "transfer", "sync")
        words = (
            f"The other ranks wait {brief(caused_ms)} ms a step for rank {last}, and "
            f"{brief(transfer_ms)} ms for the transfer itself. "
        )
        fix = own[last].advice if has_a_fix else "Check its machine and its share of the work."
        return Verdict("straggler", words + fix), last
    if late_ms >= max(least_ms, transfer_ms):
        words = (
            f"The ranks take turns to be late, which costs {brief(late_ms)} ms a step. The "
            f"transfer itself takes only {brief(transfer_ms)} ms. Look for what varies between "
            "steps, such as batches, input or garbage collection."
        )
        return Verdict("communication", words), usual
    words = own[usual].advice.replace(
        "If a folder of all ranks' traces shows no straggler,",
        f"Even the last rank to arrive waits {brief(transfer_ms)} ms. The link is slow, so",
    )
    return Verdict(commonest, words), usual
