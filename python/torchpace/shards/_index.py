"""`index`: existing WebDataset tars, made readable."""

import contextlib
import io
import json
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .. import _shards
from .._util.json_files import MAX_BYTES
from .._util.progress import progress_bar
from ._layout import BLOCK, BLOCK_BYTES, INDEXED, JOURNAL, PACKED, manifest_of, tars_matching
from ._stores import Local, Store, store_at
from ._tars import DECOMPRESS, Sample, samples_in

_OPERATION = "shards.index"
_COMPRESSED = (".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4")


def _tars_in(store: Store, pattern: str) -> dict[str, int]:
    sizes = tars_matching(store, pattern)
    for name in tars_matching(store, pattern.removesuffix(".tar") + ".t*"):
        suffix = next(filter(name.endswith, _COMPRESSED), None)
        if suffix and name.removesuffix(suffix) + ".tar" not in sizes:
            raise ValueError(f"{_OPERATION}: {store}/{name} is compressed, {DECOMPRESS}")
    if not sizes:
        deeper = list(tars_matching(store, f"*/{pattern}")) if "**" not in pattern else []
        fix = f'pass pattern="**/{pattern}" for such as {deeper[0]!r}' if deeper else ""
        raise FileNotFoundError(
            f"{_OPERATION}: {store} has no {pattern}; {fix or 'pass a folder of WebDataset tars'}"
        )
    return sizes


def _refuse_a_pack(store: Store) -> None:
    for name, formats in ((PACKED.manifest, PACKED.format), (JOURNAL, "torchpace.packing")):
        with contextlib.suppress(AttributeError, OSError, RecursionError, ValueError):
            if json.loads(store.read(name, 0, MAX_BYTES)).get("format") == formats:
                break
    else:
        return
    raise FileExistsError(
        f"{_OPERATION}: pack() wrote {store}, so it needs no index; pass it to ShardDataset, or "
        "pass another folder as into="
    )


def _record_of(sample: Sample) -> bytes:
    """The native reader has a parser of its own, which must find what tarfile found."""
    record = struct.pack("<II", len(sample.tar), zlib.crc32(sample.tar))
    with contextlib.suppress(ValueError):
        files = _shards.take(_shards.unpack(record, sample.tar, len(sample.tar), False), 0)
        if {name: len(data) for name, data in files.items()} == dict(sample.files):
            return record
    raise ValueError(
        f"{sample.files[-1][0]!r} or a file before it is sparse or has an unusual header; "
        "unpack the tar, and write it again with `tar --sort=name`"
    )


def _blocks_of(
    store: Store, name: str, shard: int, records: BinaryIO, advance: Callable[[int], object]
) -> Any:
    rows: list[list[int]] = []
    offset = 0
    try:
        for sample in samples_in(store, name, advance):
            records.write(_record_of(sample))
            if not rows or offset - rows[-1][2] >= BLOCK_BYTES:
                rows.append([shard, 0, offset, 0, 0])
            _, count, begin, size, unpacked = rows[-1]
            offset += len(sample.tar)
            rows[-1] = [shard, count + 1, begin, size + len(sample.tar), unpacked + sample.unpacked]
    except ValueError as error:
        raise ValueError(f"{_OPERATION}: {store}/{name}: {error}") from None
    return np.array(list(map(tuple, rows)), BLOCK)


def index(
    folder: str | os.PathLike[str],
    *,
    pattern: str = "*.tar",
    into: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> int:
    """Makes a folder or URL of WebDataset tars readable. Returns the number of samples.

    It reads each tar once and changes none. It writes two files, replacing an earlier index.

    pattern: which files to take, as for `glob`.
    into: where to write, if not beside the tars. Give that place to ShardDataset.
    storage_options: for fsspec, such as an endpoint and keys.
    """
    if not isinstance(pattern, str) or not pattern or Path(pattern).is_absolute():
        raise ValueError(f'{_OPERATION}: pattern must be like "train-*.tar", not {pattern!r}')
    tars = store_at(_OPERATION, folder, storage_options)
    target = tars if into is None else store_at(_OPERATION, into, storage_options)
    sizes = _tars_in(tars, pattern)
    _refuse_a_pack(target)
    if isinstance(target, Local):  # before hours of reading
        target.check_writable()
    shards, tables = [], []
    with tempfile.TemporaryFile() as records, tempfile.TemporaryFile() as whole:
        with progress_bar("index", sum(sizes.values()), "B", progress) as advance:
            for number, (name, size) in enumerate(sizes.items()):
                tables.append(blocks := _blocks_of(tars, name, number, records, advance))
                shards.append({"name": name, "samples": int(blocks["count"].sum()), "bytes": size})
        if not (samples := sum(int(blocks["count"].sum()) for blocks in tables)):
            raise ValueError(
                f"{_OPERATION}: the tars in {tars} hold no samples; name their files KEY.EXTENSION"
            )
        whole.write(table := b"".join(blocks.tobytes() for blocks in tables))
        records.seek(0)
        shutil.copyfileobj(records, whole)
        target.write(INDEXED.index, whole)
    more = {"pattern": pattern, "tars": None if into is None else str(tars)}
    target.write(INDEXED.manifest, io.BytesIO(manifest_of(INDEXED, shards, table, **more)))
    return samples
