"""The matrices that `_pair_across` and `_pair_thin` take, with either set of points as Y."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from xkern.plugin import ITEMSIZE, Spec
from xkern_numba_cpu._pair_call import RESULT, Y
from xkern_numba_cpu._pair_problem import exchange, matrices_of
from xkern_numba_cpu._simd import VECTOR_BYTES

DISTANT_BYTES = 384 << 10
"""Points in place that exceed this take longer to read than to multiply by a few rows."""
READING_COST = 5 * VECTOR_BYTES / 32
"""Of a vector of such points, however few rows meet it."""


def is_polynomial(spec: Spec, dtype: str) -> bool:
    """Whether it is a polynomial kernel's matrix, with points and result of this type."""
    if spec.primitive != "pair_matrix" or spec.params["profile"] != "polynomial":
        return False
    arrays = *spec.operands[:2], *spec.results
    return spec.params["degree"] >= 1 and all(z and z.dtype == dtype for z in arrays)


def repays_one_triangle(spec: Spec) -> bool:
    """Whether it is symmetric, and its second triangle costs more than mirroring the first."""
    n, vectors = spec.sizes["i"], spec.sizes["k"] * ITEMSIZE[spec.working] / VECTOR_BYTES
    return bool(spec.params.get("symmetric")) and n > 48 and vectors > max(4, 2**18 / n**2)


def suits(spec: Spec) -> bool:
    """Whether it `is_polynomial` in the working type, and is best computed whole."""
    return is_polynomial(spec, spec.working) and not repays_one_triangle(spec)


@dataclass(frozen=True)
class Sides:
    """A call, with either of its sets of points as Y."""

    g: int
    i: int
    j: int
    k: int
    itemsize: int
    matrices: tuple[tuple[int, ...], ...]
    offsets: tuple[int, int, int] = (0, 0, 0)
    """The bytes from the addresses of X, Y and the result to this part of them."""

    @classmethod
    def both(cls, spec: Spec) -> tuple[Self, Self]:
        g, i, j, k = (spec.sizes[axis] for axis in "gijk")
        given = cls(g, i, j, k, ITEMSIZE[spec.working], tuple(matrices_of(spec)))
        return given, given.exchanged()

    def exchanged(self) -> Self:
        matrices, (x, y, result) = [*self.matrices], self.offsets
        exchange(matrices, (RESULT,))
        return replace(self, i=self.j, j=self.i, matrices=tuple(matrices), offsets=(y, x, result))

    def columns(self, start: int, stop: int) -> Self:
        """The part with these points of Y."""
        (x, y, result), skipped = self.offsets, start * self.itemsize
        offsets = x, y + skipped * self.strides(Y)[0], result + skipped * self.strides(RESULT)[1]
        return replace(self, j=stop - start, offsets=offsets)

    @property
    def size(self) -> int:
        """The bytes of all points."""
        return self.g * (self.i + self.j) * self.k * self.itemsize

    def strides(self, which: int) -> tuple[int, ...]:
        return self.matrices[which][3:]

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize
