"""ShardDataset."""

import json
import os
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .._util import checks
from .._util.ranks import has_group, rank_and_size
from .._util.warn import warn
from . import _plan, _positions, _trainers
from ._cache import Cache
from ._layout import Layout
from ._reading import read
from ._stores import store_at

_NOT_SET = -1


def _shared(value: int) -> Any:
    """A tensor that workers see, persistent ones too."""
    return torch.tensor(value, device="cpu").share_memory_()


class _TakenOver(NamedTuple):
    epoch: int
    after: str
    left: int  # samples, for all ranks
    taken: int  # by each rank before


class ShardDataset(IterableDataset[Any]):
    """The samples of a packed or indexed folder or URL, each once an epoch over all readers.

    Every rank gets `len(self)` samples: up to ranks - 1 are repeated to make it so, or with
    `drop_last` left out. Call `set_epoch` before each epoch for a new order.

    transform: applied to each sample, as it is read.
    batch_size: the DataLoader's, if given, so that only one worker ends on a partial batch.
    rank, world_size: by default those of torch.distributed, or of the launcher.
    memory_bytes: the cap on what each worker reads ahead. Half of it is the shuffle's window.
    threads: how many reads each worker has in flight; from a URL, four times as many.
    storage_options: for fsspec, such as an endpoint and keys.
    cache_folder, cache_bytes: a local place to keep what is read, and how much at most.
    """

    # What an older pickle lacks.
    _cache: tuple[Path, int, str] | None = None
    _taken_over: _TakenOver | None = None
    _resumes: torch.Tensor | None = None
    _own_resumes = 0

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
        storage_options: Mapping[str, Any] | None = None,
        cache_folder: str | os.PathLike[str] | None = None,
        cache_bytes: int = 16 << 30,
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
        cache_bytes = checked("cache_bytes", cache_bytes, 0)
        store = store_at("ShardDataset", folder, storage_options)
        self._layout = Layout.read(store, storage_options)
        if cache_folder is not None:
            path = checks.local_path("ShardDataset", cache_folder, is_folder=True)
            self._cache = path, cache_bytes, self._layout.fingerprint()
        self._inherited_rank: tuple[int, int] | None = None
        self._epoch, self._unset_passes = _shared(_NOT_SET), _shared(0)
        self._resumes, self._resumed_passes = _shared(0), _shared(0)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, so it is told its rank."""
        self._check_for_a_second_split()
        return {**vars(self), "_inherited_rank": rank_and_size()}

    def _check_for_a_second_split(self) -> None:
        if not self._given_rank:
            _trainers.check_for_a_second_split(self._rank()[1])

    def _rank(self) -> tuple[int, int]:
        is_told = get_worker_info() is not None and not has_group()
        return self._given_rank or (self._inherited_rank if is_told else None) or rank_and_size()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order. Call it before each epoch, with the same number on all ranks."""
        self._epoch.fill_(checks.integer("ShardDataset.set_epoch", "epoch", epoch, 0))

    def resume(self, state: Any) -> None:
        """Leaves the rest of an interrupted epoch to this run's ranks and workers, however many.

        state: a StatefulDataLoader's `state_dict()` from any one rank, a checkpoint that holds
            one, or a list of all ranks'.

        Call it on every rank, before workers start. It holds until `set_epoch` names another epoch.
        """
        operation = "ShardDataset.resume"
        states = list(_positions.found_in(operation, state))
        for each in states:
            _positions.check(operation, each, self._settings())
        if len(epochs := {each["epoch"] for each in states}) != 1:
            found = f"positions in the epochs {sorted(epochs)}" if epochs else "no saved position"
            raise ValueError(
                f"{operation}: this holds {found}; pass the state_dict() of a StatefulDataLoader"
            )
        order = self._order(epoch := epochs.pop())
        groups = _positions.taken_over(operation, order, states, self._drop_last)
        left = _positions.line_after(order, groups).size
        self._taken_over = _TakenOver(epoch, json.dumps(groups), left, _positions.taken(groups))
        self._own_resumes, self._resumed_passes = self._own_resumes + 1, _shared(0)
        if self._resumes is not None:
            self._resumes.fill_(self._own_resumes)
        self.set_epoch(epoch)

    def _rest_of(self, epoch: int) -> _TakenOver | None:
        return self._taken_over if self._taken_over and self._taken_over.epoch == epoch else None

    def _settings(self) -> dict[str, Any]:
        """What the order depends on."""
        seed = self._seed if self._shuffle else None
        return {"samples": self._layout.samples, "seed": seed, "memory_bytes": self._memory_bytes}

    def _order(self, epoch: int) -> _plan.Epoch:
        return _plan.Epoch(self._layout.blocks, self._settings()["seed"], epoch, self._memory_bytes)

    def _begin_pass(self) -> None:
        """A trainer may stop before a pass has ended, so its start is what counts."""
        self._check_for_a_second_split()
        if self._taken_over:
            self._check_resumed_epoch(self._taken_over, int(self._epoch))
        if self._shuffle and self._epoch == _NOT_SET and self._unset_passes.add_(1) == 2:
            warn(
                "ShardDataset: two epochs have the same order; call dataset.set_epoch(epoch) "
                "before each, or pass shuffle=False. Under Lightning, do so in train_dataloader(), "
                "with reload_dataloaders_every_n_epochs=1"
            )

    def _check_resumed_epoch(self, rest: _TakenOver, epoch: int) -> None:
        passes = int(self._resumed_passes.add_(1))
        if epoch == rest.epoch and passes > 1:
            warn(
                "ShardDataset: this pass repeats only the rest of the epoch that was resumed; "
                "call dataset.set_epoch(epoch) before each"
            )
        elif passes == 1 and (epoch < rest.epoch or (epoch > rest.epoch and rest.left)):
            warn(
                f"ShardDataset: epoch {rest.epoch} was resumed with {rest.left:,} samples left, "
                f"but this pass is the whole of epoch {epoch}; call set_epoch({rest.epoch}) "
                "first, and under accelerate call it on the prepared loader"
            )

    def __len__(self) -> int:
        """A trainer that resumes goes on counting batches, so what was taken counts too."""
        rest, size = self._rest_of(int(self._epoch)), self._batch_size
        left, taken = (rest.left, rest.taken) if rest else (self._layout.samples, 0)
        return -(-taken // size) * size + _plan.per_rank(left, self._rank()[1], self._drop_last)

    def __iter__(self) -> "_Pass":
        return _Pass(self)


class _Pass:
    """One reader's epoch. StatefulDataLoader saves and restores it."""

    def __init__(self, dataset: ShardDataset) -> None:
        worker = get_worker_info()
        self._worker, self._workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._rank, self._ranks = dataset._rank()
        self._dataset, self._transform = dataset, dataset._transform
        self._epoch = max(int(dataset._epoch), 0)
        self._after, size = _positions.WHOLE, dataset._layout.samples
        if rest := dataset._rest_of(self._epoch):
            self._after, size = rest.after, rest.left
        self._stride = _plan.per_rank(size, self._ranks, dataset._drop_last)
        self._stretch = self._share(self._stride, self._worker)
        self._counts_the_pass = self._worker == 0
        self._position = 0
        self._samples: Generator[Any, None, None] | None = None

    def _share(self, length: int, worker: int) -> tuple[int, int]:
        return _plan.stretch(length, self._rank, worker, self._workers, self._dataset._batch_size)

    def _start(self) -> Generator[Any, None, None]:
        dataset = self._dataset
        if get_worker_info() and dataset._resumes not in (None, dataset._own_resumes):
            raise RuntimeError(
                "ShardDataset.resume was called after the workers had started; make a new loader"
            )
        if self._counts_the_pass:
            self._counts_the_pass = False
            dataset._begin_pass()
            shares = (self._share(self._stride, worker) for worker in range(self._workers))
            _trainers.check_partial_batches([end - begin for begin, end in shares])
        order = dataset._order(self._epoch)
        line = _positions.line_after(order, json.loads(self._after))
        schedule = order.schedule(line, _plan.Reader(*self._stretch, self._position))
        cache = Cache(*dataset._cache) if dataset._cache else None
        return read(dataset._layout, schedule, dataset._threads, cache)

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._samples is None:
            self._samples = self._start()
        sample = next(self._samples)
        self._position += 1
        if isinstance(sample, Exception):  # raised here, so that the next sample can still be read
            raise sample
        if self._transform is None:
            return sample
        try:
            return self._transform(sample)
        except StopIteration as error:  # which would end the epoch
            raise RuntimeError(
                "ShardDataset: the transform raised StopIteration; give its next() a default"
            ) from error

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _positions.FORMAT,
            "version": _positions.VERSION,
            **self._dataset._settings(),
            "epoch": self._epoch,
            "after": self._after,
            "stretch": list(self._stretch),
            "position": self._position,
            "stride": self._stride,
            "rank": self._rank,
            "ranks": self._ranks,
            "worker": self._worker,
            "workers": self._workers,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ranks train in step, so this worker's state on any rank will do."""
        operation, dataset = "ShardDataset.load_state_dict", self._dataset
        _positions.check(operation, state, dataset._settings())
        if "ranks" not in state:  # it says nothing of who saved it
            stride = _plan.per_rank(dataset._layout.samples, self._ranks, dataset._drop_last)
            if state["stretch"] != (own := list(self._share(stride, self._worker))):
                raise ValueError(
                    f"{operation}: stretch was {state['stretch']} and is now {own}; with other "
                    "ranks or workers, pass a list of all ranks' states to dataset.resume()"
                )
            state = {**self.state_dict(), "after": _positions.WHOLE, "stride": stride, **state}
        is_taken_over = dataset._rest_of(state["epoch"]) and self._epoch == state["epoch"]
        if is_taken_over and state["ranks"] != self._ranks:
            return  # a trainer has loaded what `resume` was given
        if (state["worker"], state["workers"]) != (self._worker, self._workers):
            raise ValueError(
                f"{operation}: this is worker {self._worker} of {self._workers}, and the state is "
                f"that of {state['worker']} of {state['workers']}; with other workers, pass the "
                "loader's state to dataset.resume()"
            )
        self._epoch, self._samples = state["epoch"], None
        if state["ranks"] == self._ranks:
            self._after, self._stride = state["after"], state["stride"]
            shift, (begin, end) = (self._rank - state["rank"]) * self._stride, state["stretch"]
            self._stretch, self._position = (begin + shift, end + shift), state["position"]
        else:  # the workers of this number share what their forerunners left
            groups = [_positions.group_of([state])]
            size = _positions.line_after(dataset._order(self._epoch), groups).size
            self._after, self._position = json.dumps(groups), 0
            self._stride = _plan.per_rank(size, self._ranks, dataset._drop_last)
            self._stretch = self._rank * self._stride, (self._rank + 1) * self._stride
        if self._worker == 0 and self._after != _positions.WHOLE and not is_taken_over:
            self._check_length()

    def _check_length(self) -> None:
        """Of an epoch that was begun on other ranks, which the dataset knows nothing of."""
        size, (begin, end) = self._dataset._batch_size, self._stretch
        batches = -(-(_positions.taken(json.loads(self._after)) + self._stride) // size)
        lines = self._workers if end - begin == self._stride else 1
        fix = "also call dataset.resume(checkpoint) where the dataset is made"
        _trainers.check_length(batches * lines, -(-len(self._dataset) // size), fix)
