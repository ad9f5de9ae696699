"""Checks of arguments and stored formats, with errors that say how to fix the call."""

import operator
import reprlib
from typing import Any


def integer(operation: str, name: str, value: Any, least: int) -> int:
    problem = f"{operation}: {name} must be an integer of at least {least}, not "
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(problem + reprlib.repr(value)) from None
    if number < least:
        raise ValueError(problem + repr(value))
    return number


def versioned(operation: str, data: Any, kind: str, version: int, source: str) -> None:
    """Checks the `format` and `version` fields that all of our formats carry."""
    if not isinstance(data, dict) or data.get("format") != kind:
        raise ValueError(f"{operation}: expected {source}, and got {reprlib.repr(data)}")
    if not isinstance(data.get("version"), int | float):
        raise ValueError(f"{operation}: the version must be a number, not {data.get('version')!r}")
    if data.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{operation}: this is version {reprlib.repr(data.get('version'))} of {kind}, and "
            f"this release reads up to version {version}; upgrade torchpace"
        )
