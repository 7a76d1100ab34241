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
from xkern.testing import Target, _check_recurrences
from xkern.testing._scan_problems import Case
from xkern_cupy_rawkernel._planners import scan_tiles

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
]


@contextlib.contextmanager
def relayed(lanes, parts):
    """Let `parts` blocks take turns, however small the problem. With no parts, none do."""

    def relay(problem, run, tiling, blocks):
        blocks = min(blocks, parts * -(-problem.channels // lanes))
        return scan_tiles.in_turns(problem, run, lanes, tiling.slack, blocks) if parts else None

    _dispatch._runners.clear()
    try:
        with mock.patch.object(scan_tiles, "relay", relay):
            yield
    finally:
        _dispatch._runners.clear()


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
        dataclasses.replace(case, dtype="float16").verify(target)


def test_aligned_gradients(target):
    Case((3, 1000), 1, regime="long memory").verify(target, backward=True)


def test_blocks_that_take_turns(target):
    with relayed(32, 3):
        for case in TRANSPOSED:
            case.verify(target)
        dataclasses.replace(TRANSPOSED[0], shape=(2501, 5)).verify(target)
        Case((700, 3), 0, "log", 2, regime="long memory").verify(target, backward=True)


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
