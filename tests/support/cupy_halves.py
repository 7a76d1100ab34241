"""What the tests of `cupy-rawkernel`'s half-precision products share."""

import dataclasses

import numpy as np
import pytest

from support.cupy_pairs import LINEAR, force
from xkern.testing._drawing import rounded
from xkern.testing._pair_problems import Problem, make_problem
from xkern_cupy_rawkernel import _half_clusters, _pair_halves
from xkern_cupy_rawkernel._half_tiles import Tiling
from xkern_cupy_rawkernel._pair_join import Cut

TILINGS = [
    Tiling(128, 256, 4, 2),
    Tiling(128, 256, 4, 2, down=2),
    Tiling(192, 192, 4, 1),
    Tiling(192, 192, 4, 1, across=2),
    Tiling(192, 128, 4, 2),
    Tiling(256, 128, 4, 2, across=2),
    Tiling(128, 192, 4, 3),
    Tiling(256, 64, 5, 1, down=2),
    Tiling(128, 128, 6, 2),
    Tiling(128, 128, 6, 2, across=2),
    Tiling(128, 64, 8, 2),
    Tiling(64, 256, 5, 2),
    Tiling(64, 128, 8, 2, across=2),
    Tiling(64, 64, 8, 2),
]
# Their last strip overlaps the one before, and their y must not be transposed.
UNEVEN = [
    Tiling(256, 144, 4, 1, down=2),
    Tiling(192, 176, 4, 1, across=2),
    Tiling(128, 240, 4, 2),
    Tiling(64, 80, 8, 2, down=2),
    Tiling(128, 96, 6, 3),
]
SMALLEST = TILINGS[-1]

halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def force_halves(monkeypatch, tiling=SMALLEST, length=None, planner=_pair_halves.plan, blocks=2):
    """So many blocks take all tiles, in slices of that many features."""

    def plan(spec, gpu):
        gpu, d = dataclasses.replace(gpu, multiprocessors=blocks), spec.sizes["k"]
        return planner(spec, gpu, tiling, Cut(-(-d // (length or d)), length or d))

    return force(monkeypatch, plan)


def force_clusters(monkeypatch, tiling=_half_clusters.TILINGS[0], length=None):
    return force_halves(monkeypatch, tiling, length, _half_clusters.plan)


def drawn(sizes, cloud="normal", form="matrix", profile=LINEAR, dtype="bfloat16"):
    return make_problem(np.random.default_rng(0), form, profile, (*sizes, 1), cloud, dtype)


def of_points(x, y, gamma=1, profile=LINEAR, result="bfloat16", dtype="bfloat16"):
    points = (rounded(z[None], dtype) for z in (x, y))
    numbers = (np.full(1, number, np.float32) for number in (gamma, 0))
    return Problem("matrix", profile, [*points, None, *numbers, *[None] * 5], result, "float32")


def peaks(n, d):
    """Their tails keep subnormal values, and most of their products are tiny."""
    centres = np.random.default_rng(n).uniform(0, d, (n, 1))
    return 255 * np.exp(-((np.arange(d) - centres) ** 2) / 50)


def spoil(x, y, first=0, steps=1, huge=2.0**15):
    """In each step of two points, subnormal factors cancel and make tensor cores lose the rest."""
    features = slice(first, first + 16 * steps)
    x[features] = np.tile([2.0**-24, *[2.0**-14 * huge**0.2] * 14, 2.0**-24], steps)
    y[features] = np.tile([huge, *[0.99 * 2.0**-25 * huge**0.8] * 14, -huge], steps)


def spoil_bfloat16(x, y, huge=2.0**100):
    """As `spoil`, in the last 64 features of two points."""
    x[-64:], y[-64:] = 2.0**-100, 0.99 * 2.0**-51 * huge
    x[-64::16], y[-64::16] = 2.0**-133, huge * np.array([1, -1, 1, -1])


def padded(z):
    """Its rows are aligned, and end before a gap of NaN."""
    wide = np.full((*z.shape[:-1], z.shape[-1] // 8 * 8 + 8), np.nan, z.dtype)
    wide[..., : z.shape[-1]] = z
    return wide[..., : z.shape[-1]]


def turned(z):
    return padded(z.mT).mT


def verify_float16(target, x, y, arrange, other=None):
    """The result is in float32, which shows every error of a sum."""
    problem = of_points(x, y, result="float32", dtype="float16")
    problem.operands[:2] = arrange(problem.operands[0]), (other or arrange)(problem.operands[1])
    problem.verify(target)
