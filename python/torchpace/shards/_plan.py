"""Which samples a reader takes in an epoch, and in what order. Pure arithmetic.

The blocks, shuffled, form one line of samples. Each rank takes an equal stretch of it, wrapping
around at the end if it must pad, and divides that among its workers as every other rank does. A
reader takes its stretch window by window, and shuffles within each.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_MEMORY_PER_SAMPLE = 200


class Piece(NamedTuple):
    block: int
    first: int
    samples: int


def generator(*key: int) -> Any:
    """RandomState, because its streams are the same in every version of NumPy."""
    return np.random.RandomState([part % 2**32 for part in key])


def per_rank(samples: int, ranks: int, drop_last: bool) -> int:
    return samples // ranks if drop_last else -(-samples // ranks)


def stretch(length: int, rank: int, worker: int, workers: int, batch_size: int) -> tuple[int, int]:
    """Where a worker's share begins and ends. Only the last share has a partial batch."""
    batches = -(-length // batch_size)

    def edge(number: int) -> int:
        return rank * length + min(-(-batches * number // workers) * batch_size, length)

    return edge(worker), edge(worker + 1)


def _pieces(counts: Any, order: Any, begin: int, end: int) -> Iterator[Piece]:
    ends = np.cumsum(counts[order], dtype=np.int64)
    while begin < end:
        at = begin % int(ends[-1])
        position = int(np.searchsorted(ends, at, side="right"))
        block, left = int(order[position]), int(ends[position]) - at
        piece = Piece(block, int(counts[block]) - left, min(left, end - begin))
        begin += piece.samples
        yield piece


def windows(blocks: Any, order: Any, begin: int, end: int, most_bytes: int) -> list[list[Piece]]:
    """Of about equal size, so that the last is mixed as well as the others."""
    pieces = list(_pieces(blocks["count"], order, begin, end))
    each = blocks["unpacked"] / np.maximum(blocks["count"], 1) + _MEMORY_PER_SAMPLE
    sizes = [each[piece.block] * piece.samples for piece in pieces]
    room = max(most_bytes - max(sizes, default=0), most_bytes / 2)
    width = sum(sizes) / -(-sum(sizes) // room) if pieces else 1
    starts = itertools.accumulate(sizes, initial=0.0)
    groups = itertools.groupby(zip(pieces, starts, strict=False), lambda pair: pair[1] // width)
    return [[piece for piece, _ in group] for _, group in groups]


def tapered(windows: list[list[Piece]]) -> list[list[Piece]]:
    """Reads the last of several windows as a half, a quarter and a quarter of each of its blocks.

    Storage idles while the last window is used up. These are shorter, and mix as many blocks.
    """
    if len(windows) < 2:
        return windows
    parts = [
        [
            Piece(block, first + samples * begin // 4, count)
            for block, first, samples in windows[-1]
            if (count := samples * end // 4 - samples * begin // 4)
        ]
        for begin, end in itertools.pairwise((0, 2, 3, 4))
    ]
    return windows[:-1] + [part for part in parts if part]
