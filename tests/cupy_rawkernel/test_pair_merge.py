"""Float64 sums of very many parts, each of which alone would be lost beside the first."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

from support import cupy_pairs
from support.cupy_pairs import GAUSSIAN
from support.lopsided import lopsided_vectors
from xkern.testing._pair_problems import Problem
from xkern_cupy_rawkernel import _gradient_choice, _pair_methods

target, prepared = cupy_pairs.target, cupy_pairs.prepared

SEGMENT, LOST = 256, 0.49 * 2.0**-52


@pytest.fixture(autouse=True)
def short_segments(prepared, monkeypatch):
    monkeypatch.setattr(_pair_methods, "_ROWS_SEGMENT", SEGMENT)


def coincident(form, segments, **operands):
    x, y = np.zeros((1, 2, 1)), np.zeros((1, segments * SEGMENT, 1))
    rest = None, None, operands.get("c"), None, operands.get("v"), None, None
    return Problem(form, GAUSSIAN, [x, y, np.ones((1, 1)), *rest], "float64", "float64")


def in_windows(problem, target):
    """With room for up to 16 segments. On the host, aligning scratch takes part of a budget."""
    return dataclasses.replace(problem, max_memory=400 + 256 * (target.device == "cpu"))


@pytest.mark.parametrize("windows", [False, True])
def test_columns(target, windows):
    v = np.zeros((1, 6000 * SEGMENT, 1))
    v[0, ::SEGMENT], v[0, 0] = LOST / 16 if windows else LOST, 1
    problem = coincident("matmul", 6000, v=v)
    problem = in_windows(problem, target) if windows else problem
    problem.verify(target)
    v[0, 3 * SEGMENT] = -np.inf
    problem.verify(target)


def test_the_log_form(target):
    c = np.full((1, 12_000 * SEGMENT), -np.inf)
    c[0, ::SEGMENT], c[0, 0] = np.log(LOST), 0
    coincident("log", 12_000, c=c).verify(target)


def test_the_log_form_in_windows(target):
    c = np.full((1, 6000 * SEGMENT), -np.inf)
    c[0, ::SEGMENT], c[0, 0] = np.log(LOST / 16), 0
    in_windows(coincident("log", 6000, c=c), target).verify(target)


@pytest.mark.parametrize("first", [-np.inf, -700, 0, 3, np.inf, np.nan])
def test_windows_join_any_logarithms(target, first):
    for last in -np.inf, 0, 700, np.inf, np.nan:
        c = np.full((1, 60 * SEGMENT), -np.inf)
        c[0, 0], c[0, 30 * SEGMENT] = first, last
        in_windows(coincident("log", 60, c=c), target).verify(target)


def test_passes_over_the_vectors(target, monkeypatch):
    monkeypatch.setattr(_gradient_choice, "_pays", lambda *_: False)
    dataclasses.replace(lopsided_vectors(40_000, "float64"), form="moment").verify(target)
