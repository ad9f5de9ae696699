"""The private parts of torch's profiler that we use, each with what happens when it is missing."""

import functools
import gzip
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any


def exported(operation: str, profile: Any) -> Path:
    """The profile's current cycle as a file, which lives as long as that cycle's results.

    Without `kineto_results` a profile is refused, and its exported file still works.
    """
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
    if cycle is not results.kineto_results:
        return type(results).export_chrome_trace(results, to, *args, **kwargs)
    with (
        path.open("rb") as trace,
        (gzip.open if str(to).endswith(".gz") else open)(to, "wb") as out,
    ):
        return shutil.copyfileobj(trace, out)


def _remove(folder: str | Path, pid: int) -> None:
    if os.getpid() == pid:  # not from a forked worker
        shutil.rmtree(folder, ignore_errors=True)
