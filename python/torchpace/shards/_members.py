"""Members as bytes of a tar. A field keeps the name that it had in the first sample."""

import gzip
import itertools
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

from ._layout import key_of

_TRIAL_BYTES = 8 << 10
_MOST_FIELDS = 10_000  # that are remembered: a dict's keys may differ in every sample


class Member(NamedTuple):
    stem: str  # empty for the structure
    extension: str
    data: bytes
    gzip: bool | None  # None: if that helps
    gzipped_from: int | None = None  # this many bytes, if `data` is gzipped


def compressed(member: Member) -> Member:
    """Gzipped if that saves a tenth. A large member is first tried on a piece of its middle."""
    data, is_small = member.data, len(member.data) <= tarfile.BLOCKSIZE
    if member.gzip is False:
        return member
    piece = memoryview(data)[len(data) // 2 :][: _TRIAL_BYTES * (len(data) > 4 * _TRIAL_BYTES)]
    if not is_small and not (piece and len(zlib.compress(piece, 5)) > 0.97 * len(piece)):
        packed = gzip.compress(data, 5, mtime=0)
        if len(packed) <= 0.9 * len(data):
            return member._replace(data=packed, gzip=True, gzipped_from=len(data))
    return member._replace(gzip=member.gzip or is_small)  # a small one tells nothing of the next


class Names:
    def __init__(self, first_shard: Path | None) -> None:
        """A pack that resumes learns them from its first shard."""
        self._known: dict[tuple[str, bool], tuple[str, bool]] = {}
        if first_shard:
            with tarfile.open(first_shard, "r:") as tar:
                for found in itertools.islice(tar, _MOST_FIELDS):
                    *stem, extension = found.name.removesuffix(".gz").split(".")[1:]
                    self._settle(Member("".join(stem), extension, b"", found.name.endswith(".gz")))

    def _settle(self, member: Member) -> tuple[str, bool]:
        field, own = (member.stem, member.extension == "npy"), (member.extension, bool(member.gzip))
        known = self._known
        return known.setdefault(field, own) if len(known) < _MOST_FIELDS else known.get(field, own)

    def tar_of(self, members: list[Member], position: int) -> tuple[bytes, int]:
        """Also the members' own size. The structure comes first."""
        structure, *leaves = members
        for leaf in leaves:
            if (extension := self._settle(leaf)[0]) != leaf.extension:  # a PNG among JPEGs
                text = _plain(structure)
                for tag in ("bytes", "bytearray"):
                    start = f'{{"$":"{tag}","member":"{leaf.stem}.'
                    old, new = (f'{start}{each}"'.encode() for each in (leaf.extension, extension))
                    text = text.replace(old, new)
                structure = structure._replace(data=text, gzipped_from=None)
        parts, unpacked = [], 0
        for member in (structure, *leaves):
            extension, is_gzipped = self._settle(member)
            unpacked += member.gzipped_from or len(member.data)
            data = member.data if is_gzipped else _plain(member)
            if is_gzipped and not member.gzipped_from:
                data = gzip.compress(data, 0, mtime=0)
            name = key_of(position), member.stem, extension, "gz" * is_gzipped
            header = tarfile.TarInfo(".".join(filter(None, name)))
            header.size = len(data)
            padding = bytes(-len(data) % tarfile.BLOCKSIZE)
            parts += [header.tobuf(tarfile.USTAR_FORMAT), data, padding]
        return b"".join(parts), unpacked


def _plain(member: Member) -> bytes:
    return gzip.decompress(member.data) if member.gzipped_from else member.data
