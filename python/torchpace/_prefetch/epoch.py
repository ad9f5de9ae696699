"""One pass over a loader: the iterator that training holds, and the thread that reads ahead."""

import copy
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from .._analysis.inputs import BATCH_WAIT
from .._observers.surroundings import FETCH_THREAD
from .._runtime import fetches, process, torch_compat
from .._runtime.core import native
from .._util.warn import harmless
from . import hazards
from .movers import Mover, Staged, mover_for
from .options import Options
from .ring import Transport
from .thread_state import ThreadState

_JOIN_TIMEOUT_S = 2.0  # a loader that is stuck must not hang `break` or exit


@dataclass
class _State:
    value: Any  # what a loader's `state_dict` returned, which may be None


@dataclass
class Position:
    """How far training has got, as opposed to the reader. It outlives its epoch."""

    state: _State | None = None
    thread: threading.Thread | None = None

    def wait_for_thread(self, timeout_s: float | None = None) -> None:
        if self.thread and self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(timeout_s)


@dataclass(slots=True)
class _Item:
    staged: Staged | None = None
    error: BaseException | None = None  # StopIteration at the end
    state: _State | None = None


class _Reader:
    """Shared with the thread. It never refers to the Epoch, so that dropping that stops it."""

    def __init__(
        self,
        source: Iterator[Any],
        stateful: Any,
        mover: Mover,
        transport: Transport,
        options: Options,
        position: Position,
        thread_state: ThreadState,
    ) -> None:
        self.mover = mover
        self.recorder = options.recorder()
        self.shelf = native.Shelf(self.recorder.core, mover.pipeline)
        self.is_closed = False
        self._source = source
        self._transport = transport
        self._stateful = stateful
        self._options = options
        self._position = position
        self._latest: native.Transfer | None = None
        self._pid = os.getpid()
        self._thread_state = thread_state
        self._turn = threading.RLock()  # to fetch
        self.loads_in_process = not torch_compat.has_workers(source)
        self._no_forks = process.fork_guard() if self.loads_in_process else nullcontext()
        _readers.add(self)

    def _next(self) -> Any:
        self.mover.wait_until_read(self._latest)
        start = time.perf_counter()
        batch = self._transport.next(self._source)
        ms = (time.perf_counter() - start) * 1e3
        if threading.current_thread() is self._position.thread:  # so not an epoch's first
            self.recorder.surroundings.load.fetches_ms.append(ms)
        self.recorder.loader.fetch_ms += ms
        self.recorder.loader.batches += 1
        self.recorder.seen.add_batch(batch)
        return batch

    def _fetch(self, stage_next: Callable[[], Staged]) -> _Item:
        item = _Item()
        try:
            item.staged = stage_next()
            self._latest = item.staged.transfer
        except StopIteration:
            item.error = StopIteration()  # with no traceback, which would hold the epoch
        except Exception as error:
            item.error = error
        if self._stateful is not None and (item.staged or isinstance(item.error, StopIteration)):
            item.state = _State(copy.deepcopy(self._stateful.state_dict()))
        try:
            return item
        finally:
            del item  # an error's traceback holds this frame

    def fetch_on_this_thread(self) -> None:
        def stage_next() -> Staged:
            if not self._options.deterministic:
                return self.mover.on_side_stream(lambda: self.mover.stage(self._next()))
            batch = self._next()  # on the user's stream, after the work that is queued there
            return self.mover.on_side_stream(lambda: self.mover.stage(batch))

        with self._turn:
            if self.shelf.is_empty():
                self.shelf.put(self._fetch(stage_next))

    def start(self) -> None:
        self._position.thread = threading.Thread(target=self._run, name=FETCH_THREAD, daemon=True)
        self._position.thread.start()

    def _run(self) -> None:
        try:
            self.mover.adopt_thread()
            self._thread_state.run(self._read_ahead)
        except BaseException as error:
            self._put(_Item(error=error))

    def _read_ahead(self) -> None:
        """Ends after the first error. If training goes on, it starts another thread."""
        while self.shelf.wait_for_room(self._options.depth):
            while self.mover.is_far_ahead() and not self.is_closed:
                time.sleep(0.001)
            with self._turn, self._no_forks:
                if self._position.thread is not threading.current_thread():
                    return  # Ctrl-C cut this thread's start short, and another took its place
                if not self._put(self._fetch(lambda: self.mover.stage(self._next()))):
                    return

    def _put(self, item: _Item) -> bool:
        if self.loads_in_process and not isinstance(item.error, StopIteration | None):
            hazards.note_thread(item.error)
        staged = item.staged
        is_ready = self.mover.is_early and not (
            item.state or self._options.transform or fetches.around
        )
        if staged and is_ready:
            self.shelf.put_ready(item, staged.batch, staged.transfer, staged.bytes, staged.stream)
        else:
            self.shelf.put(item)
        return staged is not None and not self.is_closed

    def close(self) -> None:
        if os.getpid() != self._pid or self.is_closed:
            return
        self.is_closed = True
        self.shelf.close()
        self._position.wait_for_thread(_JOIN_TIMEOUT_S)
        self.mover.close()
        self._source = iter(())


def _same(loader: Any) -> Any:
    return loader


_readers: weakref.WeakSet[_Reader] = weakref.WeakSet()


@harmless("a loader was not stopped at exit")
def _stop_all() -> None:
    for reader in list(_readers):
        reader.close()
    for thread in threading.enumerate():
        if thread.name == FETCH_THREAD:
            process.end_thread(thread)


process.at_exit(_stop_all)


class Epoch(native.ShelfIterator):
    """Its native `__next__` delivers a ready batch, and leaves all else to `_next_slowly`."""

    def __init__(
        self,
        loader: Any,
        options: Options,
        position: Position,
        *,
        is_stateful: bool,
        rewind: bool,
        is_first: bool,
    ) -> None:
        self._options = options
        self._position = position
        self._loader = loader
        self._is_reading_ahead = False
        self._has_delivered = False
        mover = mover_for(options, loader)
        transport = Transport(loader, options.keep_on_cpu, to_gpu=mover.pipeline is not None)
        # The loader draws its seeds here and in its first fetch, so both run on this thread.
        with transport.starting_workers():
            begin = functools.partial(iter if rewind else _same, loader)
            source = begin() if options.deterministic else mover.on_side_stream(begin)
        stateful = loader if is_stateful else None
        state = ThreadState(goes_on=isinstance(loader, Iterator))
        self._reader = _Reader(source, stateful, mover, transport, options, position, state)
        super().__init__(self._reader.shelf)
        self._close = weakref.finalize(self, self._reader.close)
        core = self._reader.recorder.core
        self._timer = native.timer_in(core, BATCH_WAIT, device=mover.timed_device)
        core.begin_loop()
        self._generators: hazards.SharedGenerators | None = None
        if is_first and not options.deterministic:
            if not is_stateful:
                hazards.check_positions(loader)
            if self._reader.loads_in_process:
                self._generators = hazards.SharedGenerators()

    @property
    def _is_open(self) -> bool:
        return not self._reader.is_closed

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def _next_slowly(self) -> Any:
        around, transform = fetches.around, self._options.transform
        batch = around(self, self._loader, self._deliver) if around else self._deliver()
        return batch if transform is None else transform(batch)

    def _deliver(self) -> Any:
        reader, generators = self._reader, self._generators
        if generators is not None and self._has_delivered:
            self._generators = None
            generators.after_first_step()
        elif generators is not None:
            generators.before_first_fetch(self._loader)
        with self._timer as span:
            was_empty = reader.shelf.is_empty()
            item = self._take()
            if item.staged is None:
                self._position.state = item.state or self._position.state
                span._discard()
                raise self._error_of(item)
            try:
                batch = reader.mover.deliver(item.staged)
            except BaseException as error:
                if isinstance(error, native.CaptureError) or not isinstance(error, Exception):
                    reader.shelf.put_back(item)  # it can be delivered later
                raise
        self._position.state = item.state or self._position.state
        reader.recorder.loader.empty += was_empty
        self._has_delivered = True
        if self._generators is not None and not self._generators.after_first_fetch():
            self._generators = None
        if not (self._is_reading_ahead or self._options.deterministic or self._generators):
            reader.start()
            self._is_reading_ahead = True
        return batch

    def _take(self) -> _Item:
        reader = self._reader
        if reader.shelf.is_empty() and not (self._is_reading_ahead or reader.is_closed):
            reader.fetch_on_this_thread()
        return reader.shelf.take() or _Item(error=StopIteration())

    def _error_of(self, item: _Item) -> BaseException:
        error, item.error = item.error, None
        self._is_reading_ahead = False
        if error is None or isinstance(error, StopIteration):
            self._close()
            return StopIteration()
        return error
