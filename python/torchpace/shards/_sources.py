"""Reading pieces ahead: local files on native threads, or a URL or a cache on Python's."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from .. import _shards
from ._cache import Cache
from ._layout import PACKED, RECORD, Layout
from ._stores import PATIENT, Local

_REQUESTS_PER_THREAD = 4  # a request waits for most of its life


class Files:
    def __init__(self, layout: Layout, threads: int) -> None:
        self._layout = layout
        index = os.fsencode(f"{layout.folder}/{layout.kind.index}")
        self._reader = _shards.Reader(index, threads)

    def submit(self, block: int, span: range) -> Any:
        layout = self._layout
        _, count, offset, size, unpacked = layout.blocks[block].tolist()
        return self._reader.submit(
            os.fsencode(f"{layout.tars}/{layout.name_of(block)}"),
            offset,
            size,
            unpacked_size=unpacked,
            records_offset=layout.records_offset(block),
            count=count,
            first_wanted=span.start,
            wanted=len(span),
            is_packed=layout.kind == PACKED,
        )

    def result(self, block: Any) -> Any:
        self._reader.wait(block)
        return block

    def close(self) -> None:
        pass


class Requests:
    """Its threads are daemons, unlike an executor's: a dead network must not hold up the exit."""

    def __init__(self, layout: Layout, threads: int, cache: Cache | None) -> None:
        self._layout = layout
        self._cache = cache
        self._process = os.getpid()
        self._threads = threads * _REQUESTS_PER_THREAD
        self._is_closed = False
        self._work: queue.SimpleQueue[tuple[Future[Any], int, range] | None] = queue.SimpleQueue()
        for _ in range(self._threads):
            threading.Thread(target=self._serve, name="torchpace-shard", daemon=True).start()

    def submit(self, block: int, span: range) -> Any:
        future: Future[Any] = Future()
        self._work.put((future, block, span))
        return future

    def result(self, future: Any) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError("an iterator cannot be used after a fork")
        return future.result()

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._threads):
            self._work.put(None)

    def _serve(self) -> None:
        while (work := self._work.get()) and not self._is_closed:
            try:
                work[0].set_result(self._load(*work[1:]))
            except Exception as error:
                work[0].set_exception(error)
            del work

    def _load(self, block: int, span: range) -> _shards.Block:
        layout, cache = self._layout, self._cache
        _, count, offset, size, unpacked = layout.blocks[block].tolist()
        records_bytes = count * RECORD.itemsize

        def fetch(begin: int, end: int) -> bytes:
            return layout.tars.read(layout.name_of(block), offset + begin, offset + end, PATIENT)

        def unpack(records: bytes, read: Callable[[int, int], Any]) -> _shards.Block:
            sizes = np.frombuffer(records if len(records) == records_bytes else b"", RECORD)["size"]
            edges = [0, *np.cumsum(sizes, dtype=np.int64).tolist()]
            if edges[-1] != size:
                raise ValueError("the sizes in the index do not add up")
            wanted = records[span.start * RECORD.itemsize : span.stop * RECORD.itemsize]
            tar = read(edges[span.start], edges[span.stop])
            return _shards.unpack(wanted, tar, unpacked, is_packed=layout.kind == PACKED)

        def from_whole(entry: bytes) -> _shards.Block:
            tar = memoryview(entry)[records_bytes:]
            return unpack(entry[:records_bytes], lambda begin, end: tar[begin:end])

        if cache and (entry := cache.get(block)):
            with contextlib.suppress(ValueError):
                if (found := from_whole(entry)).is_sound:
                    return found
        begin = layout.records_offset(block)
        records = layout.folder.read(layout.kind.index, begin, begin + records_bytes, PATIENT)
        if cache is None or cache.is_full:
            return unpack(records, fetch)
        if (found := from_whole(entry := records + fetch(0, size))).is_sound:
            cache.put(block, entry)
        return found


def source_of(layout: Layout, threads: int, cache: Cache | None) -> Files | Requests:
    is_local = isinstance(layout.folder, Local) and isinstance(layout.tars, Local)
    return (
        Files(layout, threads) if is_local and cache is None else Requests(layout, threads, cache)
    )
