"""The scan kernel's tilings, emulated and on a GPU, which also runs the conformance suite."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cuda_emulator
from support.scans import cut_in_segments
from support.targets import require
from xkern import _dispatch
from xkern.plugin import Device
from xkern.testing import Target, _check_recurrences
from xkern.testing._scan_problems import Case
from xkern_cupy_rawkernel import _scan_tiles as scan_tiles
from xkern_cupy_rawkernel._runtime import gpu_for

CASES = [
    Case((2, 4099), 1),
    Case((5, 77), 1, reverse=True, regime="long memory"),
    Case((3, 50, 37), 1, shared=True, seed=2),
    Case((70, 3), 0, "log", 2, regime="padded"),
    Case((2, 300), 1, "max-plus", dtype="float16", reverse=True, layout="offset"),
    Case((2, 45), 1, "max-times", 4, layout="sliced"),
    Case((200, 9), 0, reverse=True),
    Case((130, 4096), 1),
]
TRANSPOSED = [
    Case((301, 19), 0, layout="transposed", regime="long memory"),
    Case((301, 19), 0, layout="transposed", reverse=True),
    Case((19, 301), 1, layout="transposed", regime="long memory"),
]
LARGE = [
    Case((20_001, 70), 0, layout="transposed", regime="long memory"),
    Case((70, 20_001), 1, layout="transposed", reverse=True, dtype="float64"),
    Case((30, 40_000), 1, reverse=True, regime="long memory"),
    Case((20_000, 20), 0, shared=True, seed=2),
    Case((9000, 20), 0, "max-plus", 2, regime="long memory"),
    Case((600, 2000), 1),
    Case((600, 1200), 1, reverse=True, dtype="float64"),
    Case((300, 4001), 0, layout="transposed"),
]


@contextlib.contextmanager
def relayed(lanes, parts):
    """Let `parts` blocks take turns, however small the problem. With no parts, none do."""

    def relay(problem, tuning, blocks):
        slack = problem.tiling(scan_tiles.THREADS, tuning.run, blocks, 0).slack
        blocks = min(blocks, parts * -(-problem.channels // lanes))
        return scan_tiles.in_turns(problem, tuning.run, lanes, slack, blocks) if parts else None

    _dispatch._runners.clear()
    try:
        with mock.patch.object(scan_tiles, "relay", relay):
            yield
    finally:
        _dispatch._runners.clear()


def many(target, each):
    """Just over `each` channels for every multiprocessor."""
    gpu = gpu_for(Device("cuda")) if target.device == "cuda" else cuda_emulator.HOPPER
    return each * gpu.multiprocessors + 1


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=[pytest.mark.cuda_toolchain, cuda_emulator.needs_emulator]),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def target(request):
    if request.param == "real":
        yield require(Target("cupy-rawkernel", "cupy", "cuda", 10))
        return
    with cuda_emulator.emulating() as backend:
        yield Target(backend, examples=10)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.semiring}-{case.shape}")
def test_single_segments(target, case, backward):
    case.verify(target, backward)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("lanes", "slots"), [(1, 4), (1, 64), (4, 16), (32, 2)])
def test_several_segments(target, lanes, slots, backward):
    with cut_in_segments(lanes, slots), relayed(1, 0):
        for case in CASES[0], CASES[2], CASES[3]:
            case.verify(target, backward)
        dataclasses.replace(CASES[1], shape=(3, 1001)).verify(target, backward)


def test_transposed_operands(target):
    for case in TRANSPOSED:
        # These are enough channels for the widest tiles.
        shape = tuple(n if at == case.axis else many(target, 24) for at, n in enumerate(case.shape))
        dataclasses.replace(case, shape=shape, dtype="float16").verify(target)


def test_aligned_gradients(target):
    for steps in 100, 500, 1000, 2000:
        Case((many(target, 3), steps), 1, regime="long memory").verify(target, backward=True)


def test_blocks_that_take_turns(target):
    with relayed(16, 3):
        for case in TRANSPOSED:
            case.verify(target)
        dataclasses.replace(TRANSPOSED[0], shape=(2501, 5)).verify(target)
        Case((700, 3), 0, "log", 2, regime="long memory").verify(target, backward=True)


@pytest.mark.cuda_toolchain
@cuda_emulator.needs_emulator
@pytest.mark.parametrize(
    ("shape", "turns"), [((3000, 20), True), ((3000, 64), False), ((1000, 20), False)]
)
def test_turns_need_several_blocks_and_many_tiles(shape, turns):
    x = np.ones(shape, np.float32, order="F")
    with cuda_emulator.emulating() as backend:
        text = str(xkern.explain(xkern.linear_scan, x, x, axis=0, backend=backend))
    assert ("in turns" in text) == turns


def test_a_relay_runs_doubtful_sequences_again(target):
    gate = np.full((400, 3), [2, 1, 2], np.float32).T.copy().T
    with relayed(32, 3):
        found = target.call(xkern.linear_scan, gate, 1 - gate, 1, axis=0)
    np.testing.assert_array_equal(found, np.ones(gate.shape))


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", LARGE, ids=lambda case: f"{case.semiring}-{case.shape}")
def test_the_whole_device(case, backward):
    case.verify(require(Target("cupy-rawkernel", "cupy", "cuda", 10)), backward)


@pytest.mark.parametrize("check", ["growing_gates", "shrinking_gates", "infinities"])
def test_sequences_that_are_run_again(target, check):
    getattr(_check_recurrences, f"check_{check}")(target)
    with cut_in_segments(1, 128), relayed(1, 0):
        getattr(_check_recurrences, f"check_{check}")(target)
