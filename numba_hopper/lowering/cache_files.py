"""The files of the disk cache: checksummed, written atomically, and evicted in LRU order.

An entry is a SHA-256 checksum of its key and payload, followed by the payload. Payloads are pickles and GPU
code, so an entry is read only if its owner is trusted and nobody else can write to it.
"""

import contextlib
import hashlib
import os
import re
import stat
import uuid
from pathlib import Path

MAX_DIRECTORY_BYTES = 2**30

_CHECKSUM_BYTES = 32
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{32})?")  # with the suffix, a partial write


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_trusted(status: os.stat_result, directory: Path) -> bool:
    """Whether only this user, root or the directory's owner can have written the file with this `status`.

    The owner of a directory under a world-writable one, such as /tmp, is not trusted: anyone can create it.
    """
    if os.name != "posix":
        return True
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    return status.st_uid in (os.geteuid(), 0) or (
        status.st_uid == directory.stat().st_uid
        and not any(parent.stat().st_mode & stat.S_IWOTH for parent in directory.resolve().parents)
    )


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the payload under `key`, or None if its file is missing, unreadable, corrupt or untrusted."""
    path = directory / f"{key}.kernel"
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno()), directory):
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(key, payload):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves hits
        os.utime(path)
    return payload


def write_entry(directory: Path, key: str, payload: bytes) -> None:
    """Store `payload` under `key`, a SHA-256 hex digest. Do nothing if the directory is not writable."""
    partial_path = directory / f"{key}.kernel.{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        try:
            with open(partial_path, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
                file.write(_compute_checksum(key, payload) + payload)
            partial_path.replace(directory / f"{key}.kernel")
        finally:
            partial_path.unlink(missing_ok=True)
        _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond `MAX_DIRECTORY_BYTES`. Other files are left alone."""
    entries = []
    for path in directory.iterdir():
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another process may have evicted it
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_DIRECTORY_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
