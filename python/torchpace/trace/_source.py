"""Opens a trace, given as a path or as a live profile."""

import contextlib
import functools
import os
import reprlib
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


def _exported(operation: str, profile: Any) -> Path:
    """The profile's current cycle as a file, which lives as long as that cycle's results."""
    results = profile.profiler
    if results is None or getattr(results, "kineto_results", None) is None:
        raise ValueError(
            f"{operation}: the profile has no results yet; call this after its `with` block, or "
            "from on_trace_ready"
        )
    path: Any
    cycle, path = getattr(results, "_torchpace_export", (None, None))
    if cycle is not results.kineto_results:  # with acc_events=True, one object serves every cycle
        if path is not None:
            _remove(path.parent, os.getpid())
        folder = tempfile.mkdtemp(prefix="torchpace-")
        weakref.finalize(results, _remove, folder, os.getpid())
        path = Path(folder, "trace.json")
        try:
            profile.export_chrome_trace(str(path))
        except RuntimeError as error:
            raise ValueError(
                f"{operation}: the profile could not be exported ({error}); if you have exported "
                "it yourself, pass that file instead"
            ) from error
        if not path.exists():
            raise OSError(f"{operation}: the profiler wrote nothing to {folder}; is the disk full?")
        # PyTorch exports only once, and we have used that up. The user's own export still works.
        results._torchpace_export = results.kineto_results, path
        results.export_chrome_trace = functools.partial(_export_again, weakref.ref(results))
    return Path(path)


def _export_again(reference: Any, to: str, *args: Any, **kwargs: Any) -> Any:
    results = reference()
    cycle, path = results._torchpace_export
    if cycle is results.kineto_results:
        return shutil.copyfile(path, to)
    return type(results).export_chrome_trace(results, to, *args, **kwargs)


def _remove(folder: str | Path, pid: int) -> None:
    if os.getpid() == pid:  # not from a forked worker
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def opened(operation: str, source: Any) -> Iterator[BinaryIO]:
    """Errors from the block get the operation and the file put before them."""
    if hasattr(source, "export_chrome_trace") and hasattr(source, "profiler"):
        path = _exported(operation, source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
    else:
        raise TypeError(
            f"{operation}: expected a path or a torch.profiler.profile, not {reprlib.repr(source)}"
        )
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            fix = "pass each trace in it" if path.is_dir() else "save it to a file first"
            raise ValueError(f"this is no regular file; {fix}")
        with path.open("rb") as file:
            yield file
    except ValueError as error:
        raise ValueError(f"{operation}: {path}: {error}") from None
    except OSError as error:
        raise OSError(
            error.errno, f"{operation}: {error.strerror}", error.filename or str(path)
        ) from None
