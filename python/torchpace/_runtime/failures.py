"""Passes on the exceptions that leave a timer, each with that timer's name."""

from collections.abc import Callable

listener: Callable[[BaseException, str], object] | None = None
