"""One pass over a loader: the iterator that training holds, and the thread that reads ahead."""

import atexit
import copy
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._core import native
from .movers import Mover, Staged, mover_for
from .options import Options

_JOIN_TIMEOUT_S = 2.0  # a loader that is stuck must not hang `break` or exit

_readers: "weakref.WeakSet[_Reader]" = weakref.WeakSet()


@dataclass
class Position:
    """How far training has got, as opposed to the reader. It outlives its epoch."""

    has_state: bool = False
    state: Any = None
    thread: threading.Thread | None = None

    def wait_for_thread(self, timeout_s: float | None = None) -> None:
        if self.thread is not None and self.thread is not threading.current_thread():
            self.thread.join(timeout_s)


@dataclass(slots=True)
class _Item:
    staged: Staged | None = None
    error: BaseException | None = None  # StopIteration at the end
    state: Any = None
    fetch_ms: float = 0.0


class _Reader:
    """Shared with the thread. It never refers to the Epoch, so that dropping that stops it."""

    def __init__(
        self, source: Iterator[Any], stateful: Any, mover: Mover, position: Position
    ) -> None:
        self.mover = mover
        self.ready: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self.credits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.is_closed = False
        self._source = source
        self._stateful = stateful
        self._position = position
        self._pid = os.getpid()
        _readers.add(self)

    def fetch(self) -> _Item:
        item = _Item()
        start = time.perf_counter()
        try:
            try:
                batch = next(self._source)
            finally:
                item.fetch_ms = (time.perf_counter() - start) * 1e3
            item.staged = self.mover.stage(batch)
        except Exception as error:
            item.error = error
        if self._stateful is not None and (item.staged or isinstance(item.error, StopIteration)):
            item.state = (copy.deepcopy(self._stateful.state_dict()),)
        try:
            return item
        finally:
            del item  # an error's traceback holds this frame

    def start(self, depth: int, first: Staged) -> None:
        self.credits = queue.SimpleQueue()
        for _ in range(depth):
            self.credits.put(True)
        self._position.thread = threading.Thread(
            target=self._run,
            args=([first], torch.is_grad_enabled()),
            name="torchpace-fetch",
            daemon=True,
        )
        self._position.thread.start()

    def _run(self, latest: list[Staged], grad_enabled: bool) -> None:
        """Ends after the first error. If training goes on, it starts another thread."""
        try:
            torch.set_grad_enabled(grad_enabled)
            self.mover.adopt_thread()
            while True:
                self.mover.wait_until_read(latest.pop())
                if not self.credits.get() or self.is_closed:
                    return
                while self.mover.is_far_ahead() and not self.is_closed:
                    time.sleep(0.001)
                self._put(self.fetch(), latest)
                if not latest:
                    return
        except BaseException as error:
            self._put(_Item(error=error), latest)

    def _put(self, item: _Item, latest: list[Staged]) -> None:
        if not self.is_closed:
            self.ready.put(item)
            if item.staged is not None:
                latest.append(item.staged)

    def close(self) -> None:
        if self.is_closed or os.getpid() != self._pid:
            return
        self.is_closed = True
        self.credits.put(False)
        self._position.wait_for_thread(_JOIN_TIMEOUT_S)
        self.mover.close()
        self._source = iter(())
        while not self.ready.empty():
            self.ready.get()
        self.ready.put(_Item(error=StopIteration()))  # for a thread that waits in next()


@atexit.register
def _close_all() -> None:
    for reader in list(_readers):
        reader.close()


class Epoch:
    def __init__(
        self, loader: Any, options: Options, position: Position, is_stateful: bool, rewind: bool
    ) -> None:
        self._options = options
        self._registry = options.target_registry()
        self._position = position
        self._loader = loader
        self._is_reading_ahead = False
        self._latest: Staged | None = None  # fetched on this thread, and perhaps still being read
        self._held: _Item | None = None  # taken but not delivered, should Ctrl-C come between
        mover = mover_for(options, loader)
        # The loader draws its seeds here and in its first fetch, so both run on this thread.
        with mover.on_this_thread():
            source = iter(loader) if rewind else loader
        self._reader = _Reader(source, loader if is_stateful else None, mover, position)
        self.close = weakref.finalize(self, self._reader.close)
        self._timer = native.timer_in(self._registry._core, "data", device=mover.timed_device)
        self._registry._core.begin_loop()

    @property
    def is_open(self) -> bool:
        return not self._reader.is_closed

    def __iter__(self) -> "Epoch":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        reader = self._reader
        if reader.is_closed:
            raise StopIteration
        totals = self._registry._loader
        with self._timer as span:
            was_ready = True
            if self._held is None:
                was_ready = not reader.ready.empty()
                self._held = reader.ready.get() if self._is_reading_ahead else self._fetch_here()
            staged = self._held.staged
            if staged is None:
                span._discard()
                raise self._take_error()
            batch = reader.mover.deliver(staged)
        item, self._held = self._held, None
        if item.state is not None:
            self._position.has_state, (self._position.state,) = True, item.state
        totals.batches += 1
        totals.empty += not was_ready
        totals.fetch_ms += item.fetch_ms
        reader.credits.put(True) if self._is_reading_ahead else self._read_ahead(staged)
        transform = self._options.transform
        return batch if transform is None else transform(batch)

    def _fetch_here(self) -> _Item:
        mover = self._reader.mover
        if self._latest is not None:
            mover.wait_until_read(self._latest)
        with mover.on_this_thread():
            return self._reader.fetch()

    def _read_ahead(self, first: Staged) -> None:
        if self._options.deterministic:
            self._latest = first
        else:
            self._is_reading_ahead = True
            self._reader.start(self._options.depth, first)

    def _take_error(self) -> BaseException:
        item, self._held = self._held, None
        assert item is not None and item.error is not None
        self._is_reading_ahead = False
        if item.state is not None:
            self._position.has_state, (self._position.state,) = True, item.state
        if isinstance(item.error, StopIteration):
            self.close()
            return StopIteration()
        error, item.error = item.error, None
        return error
