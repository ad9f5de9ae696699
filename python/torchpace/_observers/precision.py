"""Notes the dtype of the latest autocast region. Between steps, nothing else shows that one ran."""

import functools

import torch

from .._runtime import torch_compat

_DEVICES = ("cuda", "cpu")


class Autocasts:
    """Those since it was made."""

    _count = 0
    _latest: torch.dtype | None = None

    def __init__(self) -> None:
        _install()
        self._count_before = Autocasts._count

    def dtype(self) -> torch.dtype | None:
        return Autocasts._latest if Autocasts._count > self._count_before else None


def _note() -> None:
    for device in _DEVICES:
        if torch.is_autocast_enabled(device):
            Autocasts._latest = torch.get_autocast_dtype(device)
            Autocasts._count += 1
            return


@functools.cache
def _install() -> None:
    torch_compat.as_autocast_ends(_note)
