"""Machine code kept on disk. Any fault in reading or writing only costs a compilation."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

_COMPILERS = ("numba", "numba-cuda", "numpy", "llvmlite")
_DIGEST_BYTES = 32


def _folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("XKERN_CACHE_DIR") or Path(shared, "xkern"), "numba-cuda")


def _digest_sources() -> bytes:
    """Kernels inline functions from many files, so every file of the backend counts."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.digest()


# Read at import, so that the digest describes the code that this process runs.
_SOURCES = _digest_sources()


@functools.cache
def _toolchain() -> str:
    from cuda.bindings import nvjitlink, nvvm

    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    versions = [importlib.metadata.version(name) for name in _COMPILERS]
    return repr((sys.version, versions, nvvm.version(), nvjitlink.version(), settings))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if the same sources and compilers have built it before."""
    path = _folder() / hashlib.sha256(_SOURCES + (_toolchain() + key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    built = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(built).digest() + built)
        os.replace(file.name, path)
    return built
