"""ShardDataset."""

import os
import sys
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from .. import _shards
from .._util import checks
from .._util.ranks import has_group, rank_and_size
from .._util.warn import warn
from . import _plan
from ._decode import Decoder
from ._layout import BLOCK, INDEX, RECORD, Layout, key_of, shard_name

_STATE_FORMAT, _STATE_VERSION = "torchpace.shard-position", 1
_NOT_SET = -1
_WINDOW_IN_ORDER = 16 << 20  # without shuffling, a window only has to keep the threads busy


class ShardDataset(IterableDataset[Any]):
    """The samples that `pack` wrote, each once an epoch over all ranks and workers.

    Every rank gets `len(self)` samples: up to ranks - 1 are repeated to make it so, or with
    `drop_last` left out. Call `set_epoch` before each epoch for a new order.

    transform: applied to each sample, as it is read.
    batch_size: the DataLoader's, if given, so that only one worker ends on a partial batch.
    rank, world_size: by default those of torch.distributed, or of the launcher.
    memory_bytes: the cap on what each worker reads ahead. Half of it is the shuffle's window.
    threads: how many reads each worker has in flight.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        shuffle: bool = True,
        seed: int = 0,
        transform: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        batch_size: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        memory_bytes: int = 256 << 20,
        threads: int = 4,
    ) -> None:
        def checked(name: str, value: int, least: int) -> int:
            return checks.integer("ShardDataset", name, value, least)

        if transform is not None and not callable(transform):
            raise TypeError(f"ShardDataset: transform must be a function, not {transform!r}")
        self._given_rank = None
        if rank is not None or world_size is not None:
            rank = checked("rank", rank, 0)  # type: ignore[arg-type]
            self._given_rank = rank, checked("world_size", world_size, rank + 1)  # type: ignore[arg-type]
        self._transform = transform
        self._shuffle = bool(shuffle)
        self._seed = checked("seed", seed, 0)
        self._drop_last = bool(drop_last)
        self._batch_size = checked("batch_size", batch_size, 1)
        self._memory_bytes = checked("memory_bytes", memory_bytes, 1 << 20)
        self._threads = checked("threads", threads, 1)
        self._layout = Layout.read(Path(folder).absolute())
        self._inherited_rank: tuple[int, int] | None = None
        # Shared with workers, persistent ones too.
        self._epoch = torch.tensor(_NOT_SET, device="cpu").share_memory_()
        self._unset_passes = torch.tensor(0, device="cpu").share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, so it is told its rank."""
        self._check_for_a_second_split()
        return {**vars(self), "_inherited_rank": rank_and_size()}

    def _check_for_a_second_split(self) -> None:
        """A forked worker has the stack of the call that started it."""
        callers = (
            frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if (
            not self._given_rank
            and (size := self._rank()[1]) > 1
            and "accelerate.data_loader" in callers
        ):
            warn(
                f"ShardDataset: accelerate splits this rank's share among the {size} ranks again, "
                "so most samples are never read; under accelerate or the Hugging Face Trainer, "
                "pass rank=0, world_size=1",
                once=True,
            )

    def _rank(self) -> tuple[int, int]:
        is_told = get_worker_info() is not None and not has_group()
        return self._given_rank or (self._inherited_rank if is_told else None) or rank_and_size()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order. Call it before each epoch, with the same number on all ranks."""
        self._epoch.fill_(checks.integer("ShardDataset.set_epoch", "epoch", epoch, 0))

    def _begin_pass(self) -> None:
        """A trainer may stop before a pass has ended, so its start is what counts."""
        self._check_for_a_second_split()
        if self._shuffle and self._epoch == _NOT_SET and self._unset_passes.add_(1) == 2:
            warn(
                "ShardDataset: two epochs have the same order; call dataset.set_epoch(epoch) "
                "before each, or pass shuffle=False. Under Lightning, do so in train_dataloader(), "
                "with reload_dataloaders_every_n_epochs=1"
            )

    def __len__(self) -> int:
        return _plan.per_rank(self._layout.samples, self._rank()[1], self._drop_last)

    def __iter__(self) -> "_Pass":
        return _Pass(self)


class _Pass:
    """One reader's epoch. StatefulDataLoader saves and restores it."""

    def __init__(self, dataset: ShardDataset) -> None:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._dataset = dataset
        self._stretch = _plan.stretch(
            len(dataset), dataset._rank()[0], number, workers, dataset._batch_size
        )
        self._epoch = max(int(dataset._epoch), 0)
        self._counts_the_pass = number == 0
        self._position = 0
        self._samples: Generator[Any, None, None] | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._samples is None:
            self._samples = _read(self._dataset, self._stretch, self._epoch, self._position)
        if self._counts_the_pass:
            self._counts_the_pass = False
            self._dataset._begin_pass()
        sample = next(self._samples)
        self._position += 1
        if isinstance(sample, Exception):  # raised here, so that the next sample can still be read
            raise sample
        transform = self._dataset._transform
        try:
            return sample if transform is None else transform(sample)
        except StopIteration as error:  # which would end the epoch
            raise RuntimeError(
                "ShardDataset: the transform raised StopIteration; give its next() a default"
            ) from error

    def _settings(self) -> dict[str, Any]:
        dataset = self._dataset
        return {
            "samples": dataset._layout.samples,
            "stretch": list(self._stretch),
            "seed": dataset._seed if dataset._shuffle else None,
            "memory_bytes": dataset._memory_bytes,
        }

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "position": self._position}
        return {"format": _STATE_FORMAT, "version": _STATE_VERSION, **place, **self._settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        operation = "ShardDataset.load_state_dict"
        checks.versioned(operation, state, _STATE_FORMAT, _STATE_VERSION, "a saved position")
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise ValueError(
                    f"{operation}: {name} was {state.get(name)} and is now {value}; resume with "
                    "the same shards, options, ranks and workers, and each rank from its own state"
                )
        self._epoch, self._position, self._samples = state["epoch"], state["position"], None


def _read(
    dataset: ShardDataset, stretch: tuple[int, int], epoch: int, skip: int
) -> Generator[Any, None, None]:
    """Yields samples, and an error in the place of each that is damaged."""
    folder, blocks, shuffle = dataset._layout.folder, dataset._layout.blocks, dataset._shuffle
    order = np.arange(len(blocks))
    window_bytes = dataset._memory_bytes // 2
    if shuffle:
        _plan.generator(dataset._seed, epoch).shuffle(order)
        windows = _plan.tapered(_plan.windows(blocks, order, *stretch, window_bytes))
    else:
        windows = _plan.windows(blocks, order, *stretch, min(window_bytes, _WINDOW_IN_ORDER))
    firsts = (np.cumsum(blocks["count"], dtype=np.int64) - blocks["count"]).tolist()
    reader = _shards.Reader(os.fsencode(folder / INDEX), dataset._threads)
    decode, take = Decoder().decode, reader.take

    def submit(piece: _plan.Piece) -> _shards.Block:
        shard, count, offset, size, unpacked = blocks[piece.block].tolist()
        records = len(blocks) * BLOCK.itemsize + firsts[piece.block] * RECORD.itemsize
        path = os.fsencode(folder / shard_name(shard))
        return reader.submit(
            path,
            offset,
            size,
            unpacked_size=unpacked,
            records_offset=records,
            count=count,
            first_wanted=piece.first,
            wanted=piece.samples,
        )

    ahead: list[_shards.Block] = []
    for number, window in enumerate(windows):
        sizes = [piece.samples for piece in window]
        if skip >= sum(sizes):
            skip -= sum(sizes)
            continue
        current = ahead or list(map(submit, window))
        ahead = [submit(piece) for later in windows[number + 1 : number + 2] for piece in later]
        owners = np.repeat(np.arange(len(window)), sizes)
        places = np.stack([owners, np.concatenate([np.arange(size) for size in sizes])], axis=1)
        if shuffle:
            mixer = _plan.generator(dataset._seed, epoch, stretch[0], number)
            places = places[mixer.permutation(len(places))]
        for owner, position in zip(*places[skip:].T.tolist(), strict=True):
            try:
                sample = decode(take(current[owner], position))
            except (LookupError, RecursionError, TypeError, ValueError) as error:
                block, first, _ = window[owner]
                shard = folder / shard_name(int(blocks[block]["shard"]))
                key = key_of(firsts[block] + first + position)
                sample = ValueError(
                    f"ShardDataset: {shard}, sample {key}: {error}; copy the shard again, or repack"
                )
            yield sample
        skip = 0
