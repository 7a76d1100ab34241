"""`python -m xkern info` and `python -m xkern check NAME`."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Sequence

import xkern
from xkern._interop.streams import device_names
from xkern._options import usable_cores

_LIBRARIES = (
    "numpy",
    "scipy",
    "numba",
    "array-api-compat",
    "torch",
    "jax",
    "dask",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "numba-cuda",
)


def _info() -> int:
    print(f"xkern {xkern.__version__} on Python {platform.python_version()}, {platform.platform()}")
    print("\nlibraries")
    for name in _LIBRARIES:
        try:
            print(f"  {name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    print(f"\ndevices\n  cpu: {usable_cores()} cores")
    for ordinal, name in enumerate(device_names()):
        print(f"  cuda:{ordinal}: {name}")
    print("\nbackends")
    for status in xkern.list_backends():
        state = "available" if status.available else f"unavailable: {status.reason}"
        print(f"  {status.name}: {state}")
    return 0


def _check(backend: str, examples: int) -> int:
    if importlib.util.find_spec("hypothesis") is None:
        sys.exit("the conformance suite needs Hypothesis; install xkern's `testing` extra")
    from xkern import testing

    try:
        targets = testing.targets(backend, examples)
    except xkern.BackendError as error:
        sys.exit(str(error))
    checks = testing.checks(backend)
    if not targets:
        sys.exit(f"nothing was checked: no library whose arrays {backend!r} takes is usable here")
    if not checks:
        sys.exit(f"nothing was checked: {backend!r} offers no primitives that the suite covers")
    passed = failed = 0
    for target in targets:
        for name, check in checks.items():
            try:
                check(target)
            except Exception as error:
                failed += 1
                notes = "\n".join(getattr(error, "__notes__", ()))
                print(
                    f"FAILED {target} {name}: {type(error).__name__}: {error}\n{notes}", flush=True
                )
            else:
                passed += 1
                print(f"passed {target} {name}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m xkern")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices and backends")
    check = commands.add_parser("check", help="run the conformance suite on a backend")
    check.add_argument("name", help="the backend's name")
    check.add_argument("--examples", type=int, default=50, help="drawn inputs for each property")
    parsed = parser.parse_args(arguments)
    return _info() if parsed.command == "info" else _check(parsed.name, parsed.examples)


if __name__ == "__main__":
    sys.exit(_main())
