"""Keeps compiled kernels on disk. Many processes and machines may share the folder."""

import contextlib
import functools
import hashlib
import itertools
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...._native import loader, recipe

MOST_BYTES = 2**28
_WRITES_BETWEEN_PRUNINGS = 100
_writes = itertools.count()


def folder() -> Path:
    return loader.cache_folder() / "kernels"


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@functools.cache
def _headers() -> list[str]:
    """All that generated source includes."""
    sources = loader.sources()
    paths = [sources / "loop" / "runtime.h", *sorted((sources / recipe.PRELUDE).iterdir())]
    return [_digest(path.read_bytes()).hex() for path in paths]


def _is_trusted(file: os.stat_result) -> bool:
    """Its code will run, so it must be beyond the reach of anyone who could not change ours."""
    owners = os.geteuid(), 0, loader.sources().stat().st_uid
    return file.st_uid in owners and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _seal(path: Path, binary: bytes) -> bytes:
    """A file starts with this, since loading a damaged or a renamed one would crash."""
    return _digest(path.name.encode() + binary)


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        seal, binary = file.read(32), file.read()
        if _is_trusted(os.fstat(file.fileno())) and seal == _seal(path, binary):
            with contextlib.suppress(OSError):
                path.touch()  # So that it is among the last to be pruned.
            return binary
    return None


def _prune() -> None:
    files = [(path.stat(), path) for path in folder().iterdir()]
    files.sort(key=lambda file: file[0].st_mtime, reverse=True)
    for total, (_, path) in zip(itertools.accumulate(own.st_size for own, _ in files), files):
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _write(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):  # The cache only saves time.
        folder().mkdir(0o755, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(_seal(path, binary) + binary)
        os.chmod(file.name, 0o644)  # An image may be built by one user, and run by another.
        os.replace(file.name, path)  # No reader sees half a file.
        if next(_writes) % _WRITES_BETWEEN_PRUNINGS == 0:
            _prune()


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """`key` has the source, and all else that the binary depends on, except our headers."""
    path = folder() / _digest(repr((key, _headers())).encode()).hex()
    binary = _read(path)
    if binary is None:
        binary = build()
        _write(path, binary)
    return binary
