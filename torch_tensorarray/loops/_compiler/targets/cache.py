"""Keeps compiled kernels on disk. Many processes and machines may share the folder."""

import contextlib
import functools
import hashlib
import itertools
import os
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


def _read(path: Path) -> bytes | None:
    """A file starts with the digest of its rest, since loading a damaged one would crash."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        digest, binary = data[:32], data[32:]
        if digest == _digest(binary):
            with contextlib.suppress(OSError):
                path.touch()  # So that it is among the last to be pruned.
            return binary
    return None


def _prune() -> None:
    files = [(path.stat(), path) for path in folder().iterdir()]
    files.sort(key=lambda file: file[0].st_mtime, reverse=True)
    for total, (_, path) in zip(itertools.accumulate(stat.st_size for stat, _ in files), files):
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _write(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):  # The cache only saves time.
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(_digest(binary) + binary)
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
