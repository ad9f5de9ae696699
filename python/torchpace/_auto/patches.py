"""Puts our wrappers in the place of others' functions, and takes them out again."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._runtime import process, torch_compat
from .._util.warn import harmless

Wrap = Callable[[Any], Any]


class Patches:
    _waiting: "Patches | None" = None  # for modules that have yet to be imported

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._later: dict[str, list[tuple[str, Wrap]]] = {}

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def add(self, owner: Any, name: str, wrap: Wrap, *aliases: Any) -> None:
        """The aliases are other owners of the same function."""
        original = getattr(owner, name)
        patched = functools.wraps(original)(wrap(original))
        torch_compat.never_compile(patched)

        def put(old: Any, new: Any) -> None:
            for each in owner, *aliases:
                if getattr(each, name, None) is old:  # else ours stays, and passes calls on
                    setattr(each, name, new)
            if owner is torch.nn.Module:
                torch_compat.keep_module_shortcut(old, new)

        self._undo.append(lambda: put(patched, original))
        put(original, patched)

    def add_once_imported(self, module: str, path: str, wrap: Wrap) -> None:
        """`path` is a function's name in the module, or "Class.method". It may be missing."""
        Patches._waiting = self
        self._later.setdefault(module, []).append((path, wrap))
        if module in sys.modules:
            self._add_for(module)
        else:
            _wait_for(module)

    @harmless("a library's calls are not seen")
    def _add_for(self, module: str) -> None:
        package = sys.modules.get(module.rpartition(".")[0])
        for path, wrap in self._later.pop(module, ()):
            cls, _, name = path.rpartition(".")
            owner = vars(sys.modules[module]).get(cls) if cls else sys.modules[module]
            if hasattr(owner, name):
                self.add(owner, name, wrap, *[package] * (not cls))

    def remove(self) -> None:
        self._later.clear()
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


@functools.cache  # an import hook cannot be taken back
def _wait_for(module: str) -> None:
    process.when_imported(module, lambda: Patches._waiting and Patches._waiting._add_for(module))
