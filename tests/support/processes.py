"""Runs a piece of Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def python(*arguments, env=None, cwd=None, check=True, timeout=300):
    """The finished process. `env` adds to this process's variables."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_code(code, **keywords):
    """What `code` prints."""
    return python("-c", textwrap.dedent(code), **keywords).stdout


def path_with(*folders):
    """A `PYTHONPATH` that starts with `folders`, and reaches `support`."""
    paths = [*folders, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(path) for path in paths if path)
