"""Where whoever wants them gets the exceptions that leave a timer, while that is still open."""

from collections.abc import Callable

listener: Callable[[BaseException], object] | None = None
