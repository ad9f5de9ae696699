"""True GPU timings and meters for PyTorch with no sync, and a pinned-memory prefetcher.

Names load on first use, so that importing this package does not import torch.
"""

from importlib import import_module as _import_module

from . import _old_names as _old_names

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from . import meters, shards, trace
    from ._analysis.compare import compare
    from ._auto.modules import time_modules
    from ._experiments.sweep import sweep
    from ._metrics.registry import (
        Registry,
        add_sink,
        flush,
        gpu_timer,
        load_state_dict,
        meter,
        report,
        reset,
        state_dict,
        step,
    )
    from ._prefetch import prefetch, watch
    from ._publishing import publish
    from ._sinks.writers import ConsoleSink, JsonSink, TensorBoardSink
    from ._values.comparison import Comparison
    from ._values.report import Report

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "ConsoleSink",
    "JsonSink",
    "Registry",
    "Report",
    "TensorBoardSink",
    "add_sink",
    "compare",
    "flush",
    "gpu_timer",
    "load_state_dict",
    "meter",
    "meters",
    "prefetch",
    "publish",
    "report",
    "reset",
    "shards",
    "state_dict",
    "step",
    "sweep",
    "time_modules",
    "trace",
    "watch",
]

_SUBMODULES = ("lightning", "meters", "shards", "trace", "transformers")
_HOMES = {
    **dict.fromkeys(["ConsoleSink", "JsonSink", "TensorBoardSink"], "_sinks.writers"),
    **dict.fromkeys(["prefetch", "watch"], "_prefetch"),
    "time_modules": "_auto.modules",
    "publish": "_publishing",
    "Report": "_values.report",
    "Comparison": "_values.comparison",
    "compare": "_analysis.compare",
    "sweep": "_experiments.sweep",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module 'torchpace' has no attribute {name!r}")
        home = _HOMES.get(name, "_metrics.registry")
        if home in ("_metrics.registry", "_experiments.sweep", "_publishing", "_auto.modules"):
            # `torchpace run` starts as torch's import ends, and must find no module half loaded.
            _import_module("torch")
        value = globals()[name] = getattr(_import_module(f".{home}", __name__), name)
        return value


del TYPE_CHECKING


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
