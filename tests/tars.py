"""Tars as others write them."""

import io
import tarfile


def write_tar(path, files, mode="w", **options):
    """`files` maps names to bytes, or to the attributes of an entry that is no file."""
    with tarfile.open(path, mode, **options) as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            entry = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                entry.size, entry.mtime = len(content), 1.5
                tar.addfile(entry, io.BytesIO(content))
            else:
                tar.addfile(_with(entry, content))
    return path


def _with(entry, attributes):
    for name, value in attributes.items():
        setattr(entry, name, value)
    return entry
