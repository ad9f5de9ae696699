"""Times each transform of a dataset's `Compose`s. No transform is wrapped or replaced.

A `Compose` loops over its list `transforms`. For the length of a fetch, a view of that list takes
its place, which notes when the loop moves on.
"""

import copy
import functools
import gc
import inspect
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import wrapt

from ..._analysis.loader.stages import CONTAINER, name_of_function
from ..._runtime import torch_compat
from ..._runtime.core import native
from ..._util.warn import harmless

_hook = harmless("transforms are not timed exactly")
_LIST = "transforms"
_MOST_OBJECTS, _WIDEST, _DEEPEST = 1000, 100, 10
_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__")
_HOLD_NONE = (type, types.ModuleType, types.CodeType, torch.Tensor, str, bytes, int, float)


def _held_by(thing: Any) -> list[Any]:
    """It runs none of the user's code."""
    kind = type(thing)
    if kind is types.FunctionType:
        names = thing.__code__.co_names
        return [*(thing.__closure__ or ()), *filter(callable, map(thing.__globals__.get, names))]
    for container in list, tuple, dict, set, frozenset, deque:
        if issubclass(kind, container) and container.__len__(thing) > _WIDEST:
            return []
    methods = [inspect.getattr_static(kind, name, None) for name in _FETCHING]
    return gc.get_referents(thing)[:_WIDEST] + [m for m in methods if type(m) is types.FunctionType]


def _find(roots: tuple[Any, ...]) -> list[dict[str, Any]]:
    """The attributes of each `Compose` that is near. Looks at the stack find the others."""
    waiting, found = deque((root, 0) for root in roots), []
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        thing, depth = waiting.popleft()
        if id(thing) in seen or issubclass(type(thing), _HOLD_NONE):
            continue
        seen.add(id(thing))
        if CONTAINER.search(type(thing).__name__) and type(thing).__dictoffset__:
            found.append(vars(thing))
        if depth < _DEEPEST and not torch_compat.is_compiled(thing):
            waiting += [(held, depth + 1) for held in _held_by(thing)]
    return [attributes for attributes in found if _LIST in attributes]


def _name_of(transform: Any) -> str:
    if type(transform).__name__ == "Lambda":
        transform = getattr(transform, "lambd", transform)
    if isinstance(transform, functools.partial):
        transform = transform.func
    name = type(transform).__name__
    if isinstance(transform, types.FunctionType | types.MethodType):
        code = getattr(transform, "__code__", None)
        name = (
            name_of_function(transform.__name__, code.co_filename, code.co_firstlineno)
            if code
            else name
        )
    elif isinstance(transform, types.BuiltinFunctionType | type):
        name = transform.__name__
    return name.encode(errors="backslashreplace").decode()


class _View(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, transforms: Any) -> None:
        super().__init__(transforms)
        self._self_names = {id(each): _name_of(each) for each in transforms}

    def __iter__(self) -> Iterator[Any]:
        return _timed(self.__wrapped__, self._self_names)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.__wrapped__), (list(self.__wrapped__),)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)


def _timed(transforms: Any, names: dict[int, str]) -> Iterator[Any]:
    enter = native.enter_stage
    try:
        for transform in transforms:
            enter(names, names.get(id(transform)) or type(transform).__name__)
            yield transform
    finally:
        native.exit_stage(names)


class Composes:
    def __init__(self, *roots: Any) -> None:
        self.owners = _find(roots)

    @_hook
    def begin(self) -> None:
        for attributes in self.owners:
            if type(transforms := attributes.get(_LIST)) in (list, tuple):
                attributes[_LIST] = _View(transforms)

    @_hook
    def end(self) -> None:
        for attributes in self.owners:
            if type(view := attributes.get(_LIST)) is _View:
                attributes[_LIST] = view.__wrapped__
