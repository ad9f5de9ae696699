"""Dataclasses to and from JSON files. A private field's key has no underscore."""

import dataclasses
import functools
import gzip
import json
import math
import os
import reprlib
import types
import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from .checks import refuse_url, report_suffix
from .files import replacing

T = TypeVar("T")
_MAX_BYTES = 64 << 20


def dump(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {name.lstrip("_"): item for name, item in vars(value).items()}
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_hints = functools.cache(typing.get_type_hints)


def _build(kind: Any, data: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _build(arguments[0], data, path)
    if origin is list and isinstance(data, list):
        return [_build(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(data)]
    if origin is dict and isinstance(data, dict):
        return {key: _build(arguments[1], item, f"{path}[{key!r}]") for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        values = {
            name: _build(hint, data[key], f"{path}.{key}")
            for name, hint in hints.items()
            if (key := name.lstrip("_")) in data
        }
        try:
            return kind(**values)
        except TypeError:
            raise ValueError(f"{path} lacks {', '.join(hints.keys() - values.keys())}") from None
    if kind is float and data is None:
        return math.nan
    if kind is int and type(data) is float and data.is_integer():
        return int(data)
    if type(data) is kind or (kind is float and type(data) is int and abs(data) < 1e300):
        return data
    raise ValueError(f"{path} is {reprlib.repr(data)}")


def build(kind: type[T], data: Any) -> T:
    """Checks every type. Keys that this release does not know are passed over."""
    return typing.cast(T, _build(kind, data, kind.__name__.lower()))


def read_json(operation: str, path: str | os.PathLike[str]) -> Any:
    refuse_url(operation, path)
    try:
        with (gzip.open if os.fspath(path).lower().endswith(".gz") else open)(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{operation}: {os.fspath(path)} is no whole gzip: {error}") from None
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{operation}: {os.fspath(path)} is larger than the limit of 64 MiB")
    try:
        return json.loads(data)  # from bytes, it knows a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        cause = "it is empty" if not data.strip() else error
        if data.lstrip().startswith(b"<"):
            cause = "it is HTML; pass the .json file"
        if data.startswith(b"\x1f\x8b"):
            cause = "it is gzipped; give it a name that ends in .gz"
        raise ValueError(f"{operation}: {os.fspath(path)} is no JSON: {cause}") from None


def save(
    operation: str, path: str | os.PathLike[str], data: Callable[[], Any], page: Callable[[], str]
) -> None:
    refuse_url(operation, path)
    suffix = report_suffix(operation, path)
    text = page() if suffix == ".html" else json.dumps(data(), indent=1) + "\n"
    with replacing(operation, Path(path)) as file:
        file.write(text.encode(errors="backslashreplace"))
