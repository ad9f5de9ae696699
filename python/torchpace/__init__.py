"""True GPU timings and meters for PyTorch with no sync, and a pinned-memory prefetcher.

Names load on first use, so that importing this package does not import torch.
"""

from importlib import import_module as _import_module

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from . import meters, shards, trace
    from ._compare import compare
    from ._comparison import Comparison
    from ._loader import prefetch, watch
    from ._registry import (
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
    from ._report import Report
    from ._sinks import ConsoleSink, JsonSink, TensorBoardSink
    from ._sweep import sweep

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
    "report",
    "reset",
    "shards",
    "state_dict",
    "step",
    "sweep",
    "trace",
    "watch",
]

_SUBMODULES = ("lightning", "meters", "shards", "trace", "transformers")
_HOMES = {
    "ConsoleSink": "_sinks",
    "JsonSink": "_sinks",
    "TensorBoardSink": "_sinks",
    "Report": "_report",
    "Comparison": "_comparison",
    "compare": "_compare",
    "sweep": "_sweep",
    "prefetch": "_loader",
    "watch": "_loader",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module 'torchpace' has no attribute {name!r}")
        home = _HOMES.get(name, "_registry")
        if home in ("_registry", "_sweep"):
            # `torchpace run` starts as torch's import ends, and must find no module half loaded.
            _import_module("torch")
        value = globals()[name] = getattr(_import_module(f".{home}", __name__), name)
        return value


del TYPE_CHECKING


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
