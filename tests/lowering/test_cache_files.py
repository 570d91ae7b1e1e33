import os
import random
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.compiler

KEYS = [f"{index:064x}" for index in range(4)]
PAYLOAD = bytes(range(256)) * 4


@pytest.fixture
def cache_files():
    from numba_hopper.lowering import cache_files

    return cache_files


def test_any_corruption_is_a_miss(cache_files, tmp_path):
    cache_files.write_entry(tmp_path, KEYS[0], PAYLOAD)
    assert cache_files.read_entry(tmp_path, KEYS[0]) == PAYLOAD
    (path,) = tmp_path.iterdir()
    original = path.read_bytes()
    for offset in [0, *random.Random(0).sample(range(len(original)), 50)]:
        flipped = original[:offset] + bytes([original[offset] ^ 0x80]) + original[offset + 1 :]
        for corrupt in (original[:offset], flipped, original + b"\0"):
            path.write_bytes(corrupt)
            assert cache_files.read_entry(tmp_path, KEYS[0]) is None


def test_a_renamed_entry_or_a_directory_is_a_miss(cache_files, tmp_path):
    cache_files.write_entry(tmp_path, KEYS[0], PAYLOAD)
    (tmp_path / f"{KEYS[0]}.kernel").rename(tmp_path / f"{KEYS[1]}.kernel")
    (tmp_path / f"{KEYS[2]}.kernel").mkdir()
    cache_files.write_entry(tmp_path, KEYS[2], PAYLOAD)
    assert [cache_files.read_entry(tmp_path, key) for key in KEYS] == [None] * 4
    assert len(list(tmp_path.iterdir())) == 2


def test_eviction_removes_the_least_recently_used_entry_only(cache_files, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_files, "MAX_DIRECTORY_BYTES", 3 * (len(PAYLOAD) + 32))
    (tmp_path / "notes.kernel").write_bytes(PAYLOAD)
    os.utime(tmp_path / "notes.kernel", (0, 0))
    for age, key in enumerate(KEYS[:3]):
        cache_files.write_entry(tmp_path, key, PAYLOAD)
        os.utime(tmp_path / f"{key}.kernel", (age + 1, age + 1))
    cache_files.read_entry(tmp_path, KEYS[0])
    cache_files.write_entry(tmp_path, KEYS[3], PAYLOAD)
    assert {path.stem for path in tmp_path.iterdir()} == {"notes", KEYS[0], KEYS[2], KEYS[3]}


def test_other_users_can_read_but_not_write_whatever_the_umask_allows(cache_files, tmp_path):
    previous_umask = os.umask(0)
    try:
        cache_files.write_entry(tmp_path / "cache", KEYS[0], PAYLOAD)
    finally:
        os.umask(previous_umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))] == [0o755, 0o644]


@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_an_entry_that_others_can_write_is_not_read(cache_files, tmp_path, mode):
    cache_files.write_entry(tmp_path, KEYS[0], PAYLOAD)
    (tmp_path / f"{KEYS[0]}.kernel").chmod(mode)
    assert cache_files.read_entry(tmp_path, KEYS[0]) is None


@pytest.mark.parametrize(
    ("directory_owner", "parent_mode", "expected"),
    [(54321, 0o755, True), (12345, 0o755, False), (54321, 0o1777, False)],
)
def test_another_users_entry_is_trusted_only_in_a_directory_that_is_theirs(
    cache_files, monkeypatch, directory_owner, parent_mode, expected
):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda path: SimpleNamespace(st_uid=directory_owner, st_mode=parent_mode))
        trusted = cache_files._is_trusted(SimpleNamespace(st_uid=54321, st_mode=0o644), Path("/shared/cache"))
    assert trusted == expected


def test_a_read_only_cache_serves_hits_and_ignores_writes(cache_files, tmp_path, monkeypatch):
    def deny(*args, **kwargs):
        raise PermissionError

    cache_files.write_entry(tmp_path, KEYS[0], PAYLOAD)
    with monkeypatch.context() as patch:  # file modes do not restrict root
        patch.setattr(os, "utime", deny)
        patch.setattr(os, "open", deny)
        cache_files.write_entry(tmp_path, KEYS[1], PAYLOAD)
        assert [cache_files.read_entry(tmp_path, key) for key in KEYS[:2]] == [PAYLOAD, None]
