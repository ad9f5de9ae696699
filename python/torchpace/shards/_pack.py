"""`pack`: a dataset as shards."""

import collections
import contextlib
import itertools
import os
import random
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._runtime import torch_compat
from .._util import checks
from .._util.files import naming
from .._util.progress import progress_bar
from .._util.warn import warn
from ._encode import Compress, members_of
from ._layout import shard_name
from ._members import Member, Names, compressed
from ._writer import Writer

_SHUFFLE_BUFFER_BYTES = 512 << 20
_BATCH_BYTES, _MOST_IN_A_BATCH = 4 << 20, 8  # that a worker hands over at once

Members = list[Member]


def _compressed(members: Members) -> Members:
    return [compressed(member) for member in members]


def _size(members: Members) -> int:
    return sum((member.gzipped_from or len(member.data)) + 200 for member in members)


class _Packing(Dataset[Members]):
    def __init__(self, dataset: Any, order: Any, compress: Compress) -> None:
        self._dataset = dataset
        self._order = order
        self._compress = compress

    def __getitem__(self, position: int) -> Members:
        index = int(self._order[position])
        try:
            sample = self._dataset[index]
        except StopIteration as error:  # which a DataLoader takes for the end
            raise RuntimeError(
                f"pack: sample {index}: the dataset raised StopIteration; fix that sample, or "
                "leave it out with torch.utils.data.Subset"
            ) from error
        return _compressed(members_of(sample, index, self._compress))


def _from_map(
    dataset: Any, start: int, seed: int | None, workers: int, compress: Compress
) -> Iterator[Members]:
    count = len(dataset)
    order = range(count) if seed is None else np.random.RandomState(seed).permutation(count)
    largest = 0  # sample so far

    def batches_of_positions() -> Iterator[range]:
        position = start
        while position < count:
            size = min(max(_BATCH_BYTES // largest, 1), _MOST_IN_A_BATCH) if largest else 1
            yield range(position, position := min(position + size, count))

    loader = DataLoader(
        _Packing(dataset, order, compress),
        batch_sampler=batches_of_positions(),  # type: ignore[arg-type]
        num_workers=workers,
        collate_fn=list,
        generator=torch.Generator().manual_seed(start),  # leaves the global generator alone
    )
    batches = iter(loader)
    try:
        for batch in batches:
            largest = max(largest, *map(_size, batch))
            yield from batch
    finally:  # an error's traceback would keep the workers alive
        torch_compat.stop_workers(batches)


def _shuffled(samples: Iterator[Members], seed: int) -> Iterator[Members]:
    rng, size = random.Random(seed), 0
    buffer: list[Members] = []

    for members in samples:
        buffer.append(members)
        size += _size(members)
        while size > _SHUFFLE_BUFFER_BYTES:
            chosen = rng.randrange(len(buffer))
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            size -= _size(buffer[-1])
            yield buffer.pop()
    rng.shuffle(buffer)
    yield from buffer


def _from_iterable(
    dataset: Iterable[Any], start: int, seed: int | None, workers: int, compress: Compress
) -> Iterator[Members]:
    """Read by this thread alone, since nothing says that it can be split; compressed by others."""
    samples = (members_of(sample, number, compress) for number, sample in enumerate(dataset))
    ordered = samples if seed is None else _shuffled(samples, seed)
    if sum(1 for _ in itertools.islice(ordered, start)) < start:
        raise ValueError(
            f"pack: {start:,} samples are packed already, and the dataset now has fewer"
        )
    pending: collections.deque[Future[Members]] = collections.deque()
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        for members in ordered:
            pending.append(pool.submit(_compressed, members))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def pack(
    dataset: Any,
    folder: str | os.PathLike[str],
    *,
    shuffle: bool = False,
    seed: int = 0,
    workers: int | None = None,
    compress: Compress = False,
    shard_bytes: int = 256 << 20,
    progress: bool | None = None,
) -> int:
    """Writes a dataset as shards, or finishes an interrupted pack. Returns the number of samples.

    Each sample is read once, so random augmentation in the dataset is frozen: move it to
    ShardDataset's `transform`.

    shuffle: pack in a random order, which mixes a sorted dataset better than reading can.
    workers: processes that read a map dataset, or threads that compress an iterable one.
    compress: gzip the fields that shrink by it, which costs speed in reading. A dict does the
        same, and decides for the fields that it names by dotted path.
    """
    is_map = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    is_map = is_map and not isinstance(dataset, IterableDataset)
    if isinstance(dataset, str | bytes | dict) or not (is_map or isinstance(dataset, Iterable)):
        raise TypeError(f"pack: {reprlib.repr(dataset)} is no dataset; write pack(dataset, folder)")
    if not isinstance(compress, bool | Mapping):
        raise TypeError(
            f'pack: compress must be a bool or like {{"mask": False}}, not {compress!r}'
        )
    checks.refuse_url("pack", folder)
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)), 16)
    workers = checks.integer("pack", "workers", workers, 0)
    shard_bytes = checks.integer("pack", "shard_bytes", shard_bytes, 1)
    used_seed = checks.integer("pack", "seed", seed, 0) % 2**32 if shuffle else None
    length = len(dataset) if is_map else None
    settings = {"dataset": type(dataset).__name__, "samples": length, "shuffle_seed": used_seed}

    with contextlib.closing(Writer(Path(folder), settings, shard_bytes)) as writer:
        if writer.samples:
            warn(
                f"pack: resuming after the {writer.samples:,} samples in {folder}; if the dataset "
                "has changed since, delete that folder and pack again"
            )
        names = Names(Path(folder, shard_name(0)) if writer.samples else None)
        read = _from_map if is_map else _from_iterable
        with progress_bar("pack", length, "sample", progress) as advance:
            advance(writer.samples)
            for members in read(dataset, writer.samples, used_seed, workers, compress):
                with naming("pack", folder):  # an error of the dataset's own stays as it is
                    writer.add(*names.tar_of(members, writer.samples))
                advance(1)
        with naming("pack", folder):
            writer.finish()
        return writer.samples
