"""Calls back when a signal may end the process. See Note [Signals] in csrc/publish/signals.h."""

import _signal  # type: ignore[import-not-found]
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .._util.warn import harmless, hide_this_frame
from . import process
from .core import native

# Slurm sends the first, and with --signal any of the others.
_WATCHED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_DEADLINE_S = 10
_EXITS = 0  # in the pipe: the script's handler calls os._exit

# Is told the signal's name, and whether the process ends now. It runs on a thread of ours.
Callback = Callable[[str, bool], object]


class _Listener:
    current: "_Listener | None" = None

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.callbacks: list[Callback] = []
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._latest: int | None = None
        self._has_ended = threading.Event()
        threading.Thread(target=self._listen, name="torchpace-signals", daemon=True).start()

    def watch(self, number: int) -> None:
        action = signal.getsignal(number)
        # Linux never lets a default action end process 1, as in a container.
        if callable(action) or (action == signal.SIG_DFL and self.pid != 1):
            native.watch_signal(number, self._writer, _DEADLINE_S)

    def _listen(self) -> None:
        while message := os.read(self._reader, 1):
            is_fatal, number = divmod(message[0], native.FATAL)
            self._latest = number or self._latest
            ends = bool(is_fatal) or number == _EXITS
            if self._latest is not None:
                for callback in self.callbacks[::-1]:
                    harmless("the signal leaves no report")(callback)(
                        signal.Signals(self._latest).name, ends
                    )
            if is_fatal:
                native.die_of_signal(number)
            if ends:
                self._has_ended.set()

    def before_exit(self) -> None:
        os.write(self._writer, bytes([_EXITS]))
        self._has_ended.wait(_DEADLINE_S)


def _listening() -> _Listener | None:
    listener = _Listener.current
    return listener if listener and listener.pid == os.getpid() and listener.callbacks else None


@functools.cache
def _follow_the_script() -> None:
    """Each handler that it sets takes the place of ours."""
    set_handler, exit_at_once = _signal.signal, os._exit

    @functools.wraps(set_handler)
    def set_and_watch(number: Any, handler: Any, /) -> Any:
        try:
            before = set_handler(number, handler)
        except BaseException as error:
            hide_this_frame(error)
            raise
        if number in _WATCHED and (listener := _listening()):
            listener.watch(number)
        return before

    @functools.wraps(exit_at_once)
    def report_and_exit(status: int) -> NoReturn:
        try:
            if listener := _listening():
                listener.before_exit()
        finally:
            exit_at_once(status)

    _signal.signal, os._exit = set_and_watch, report_and_exit


@harmless("a signal will leave no report")
def add(callback: Callback) -> None:
    if _Listener.current is None or _Listener.current.pid != os.getpid():
        _Listener.current = _Listener()
        process.at_exit(_stop)
    listener = _Listener.current
    listener.callbacks.append(callback)
    if len(listener.callbacks) == 1:
        _follow_the_script()
        for number in _WATCHED:
            listener.watch(number)


def remove(callback: Callback) -> None:
    if (listener := _listening()) and callback in listener.callbacks:
        listener.callbacks.remove(callback)
        for number in _WATCHED * (not listener.callbacks):
            native.unwatch_signal(number)


def _stop() -> None:
    while listener := _listening():
        remove(listener.callbacks[0])
