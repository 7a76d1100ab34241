"""What the tests of `cupy-rawkernel`'s half-precision products share."""

import dataclasses

import numpy as np

from support.cupy_pairs import LINEAR, force
from xkern.testing._drawing import rounded
from xkern.testing._pair_problems import Problem, make_problem
from xkern_cupy_rawkernel import _pair_halves
from xkern_cupy_rawkernel._pair_join import Cut

TILINGS = _pair_halves._TILINGS
SMALLEST = TILINGS[-1]


def force_halves(monkeypatch, tiling=SMALLEST, length=None):
    """Two blocks take all tiles, in slices of that many features."""

    def plan(spec, gpu):
        gpu, d = dataclasses.replace(gpu, multiprocessors=2), spec.sizes["k"]
        return _pair_halves.plan(spec, gpu, tiling, Cut(-(-d // (length or d)), length or d))

    return force(monkeypatch, plan)


def drawn(sizes, cloud="normal", form="matrix", profile=LINEAR, dtype="bfloat16"):
    return make_problem(np.random.default_rng(0), form, profile, (*sizes, 1), cloud, dtype)


def of_points(x, y, gamma=1, profile=LINEAR, result="bfloat16", dtype="bfloat16"):
    points = (rounded(z[None], dtype) for z in (x, y))
    numbers = (np.full(1, number, np.float32) for number in (gamma, 0))
    return Problem("matrix", profile, [*points, None, *numbers, *[None] * 5], result, "float32")


def padded(z):
    """Its rows are aligned, and end before a gap of NaN."""
    wide = np.full((*z.shape[:-1], z.shape[-1] // 8 * 8 + 8), np.nan, z.dtype)
    wide[..., : z.shape[-1]] = z
    return wide[..., : z.shape[-1]]


def turned(z):
    return padded(z.mT).mT
