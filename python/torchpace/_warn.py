"""Warnings that point at the user's code."""

import contextlib
import os
import sys
import warnings

from ._text import printable

_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(message: str) -> None:
    """Warns at the user's line. Never raises, even where warnings are errors."""
    message = "torchpace: " + printable(message)
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=level)
    except Exception:
        with contextlib.suppress(Exception):
            print(message, file=sys.stderr)
