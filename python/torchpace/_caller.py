"""The user's line in a call stack."""

import os
import sys
from typing import Any

import torch

_NOT_THE_USERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def caller() -> tuple[str, int]:
    """The innermost line that is neither torch's nor ours."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
