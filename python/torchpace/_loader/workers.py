"""A cheaper way for tensors to leave a DataLoader's workers.

PyTorch sends each tensor as a file descriptor, over a new authenticated connection: hundreds of
microseconds of Python on the receiving side, all of it holding the GIL. Here each worker copies
its tensors into a ring in shared memory instead, and sends only their offsets. Anything else,
and anything that finds the ring full, goes PyTorch's way.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

from . import tensors

# A worker uses as much of its ring as a few of its largest tensors need. The rest is never touched.
_SHORTEST_RING, _LONGEST_RING, _BATCHES = 8 << 20, 512 << 20, 5
_LARGEST_COPY = 1 << 20  # larger tensors stay in the ring until they are freed
_ALIGNMENT = 64
_CURSOR = struct.Struct("Q")  # how many bytes have been given back; it lies before each ring
_STRIDE = _LONGEST_RING + _SHORTEST_RING
_IN_NUMPY = {
    getattr(torch, name): name
    for name in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    )
}

_channels: "weakref.WeakValueDictionary[bytes, _Channel]" = weakref.WeakValueDictionary()


class _Channel:
    """Stands in for `worker_init_fn`, so that the loader's iterator keeps it alive."""

    def __init__(
        self, init: Callable[[int], None] | None, key: bytes, descriptor: int, size: int = 0
    ) -> None:
        self._init = init
        self._key = key
        self._descriptor = descriptor
        self._written = self._origin = 0
        self._length = _SHORTEST_RING
        self.loans: dict[int, _Loans] = {}
        weakref.finalize(self, os.close, descriptor).atexit = False
        if size:
            os.ftruncate(descriptor, size)
        self.memory = mmap.mmap(descriptor, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._init, self._key, DupFd(self._descriptor))

    def __call__(self, worker: int) -> None:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        batches = frame.f_locals.get("data_queue") if frame is not None else None

        def reduce(tensor: torch.Tensor) -> Any:
            is_batch = threading.current_thread() is getattr(batches, "_thread", None)
            return (is_batch and self._send(tensor, worker * _STRIDE)) or reduce_tensor(tensor)

        # A loader may start two iterators, whose workers have the same numbers.
        with contextlib.suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, worker)
            if (worker + 1) * _STRIDE <= len(self.memory) and not self.memory[worker * _STRIDE + 8]:
                self.memory[worker * _STRIDE + 8] = 1  # stays claimed after this worker has gone
                ForkingPickler.register(torch.Tensor, reduce)
        if self._init is not None:
            self._init(worker)

    def _send(self, tensor: torch.Tensor, base: int) -> Any:
        if not tensors.are_plain_bytes([tensor]):
            return None
        size, (freed,) = tensor.nbytes, _CURSOR.unpack_from(self.memory, base)
        room = size + -size % _ALIGNMENT
        if freed == self._written and self._length < _BATCHES * room <= _LONGEST_RING:
            self._length, self._origin = _BATCHES * room + _SHORTEST_RING // 8, self._written
        at = (self._written - self._origin) % self._length
        skipped, at = (self._length - at, 0) if at + room > self._length else (0, at)
        if self._written + skipped + room - freed > self._length:
            return None
        offset = base + mmap.PAGESIZE + at
        # ctypes lets go of the GIL, which the worker's dataset needs.
        target = ctypes.c_char.from_buffer(self.memory, offset)
        ctypes.memmove(ctypes.addressof(target), tensor.data_ptr(), size)
        self._written += skipped + room
        return _receive, (self._key, base, offset, size, self._written, tensor.dtype, *tensor.shape)


class _Loans:
    """The parts of one ring that this process has received, oldest first."""

    def __init__(self, memory: mmap.mmap, base: int) -> None:
        self._memory = memory
        self._base = base
        self._loans: deque[tuple[int, weakref.ref[Any] | None]] = deque()

    def add(self, end: int, user: Any) -> None:
        """Gives the worker back all that is no longer used, up to the first part that is."""
        self._loans.append((end, None if user is None else weakref.ref(user)))
        while self._loans and ((oldest := self._loans[0][1]) is None or oldest() is None):
            _CURSOR.pack_into(self._memory, self._base, self._loans.popleft()[0])


def _reopen(init: Callable[[int], None] | None, key: bytes, descriptor: Any) -> _Channel:
    return _Channel(init, key, descriptor.detach())


def _receive(
    key: bytes, base: int, offset: int, size: int, end: int, dtype: torch.dtype, *shape: int
) -> torch.Tensor:
    channel = _channels[key]
    if base not in channel.loans:
        channel.loans[base] = _Loans(channel.memory, base)
    kind = _IN_NUMPY.get(dtype)
    array = np.ndarray(size if kind is None else shape, kind or "u1", channel.memory, offset)
    is_lent = size > _LARGEST_COPY
    array = array if is_lent else array.copy()
    channel.loans[base].add(end, array if is_lent else None)
    # Either tensor holds the array for as long as it lives. The first way keeps the GIL.
    if kind is not None:
        return torch.from_numpy(array)
    return torch.frombuffer(array, dtype=dtype).resize_(shape)


@contextlib.contextmanager
def quick_transport(loader: Any) -> Iterator[None]:
    """Applies to the workers that are started inside the block."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
    if not has_workers or "worker_init_fn" not in vars(loader) or not hasattr(os, "memfd_create"):
        yield
        return
    init, key = loader.worker_init_fn, os.urandom(8)
    descriptor = os.memfd_create("torchpace")
    with contextlib.suppress(OSError, ValueError):  # a limit on file size or address space
        channel = _Channel(init, key, descriptor, loader.num_workers * _STRIDE)
        vars(loader)["worker_init_fn"] = _channels[key] = channel
    try:
        yield
    finally:
        vars(loader)["worker_init_fn"] = init
