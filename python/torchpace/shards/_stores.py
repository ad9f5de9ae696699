"""A folder of shards: local, or behind a URL."""

import contextlib
import os
import random
import re
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from .._util import checks
from .._util.files import replacing

_T = TypeVar("_T")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 30.0
PATIENT, BRIEF = 14, 6  # attempts: about two minutes in an epoch, and seconds before one


class Local:
    def __init__(self, folder: Path) -> None:
        self.root = folder

    def __str__(self) -> str:
        return str(self.root)

    def read(self, name: str, begin: int, end: int, attempts: int = BRIEF) -> bytes:
        with (self.root / name).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            return file.read(min(end, size) - file.seek(min(begin, size)))

    def stamp(self, name: str) -> str:
        return str((self.root / name).stat().st_mtime_ns)

    def sizes(self, pattern: str) -> dict[str, int]:
        paths = (path for path in self.root.glob(pattern) if not path.is_dir())
        return {str(path.relative_to(self.root)): path.stat().st_size for path in paths}

    def check_writable(self) -> None:
        existing = next(part for part in (self.root, *self.root.parents) if part.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise PermissionError(
                f"shards.index: cannot write to {self}; pass another folder as into="
            )

    def write(self, name: str, source: BinaryIO) -> None:
        source.seek(0)
        with replacing("shards.index", self.root / name) as file:
            shutil.copyfileobj(source, file)


class Remote:
    def __init__(self, operation: str, url: str, options: Mapping[str, Any]) -> None:
        self.root = url.rstrip("/")
        self._operation = operation
        self._options = dict(options)
        self._clients: dict[int, tuple[Any, str]] = {}  # by process: one does not survive a fork
        self._client()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}

    def __str__(self) -> str:
        return re.sub(r"://[^/]*:[^/]*@", "://", self.root)  # without a password

    def _client(self) -> tuple[Any, str]:
        """The file system, and this folder's path in it."""
        if os.getpid() not in self._clients:
            try:
                from fsspec.core import url_to_fs

                found = url_to_fs(self.root, **{**self._options, "skip_instance_cache": True})
            except ImportError as error:
                raise ImportError(
                    f"{self._operation}: {self} needs fsspec and its driver: pip install "
                    f'"torchpace[remote]" for S3 and HTTP ({error})'
                ) from None
            except ValueError as error:
                raise ValueError(f"{self._operation}: {self}: {error}; check the URL") from None
            self._clients.setdefault(os.getpid(), found)
        return self._clients[os.getpid()]

    def _trying(self, name: str, attempts: int, request: Callable[[Any, str], _T]) -> _T:
        system, folder = self._client()
        attempt = 0
        while True:
            try:
                return request(system, f"{folder}/{name}")
            except FileNotFoundError:
                raise FileNotFoundError(f"{self._operation}: there is no {self}/{name}") from None
            except Exception as error:  # each driver has errors of its own
                where, cause = f"{self._operation}: {self}/{name}", repr(error)
                if isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403):
                    raise PermissionError(
                        f"{where} was refused: {error}; check the credentials and storage_options"
                    ) from None
                if (attempt := attempt + 1) == attempts:
                    raise ConnectionError(
                        f"{where} failed {attempts} times, at last with {cause}; check the "
                        "network and storage_options"
                    ) from error
            pause = min(_FIRST_PAUSE_S * 2 ** (attempt - 1), _LONGEST_PAUSE_S)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))

    def read(self, name: str, begin: int, end: int, attempts: int = BRIEF) -> bytes:
        """As much of the range as the file has."""

        def request(system: Any, path: str) -> bytes:
            try:
                return cast(bytes, system.cat_file(path, start=begin, end=end))
            except Exception:
                with contextlib.suppress(Exception):  # a range that lies past the end is an error
                    if system.size(path) <= begin:
                        return b""
                raise

        data = self._trying(name, attempts, request) if begin < end else b""
        if len(data) > end - begin:
            raise OSError(
                f"{self._operation}: {self}/{name} came whole, though a part was asked for; use "
                "a server that serves ranges"
            )
        return data

    def stamp(self, name: str) -> str:
        """It changes when the file does."""
        return self._trying(
            name, BRIEF, lambda system, path: repr(sorted(system.info(path).items()))
        )

    def sizes(self, pattern: str) -> dict[str, int]:
        found = self._trying(pattern, BRIEF, lambda system, path: system.glob(path, detail=True))
        return {
            path.removeprefix(self._client()[1] + "/"): about["size"] or 0
            for path, about in found.items()
            if about["type"] != "directory"
        }

    def write(self, name: str, source: BinaryIO) -> None:
        def request(system: Any, path: str) -> None:
            source.seek(0)
            with system.open(path, "wb") as file:
                shutil.copyfileobj(source, file)

        self._trying(name, BRIEF, request)


Store = Local | Remote


def store_at(operation: str, folder: Any, options: Mapping[str, Any] | None) -> Store:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{operation}: expected a folder's path or URL, and got {folder!r}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{operation}: storage_options must be a dict, not a {type(options)}")
    if "://" in str(folder):
        return Remote(operation, str(folder), options or {})
    checks.refuse_url(operation, folder, ", or a URL as a string")
    return Local(Path(folder).expanduser().absolute())
