"""Which samples a reader takes in an epoch, and in what order. Pure arithmetic.

The blocks, shuffled, form one line of samples. Each rank takes an equal stretch of it, wrapping
around at the end if it must pad, and divides that among its workers as every other rank does. A
reader takes its stretch window by window, and shuffles within each.

When other readers take over in mid-epoch, what the earlier ones left forms a new line.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_MEMORY_PER_SAMPLE = 200
_WINDOW_IN_ORDER = 16 << 20  # without shuffling, a window only has to keep the threads busy


class Piece(NamedTuple):
    block: int
    chosen: Any  # places in the block, rising: a range or an array
    is_padding: bool = False

    @property
    def span(self) -> range:
        """What has to be read for it."""
        return range(int(self.chosen[0]), int(self.chosen[-1]) + 1)

    def cut(self, begin: int, end: int) -> "Piece":
        return self._replace(chosen=self.chosen[begin:end])


class Reader(NamedTuple):
    """A stretch of a line, and how many of its samples are taken."""

    begin: int
    end: int
    position: int


def per_rank(samples: int, ranks: int, drop_last: bool) -> int:
    return samples // ranks if drop_last else -(-samples // ranks)


def stretch(length: int, rank: int, worker: int, workers: int, batch_size: int) -> tuple[int, int]:
    """Where a worker's share begins and ends. Only the last share has a partial batch."""
    batches = -(-length // batch_size)

    def edge(number: int) -> int:
        return rank * length + min(-(-batches * number // workers) * batch_size, length)

    return edge(worker), edge(worker + 1)


class Line:
    """Segments, end to end. A segment's pieces are worked out only if they are asked for."""

    def __init__(self, sizes: Any, segment: Callable[[int], list[Piece]]) -> None:
        self._edges = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        self._segment = segment
        self.size = int(self._edges[-1])

    def pieces(self, begin: int, end: int) -> Iterator[Piece]:
        while begin < end:
            at = begin % self.size
            number = int(self._edges.searchsorted(at, side="right")) - 1
            skip = at - int(self._edges[number])
            for block, chosen, _ in self._segment(number):
                if len(part := chosen[skip : skip + end - begin]):
                    yield Piece(block, part, is_padding=begin >= self.size)
                skip, begin = max(skip - len(chosen), 0), begin + len(part)


def _tapered(windows: list[list[Piece]]) -> list[list[Piece]]:
    """Reads the last of several windows as a half, a quarter and a quarter of each of its blocks.

    Storage idles while the last window is used up. These are shorter, and mix as many blocks.
    """
    if len(windows) < 2:
        return windows
    parts = [
        [
            part
            for piece in windows[-1]
            for size in [len(piece.chosen)]
            if len((part := piece.cut(size * begin // 4, size * end // 4)).chosen)
        ]
        for begin, end in itertools.pairwise((0, 2, 3, 4))
    ]
    return windows[:-1] + [part for part in parts if part]


class Epoch:
    """The order of one epoch. `seed` is None for the order of the files."""

    def __init__(self, blocks: Any, seed: int | None, number: int, memory_bytes: int) -> None:
        self._counts = blocks["count"]
        self._each = blocks["unpacked"] / np.maximum(self._counts, 1) + _MEMORY_PER_SAMPLE
        self._seed, self._number = seed, number
        self._window_bytes = memory_bytes // 2
        if seed is None:
            self._window_bytes = min(self._window_bytes, _WINDOW_IN_ORDER)

    def _permutation(self, size: int, *key: int) -> Any:
        """By RandomState, because its streams are the same in every version of NumPy."""
        if self._seed is None:
            return np.arange(size)
        parts = [part % 2**32 for part in (self._seed, self._number, *key)]
        return np.random.RandomState(parts).permutation(size)

    def whole(self) -> Line:
        order = self._permutation(len(self._counts))
        counts = self._counts[order]
        return Line(counts, lambda at: [Piece(int(order[at]), range(counts[at]))])

    def rest(self, readers: list[tuple[Line, Reader]]) -> Line:
        """What these readers have not taken, without their padding."""

        @functools.cache
        def left(number: int) -> list[Piece]:
            return [piece for piece in self._left(*readers[number]) if not piece.is_padding]

        sizes = [
            sum(len(piece.chosen) for piece in left(number))
            if reader.end > line.size
            else reader.end - reader.begin - reader.position
            for number, (line, reader) in enumerate(readers)
        ]
        return Line(sizes, left)

    def _left(self, line: Line, reader: Reader) -> list[Piece]:
        windows, first, order = self.schedule(line, reader)
        if first == len(windows):
            return []
        remaining = np.sort(order(first))
        edges = np.cumsum([0, *(len(piece.chosen) for piece in windows[first])])
        parts = np.split(remaining, remaining.searchsorted(edges[1:-1]))
        begun = [
            piece._replace(chosen=np.asarray(piece.chosen)[part - edge])
            for piece, part, edge in zip(windows[first], parts, edges, strict=False)
            if len(part)
        ]
        return [*begun, *itertools.chain(*windows[first + 1 :])]

    def _windows(self, pieces: list[Piece]) -> list[list[Piece]]:
        """Of about equal size, so that the last is mixed as well as the others."""
        sizes = [self._each[piece.block] * len(piece.span) for piece in pieces]
        room = max(self._window_bytes - max(sizes, default=0), self._window_bytes / 2)
        width = sum(sizes) / -(-sum(sizes) // room) if pieces else 1
        starts = itertools.accumulate(sizes, initial=0.0)
        groups = itertools.groupby(zip(pieces, starts, strict=False), lambda pair: pair[1] // width)
        windows = [[piece for piece, _ in group] for _, group in groups]
        return windows if self._seed is None else _tapered(windows)

    def schedule(self, line: Line, reader: Reader) -> "Schedule":
        windows = self._windows(list(line.pieces(reader.begin, reader.end)))
        sizes = [sum(len(piece.chosen) for piece in window) for window in windows]
        first, skip = 0, reader.position
        while first < len(sizes) and skip >= sizes[first]:
            first, skip = first + 1, skip - sizes[first]

        def order(number: int) -> Any:
            mixed = self._permutation(sizes[number], reader.begin, number)
            return mixed[skip:] if number == first else mixed

        return Schedule(windows, first, order)


class Schedule(NamedTuple):
    windows: list[list[Piece]]
    first: int  # window that is not used up
    order: Callable[[int], Any]  # of what is left of a window, as places among its samples
