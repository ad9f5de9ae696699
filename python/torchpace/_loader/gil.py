"""Keeps a fetch from starving behind a training thread that holds the GIL.

A fetch gives up the GIL dozens of times, and by default waits 5 ms to get it back each time.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SHORT_S = 0.0003

_lock = threading.Lock()
_fetching = 0
_before = _ours = 0.0


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Restores the interval after the last fetch, unless someone has set another meanwhile."""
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
