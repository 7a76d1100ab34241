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


@pytest.mark.parametrize(
    ("term", "budget"), [(LOST, None), (LOST / 16, 400)], ids=["segments", "windows"]
)
def test_columns(target, term, budget):
    """Under the budget, a window has up to 16 segments."""
    v = np.zeros((1, 6000 * SEGMENT, 1))
    v[0, ::SEGMENT], v[0, 0] = term, 1
    problem = dataclasses.replace(coincident("matmul", 6000, v=v), max_memory=budget)
    problem.verify(target)
    v[0, 3 * SEGMENT] = -np.inf
    problem.verify(target)


def test_the_log_form(target):
    c = np.full((1, 12_000 * SEGMENT), -np.inf)
    c[0, ::SEGMENT], c[0, 0] = np.log(LOST), 0
    coincident("log", 12_000, c=c).verify(target)


def test_passes_over_the_vectors(target, monkeypatch):
    monkeypatch.setattr(_gradient_choice, "_pays", lambda *_: False)
    dataclasses.replace(lopsided_vectors(40_000, "float64"), form="moment").verify(target)
