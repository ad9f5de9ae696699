"""A sample as the members of a tar file: JSON for its structure, and one for each large leaf."""

import io
import json
import math
import re
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._util.warn import warn

MAX_DEPTH = 64
MAX_SAMPLE_BYTES = (1 << 31) - (1 << 20)
_LONGEST_INLINE_TEXT = 1024
_COMPRESSED = {
    b"\xff\xd8\xff": "jpg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"fLaC": "flac",
    b"OggS": "ogg",
    b"ID3": "mp3",
}
_SAME_SIZE = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}

Compress = bool | Mapping[str, bool]
Path = tuple[Any, ...]


_told: "weakref.WeakSet[type]" = weakref.WeakSet()


def _as_its_base(value: Any) -> Any:
    """None unless it is a tensor, a mapping or a sequence by subclass."""
    if isinstance(value, torch.Tensor):
        holds_its_data = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return value.as_subclass(torch.Tensor) if holds_its_data else None
    if isinstance(value, Mapping):
        return dict(value)
    return next((base(value) for base in (tuple, list) if isinstance(value, base)), None)


class _Encoder:
    def __init__(self, sample: int, compress: Compress) -> None:
        self.members: dict[str, tuple[bytes, bool]] = {}
        self._sample = sample
        self._compress = compress

    def problem(self, path: Path, text: str) -> str:
        field = f", field {'.'.join(map(str, path[:8]))!r}" if path else ""
        return f"pack: sample {self._sample}{field}: {text}"

    def _member(self, path: Path, extension: str, data: bytes, compress: bool = True) -> str:
        field = ".".join(map(str, path))
        if isinstance(self._compress, Mapping):
            compress = self._compress.get(field, compress)
        stem = re.sub(r"[^a-z0-9_-]", "_", field.lower())[:60] or "value"
        name = f"{stem}.{extension}"
        while name in self.members:
            name = f"{(stem := f'{stem[:60]}-{len(self.members)}')}.{extension}"
        self.members[name] = data, compress and self._compress is not False
        return name

    def _array(self, array: Any, path: Path, tag: dict[str, Any]) -> dict[str, Any]:
        if array.dtype.hasobject:
            raise TypeError(self.problem(path, "an array of objects needs pickle; make it a list"))
        is_simple = array.dtype.kind in "biuf" and array.itemsize <= 8 and array.dtype.isnative
        if array.ndim == 0 and is_simple and math.isfinite(array):
            return {**tag, "type": array.dtype.str, "value": array.item()}
        buffer = io.BytesIO()
        np.lib.format.write_array(buffer, array, allow_pickle=False)
        return {**tag, "member": self._member(path, "npy", buffer.getvalue())}

    def _tensor(self, tensor: torch.Tensor, path: Path) -> dict[str, Any]:
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_meta
        ):
            raise TypeError(self.problem(path, "only dense tensors can be packed; store its parts"))
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        tag = {"$": "tensor"}
        try:
            array = tensor.numpy()
        except TypeError:  # NumPy has no such dtype, as with bfloat16
            tag["dtype"] = str(tensor.dtype).removeprefix("torch.")
            array = tensor.view(_SAME_SIZE[tensor.element_size()]).numpy()
        return self._array(array, path, tag)

    def _mapping(self, value: dict[Any, Any], path: Path) -> dict[str, Any]:
        if type(value) is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        items = [[self.encode(k, (*path, k)), self.encode(v, (*path, k))] for k, v in value.items()]
        return {"$": type(value).__name__, "items": items}

    def encode(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if len(path) > MAX_DEPTH:
            raise ValueError(self.problem(path, f"it nests more than {MAX_DEPTH} deep; flatten it"))
        if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
            return value
        if kind is str:
            if len(value) <= _LONGEST_INLINE_TEXT:
                return value
            text = value.encode(errors="surrogatepass")
            return {"$": "str", "member": self._member(path, "txt", text)}
        if kind in (float, complex):
            return {"$": kind.__name__, "text": repr(value)}
        if kind in (bytes, bytearray):
            known = next((e for magic, e in _COMPRESSED.items() if value.startswith(magic)), None)
            member = self._member(path, known or "bin", bytes(value), compress=known is None)
            return {"$": kind.__name__, "member": member}
        if kind is torch.Tensor:
            return self._tensor(value, path)
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            tag = "scalar" if isinstance(value, np.generic) else "array"
            return self._array(np.asarray(value), path, {"$": tag})
        if kind in (dict, OrderedDict):
            return self._mapping(value, path)
        fields = getattr(value, "_fields", None) if isinstance(value, tuple) else None
        if kind in (list, tuple) or fields is not None:
            names = fields or range(len(value))
            items = [self.encode(item, (*path, n)) for n, item in zip(names, value, strict=True)]
            if fields is not None:
                origin = {"module": kind.__module__, "name": kind.__name__, "fields": fields}
                return {"$": "namedtuple", **origin, "items": items}
            return items if kind is list else {"$": "tuple", "items": items}
        if (plain := _as_its_base(value)) is not None:
            words = f"a {kind.__name__} will be read back as a plain {type(plain).__name__}"
            if kind not in _told:
                _told.add(kind)
                warn(self.problem(path, words))
            return self.encode(plain, path)
        fix = "a tensor, an array, bytes, a string, a number, or a dict, list or tuple of those"
        if kind.__module__.startswith("PIL."):
            fix = "the image file's bytes, and decode them in ShardDataset's transform"
        raise TypeError(self.problem(path, f"a {kind.__name__} cannot be packed; return {fix}"))


def members_of(sample: Any, number: int, compress: Compress) -> list[tuple[str, bytes, bool]]:
    """Each member's field, bytes, and whether to try gzip on it."""
    encoder = _Encoder(number, compress)
    structure = json.dumps(encoder.encode(sample, ()), separators=(",", ":")).encode()
    members = [("json", structure, compress is not False and len(structure) > 4096)]
    members += [(name, *member) for name, member in encoder.members.items()]
    if sum(len(data) + 1024 for _, data, _ in members) > MAX_SAMPLE_BYTES:
        raise ValueError(encoder.problem((), "it is larger than the limit of 2 GiB; split it"))
    return members
