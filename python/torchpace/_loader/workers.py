"""A cheaper way for small tensors to leave a DataLoader's workers.

PyTorch sends each tensor as a file descriptor, over a new authenticated connection: hundreds of
microseconds of Python on the receiving side, all of it holding the GIL. Here each worker copies
small tensors into a ring in shared memory instead, and sends only their offsets. Anything else,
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
from collections.abc import Callable, Iterator
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

from . import tensors

_RING_BYTES = 8 << 20  # for each worker
_LARGEST = 1 << 20
_CURSOR = struct.Struct("Q")  # how many bytes have been read; it lies before each ring
_STRIDE = _RING_BYTES + mmap.PAGESIZE

_channels: "weakref.WeakValueDictionary[bytes, _Channel]" = weakref.WeakValueDictionary()


class _Channel:
    """Stands in for `worker_init_fn`, so that the loader's iterator keeps it alive."""

    def __init__(self, init: Callable[[int], None] | None, key: bytes, descriptor: int) -> None:
        self._init = init
        self._key = key
        self._descriptor = descriptor
        self._written = 0
        weakref.finalize(self, os.close, descriptor).atexit = False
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
        if not (tensors.is_plain(tensor) and tensor.is_contiguous()):
            return None
        size, start = tensor.nbytes, self._written
        if start % _RING_BYTES + size > _RING_BYTES:
            start += -start % _RING_BYTES
        (read,) = _CURSOR.unpack_from(self.memory, base)
        if not 0 < size <= _LARGEST or start + size - read > _RING_BYTES:
            return None
        offset = base + mmap.PAGESIZE + start % _RING_BYTES
        self.memory[offset : offset + size] = (ctypes.c_char * size).from_address(tensor.data_ptr())
        self._written = start + size
        return _receive, (self._key, base, offset, size, self._written, tensor.dtype, *tensor.shape)


def _reopen(init: Callable[[int], None] | None, key: bytes, descriptor: Any) -> _Channel:
    return _Channel(init, key, descriptor.detach())


def _receive(
    key: bytes, base: int, offset: int, size: int, read: int, dtype: torch.dtype, *shape: int
) -> torch.Tensor:
    memory = _channels[key].memory
    data = bytearray(memoryview(memory)[offset : offset + size])
    _CURSOR.pack_into(memory, base, read)
    flat = torch.frombuffer(data, dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)


@contextlib.contextmanager
def quick_transport(loader: Any) -> Iterator[None]:
    """Applies to the workers that are started inside the block."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
    if not has_workers or "worker_init_fn" not in vars(loader) or not hasattr(os, "memfd_create"):
        yield
        return
    init, key = loader.worker_init_fn, os.urandom(8)
    descriptor = os.memfd_create("torchpace")
    os.ftruncate(descriptor, loader.num_workers * _STRIDE)
    vars(loader)["worker_init_fn"] = _channels[key] = _Channel(init, key, descriptor)
    try:
        yield
    finally:
        vars(loader)["worker_init_fn"] = init
