"""Running test code under Numba's CUDA simulator, which must be chosen before Numba is imported."""

import inspect

import pytest

from support.processes import path_with, python

# The simulator's scheduler spins while it holds the GIL, so it is made to sleep in each round,
# where it builds the set of live threads.
_MAIN = """
import ast, runpy, sys, time
from numba.cuda.simulator import kernel
kernel.set = lambda *items: time.sleep(1e-3) or set(*items)
runpy.run_path(sys.argv[1])[sys.argv[2]](*ast.literal_eval(sys.argv[3]))
"""


def run_simulated(function, *arguments, timeout=500):
    """Call a module-level function, with literal arguments, in a process that simulates CUDA.

    There, `backend="numba-cuda"` takes NumPy arrays and runs the real planners and kernels.
    """
    pytest.importorskip("numba_cuda._version")
    call = inspect.getfile(function), function.__name__, repr(arguments)
    variables = {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": path_with()}
    python("-c", _MAIN, *call, env=variables, timeout=timeout)
