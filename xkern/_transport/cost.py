"""All that the solvers ask of a cost."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from xkern._call import Shape
from xkern._contract import Array
from xkern._transport.context import Context


class Geometry(abc.ABC):
    """A cost as a user gives it, in place of an array."""

    @abc.abstractmethod
    def _parts(self) -> tuple[type[Cost], Sequence[Any], Hashable]:
        """Its `Cost`, with the arrays as the user gave them and the settings."""


class Cost(abc.ABC):
    """A cost C of shape (..., n, m), made of some arrays and a hashable constant.

    Methods take and return arrays of the working type whose leading axes broadcast, and `eps` is
    0-d. They are built of primitives and the namespace alone, so they can be traced and
    differentiated. Write `P = exp(d_i + c_j − C_ij / eps)`: an entry is exactly 0 where `d_i` or
    `c_j` is −inf, and `d` and `c` may each be far outside the range of `exp`.
    """

    prefix: ClassVar[str]
    """What the names of its solver's primitives start with."""
    names: ClassVar[tuple[str, ...]] = ()
    """What messages call its arrays."""
    axes: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The trailing axes of each array, among them "n" and "m". Leading axes are the batch."""
    exact: ClassVar[bool] = True
    """Whether a small entry of C is accurate to its own size, rather than to the largest."""

    def __init__(self, context: Context, arrays: Sequence[Array], settings: Any) -> None:
        """`arrays` have the types that the user gave them."""
        self.context, self.arrays, self.settings = context, tuple(arrays), settings

    @classmethod
    @abc.abstractmethod
    def check(cls, shapes: Sequence[Shape], settings: Any) -> tuple[int, int]:
        """n and m, given the shapes of the arrays. Raises if they make no cost."""

    @abc.abstractmethod
    def transposed(self) -> Cost:
        """The cost Cᵀ."""

    @abc.abstractmethod
    def self_costs(self) -> tuple[Cost, Cost]:
        """The costs from each side's support to itself."""

    @abc.abstractmethod
    def bounds(self) -> tuple[Array, Array]:
        """Roughly the least and greatest finite entry, (...); NaN if an entry is NaN or −inf."""

    @abc.abstractmethod
    def log_apply(self, c: Array, eps: Array) -> Array:
        """`log Σ_j exp(c_j − C_ij / eps)`, from (..., m) to (..., n)."""

    @abc.abstractmethod
    def apply(self, d: Array, c: Array, v: Array, eps: Array) -> Array:
        """`Σ_j P_ij v_jk`, from (..., m, k) to (..., n, k)."""

    @abc.abstractmethod
    def row_costs(self, d: Array, c: Array, eps: Array) -> Array:
        """`Σ_j P_ij C_ij`, of shape (..., n)."""

    @abc.abstractmethod
    def plan(self, d: Array, c: Array, eps: Array) -> Array:
        """P itself."""

    @abc.abstractmethod
    def gradients(
        self, d: Array, c: Array, left: Array, eps: Array, needed: Sequence[bool]
    ) -> Sequence[Array | None]:
        """The gradient of `Σ left_i P_ij C_ij` in each needed array, with P held fixed.

        Here every array has one batch axis, of length 1 if shared; `d` has the full length. A
        gradient has its array's axes, and is summed over the batch here or by the caller. The
        arrays of `transposed()` must be these in reverse order, or the caller is told otherwise
        by `from_transposed`.
        """

    def from_transposed(self, items: Sequence[Any]) -> Sequence[Any]:
        """Gradients in the arrays of `transposed()`, as gradients in this cost's."""
        return items[::-1]

    def lowered(self, typical: Array) -> tuple[Cost, Array] | None:
        """This cost less a constant for each problem, and that constant; None if it has none.

        The constant is 0 unless it brings `typical`, a cost that carries mass, nearer to 0.
        """
        return None

    def targets(self) -> Array | None:
        """The points of the second support, (..., m, d), if it has any."""
        return None

    def with_sources(self, x: Array) -> Cost:
        """The cost from the points `x` to the second support. Needed if there are `targets`."""
        raise NotImplementedError

    def is_symmetric(self, eps: Array) -> Array:
        """Whether `self_costs` are right. It may wait for the device."""
        return True
