"""A hash of this package's source as imported. The package imports this module before any other."""

import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path


def _stat_sources(directory: str) -> Iterator[tuple[str, int, int, int]]:
    """Yield the path, inode, size and modification time of each Python file under `directory`."""
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.endswith(".py") and entry.is_file():
            status = entry.stat()
            yield entry.path, status.st_ino, status.st_size, status.st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stat_sources(entry.path)


_PACKAGE_DIRECTORY = os.path.dirname(__file__)
_STATUS_AT_IMPORT = list(_stat_sources(_PACKAGE_DIRECTORY)) if os.path.isdir(_PACKAGE_DIRECTORY) else []


@functools.cache
def _hash_sources() -> str:
    digest = hashlib.sha256()
    for path, _, size, _ in _STATUS_AT_IMPORT:
        digest.update(f"{path.removeprefix(_PACKAGE_DIRECTORY)}:{size}:".encode() + Path(path).read_bytes())
    return digest.hexdigest()


def get_source_digest() -> str | None:
    """Return the hash, or None if a source file was edited, replaced or removed after the import."""
    try:
        digest = _hash_sources()
        return digest if list(_stat_sources(_PACKAGE_DIRECTORY)) == _STATUS_AT_IMPORT else None
    except OSError:
        return None
