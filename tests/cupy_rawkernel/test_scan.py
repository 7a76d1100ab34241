"""The scan kernel's tilings, emulated and on a GPU, which also runs the conformance suite."""

import dataclasses

import pytest

pytest.importorskip("hypothesis")

from support import cuda_emulator
from support.scans import cut_in_segments
from support.targets import require
from xkern.testing import Target, _check_recurrences
from xkern.testing._scan_problems import Case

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
    with cut_in_segments(lanes, slots):
        for case in CASES[0], CASES[2], CASES[3]:
            case.verify(target, backward)
        dataclasses.replace(CASES[1], shape=(3, 1001)).verify(target, backward)


@pytest.mark.parametrize("check", ["growing_gates", "shrinking_gates", "infinities"])
def test_sequences_that_are_run_again(target, check):
    getattr(_check_recurrences, f"check_{check}")(target)
    with cut_in_segments(1, 128):
        getattr(_check_recurrences, f"check_{check}")(target)
