"""Every kernel that a planner lists in `KERNELS` compiles for each supported architecture."""

import importlib
import itertools
import re

import pytest

import xkern_cupy_rawkernel
from xkern_cupy_rawkernel import _compiler

MODULES = {
    name: importlib.import_module(target.partition(":")[0])
    for name, target in xkern_cupy_rawkernel.backend.planners.items()
}
KERNELS = list(dict.fromkeys(k for m in MODULES.values() for k in getattr(m, "KERNELS", ())))
# Those of one source are compiled together, which spares reading it again.
ENTRIES = {}
for kernel, capability in itertools.product(KERNELS, (75, 80, 90)):
    if kernel.since <= capability <= kernel.until:
        ENTRIES.setdefault((kernel.source, capability), []).append(kernel.entry)


@pytest.mark.cuda_toolchain
@pytest.mark.parametrize(("source", "capability"), ENTRIES)
def test_kernels_compile(source, capability):
    core = pytest.importorskip("cuda.core")
    options = core.ProgramOptions(
        arch=_compiler.architecture(capability),
        std="c++17",
        device_as_default_execution_space=True,
        # Optimising takes two thirds of the time, and the GPU's tests cover it.
        ofast_compile="max",
        include_path=str(_compiler.KERNEL_FOLDER),
    )
    program = core.Program(_compiler.sources(source)[source], "c++", options)
    compiled = program.compile("cubin", name_expressions=ENTRIES[source, capability])
    for entry in ENTRIES[source, capability]:
        assert b".text." + compiled.symbol_mapping[entry] in compiled.code


def test_every_offered_primitive_has_a_planner():
    assert [name for name, module in MODULES.items() if not hasattr(module, "plan")] == []


def test_every_kernel_is_listed():
    pattern = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^{]*?\)\s+)?(\w+)\(")
    defined = {
        name
        for path in _compiler.KERNEL_FOLDER.glob("*.cu*")
        for name in pattern.findall(path.read_text(encoding="utf-8"))
    }
    assert defined <= {kernel.entry.partition("<")[0] for kernel in KERNELS}


def test_every_kernel_that_may_start_early_begins_by_waiting():
    """`_pair_plan.bind_to` launches each kernel that takes a `Window` in that way."""
    pattern = re.compile(r"(\w+)\(const __grid_constant__ Window [^{]*\{\s*([^;]*);")
    texts = (path.read_text(encoding="utf-8") for path in _compiler.KERNEL_FOLDER.glob("*.cu*"))
    waiting = re.compile(r"await_earlier\(\)|const Task task = await_task\(")
    found = (each for text in texts for each in pattern.findall(text))
    waits = {name: bool(waiting.match(first)) for name, first in found}
    late = [f"pair_{name}.cu" for name in ("total", "centre", "weights", "product", "moments")]
    early = (k.entry for k in KERNELS if k.entry.startswith("pair_") and k.source not in late)
    assert waits == {entry.partition("<")[0]: True for entry in early}
    helper = r"Task await_task\([^{]*\{\s*const Task task\([^;]*;\s*await_earlier\(\);"
    assert re.search(helper, _compiler.sources("pair_problem.cuh")["pair_problem.cuh"])


def test_every_source_is_listed():
    sources = {path.name for path in _compiler.KERNEL_FOLDER.glob("*.cu")}
    assert sources <= {kernel.source for kernel in KERNELS}
