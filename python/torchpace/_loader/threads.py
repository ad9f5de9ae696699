"""How fetch threads get along with the interpreter: its GIL, its forks and its exit."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from .._diagnosis.loader_load import FETCH_THREAD

_SHORT_S = 0.0003
_PATIENCE_S = 5.0

_readers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_fork_guards: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_held = threading.local()

_lock = threading.Lock()
_fetching = 0
_before = _ours = 0.0


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Keeps a fetch from starving behind a training thread that holds the GIL.

    A fetch gives up the GIL dozens of times, and by default waits 5 ms to get it back each time.
    The interval is restored after the last fetch, unless someone has set another meanwhile.
    """
    global _fetching, _before, _ours
    with _lock:
        if _fetching == 0:
            _before = sys.getswitchinterval()
            sys.setswitchinterval(min(_before + 1e-7, _SHORT_S))
            _ours = sys.getswitchinterval()
        _fetching += 1
    try:
        yield
    finally:
        with _lock:
            _fetching -= 1
            if _fetching == 0 and sys.getswitchinterval() == _ours:
                sys.setswitchinterval(_before + 1e-7)  # it rounds down to microseconds


def fork_guard(has_workers: bool) -> contextlib.AbstractContextManager[Any]:
    """Holds other threads' forks back during a fetch that does its work in this process.

    A child would inherit whatever lock the fetch is holding, such as the random generator's.
    """
    guard = threading.RLock()
    if not has_workers:
        _fork_guards.add(guard)
    return guard


def _before_fork() -> None:
    _held.guards = [guard for guard in list(_fork_guards) if guard.acquire(timeout=_PATIENCE_S)]


def _after_fork() -> None:
    for guard in _held.guards:
        guard.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_fork_guards.clear
)


def close_at_exit(reader: Any) -> None:
    _readers.add(reader)


@atexit.register
def _stop_all() -> None:
    for reader in list(_readers):
        reader.close()
    # Python would end a thread that is still inside torch by unwinding it, which aborts.
    for thread in threading.enumerate():
        if thread.name == FETCH_THREAD:
            ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
            thread.join(_PATIENCE_S)
