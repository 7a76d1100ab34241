"""Primitives, and calls of them on arrays of any rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from xkern._contract import Array, FrozenMap, Role, Spec, TileKernel

if TYPE_CHECKING:
    from xkern._derivatives import Backward, Labelled
    from xkern._interop.library import Library
    from xkern._options import Options

Label: TypeAlias = str | int
Labels: TypeAlias = tuple[Label, ...]
Shape: TypeAlias = tuple[int, ...]


class Composition(NamedTuple):
    """What a primitive that is made of other primitives needs in order to call them."""

    spec: Spec
    library: Library
    options: Options

    def in_full(self, results: Sequence[Array]) -> list[Array]:
        """A result has length 1 on an axis along which all that it was made of is shared."""
        xp = self.library.xp
        return [
            x if tuple(x.shape) == z.shape else xp.asarray(xp.broadcast_to(x, z.shape), copy=True)
            for x, z in zip(results, self.spec.results, strict=True)
        ]


class Cuts(NamedTuple):
    """How a primitive can be made of smaller calls of itself, besides along its parallel axes."""

    join: Callable[[Library, Array, Array, Options], Array] | None = None
    """Joins the results for two ranges of the reduced axes; None if those must stay whole."""
    partial: str | None = None
    """The type of partial results, if it is not the working type."""
    later: FrozenMap[Any] = FrozenMap()
    """Changes to the params for every range of the reduced axes but the first."""
    state: int | None = None
    """The operand that takes the first result's last step along the carried axis."""
    reverse: bool = False
    """Whether the carried axis runs from its end."""
    mirrored: tuple[str, str] | None = None
    """Two axes in which the result is symmetric. `params["symmetric"]` then says so."""
    resumes: bool = False
    """Whether its one reduced or carried axis, the last of its one operand, can be cut by putting
    the result so far before the next range."""
    final: tuple[int, int] | None = None
    """A result without the carried axis, and the operand that takes it in the next range. Only
    graphs cut by it."""

    def params(self, whole: FrozenMap[Any], later: bool, off_diagonal: bool) -> FrozenMap[Any]:
        """The params of one piece of a call."""
        changes = {
            **(self.later if later else {}),
            **({"symmetric": False} if off_diagonal else {}),
        }
        return FrozenMap(whole, **changes) if changes else whole


def summed(log: bool, partial: str | None = None) -> Cuts:
    """The cuts of a sum, or of the logarithm of one."""
    return Cuts(_add_logarithms if log else _add, partial)


def _add(library: Library, first: Array, second: Array, options: Options) -> Array:
    return first + second


def _add_logarithms(library: Library, first: Array, second: Array, options: Options) -> Array:
    return library.xp.logaddexp(first, second)


@dataclass(frozen=True, kw_only=True, eq=False)
class Primitive:
    """A computation on arrays of fixed rank that a backend can offer."""

    name: str
    roles: FrozenMap[Role]
    operand_axes: tuple[tuple[str, ...], ...]
    result_axes: tuple[tuple[str, ...], ...]
    reference: Callable[[Any, Spec], TileKernel] | None = None
    """Its arithmetic on one tile, in the given array namespace."""
    compose: Callable[[Composition, Sequence[Array | None]], Sequence[Array]] | None = None
    """In place of `reference`: its results from other primitives. This runs whenever no backend
    takes the primitive whole, also if one was named, as the name passes on to the inner calls."""
    least_memory: Callable[[Spec], int] = lambda spec: 0
    """The budget below which `compose` refuses arrays that are on the computing device."""
    derivative: Callable[[Backward], Sequence[Labelled | None]] | None = None
    """Its gradients, made of primitives. Without it, differentiating raises."""
    replays: bool = False
    """Whether the steps of `derivative` are the same for all arrays with the same layouts."""
    reads_results: Callable[[Call], bool] = lambda call: True
    """Whether `derivative` needs the results' values. If not, they may be freed or overwritten."""
    keeping: Callable[[Call], Call | None] | None = None
    """A call on the same operands with one more result, which `derivative` may get as `kept`."""
    displaces: frozenset[str] = frozenset()
    """For such a call: the primitives that it and its derivative stand in for. It is made only on
    the first backend that offers any of them."""
    cuts: Callable[[FrozenMap[Any]], Cuts] = lambda params: Cuts()
    empty_value: Callable[[FrozenMap[Any]], float] = lambda params: 0.0
    """What fills the results if some axis has length 0, given the params."""
    may_be_empty: frozenset[str] = frozenset()
    """Axes that reach the backend even with length 0."""
    in_place: bool = False
    """Whether a result may lie on an operand, element for element."""

    def __repr__(self) -> str:
        return self.name


class Call(NamedTuple):
    """A primitive applied to arrays whose axes carry labels, as in `einsum`.

    Axes with one label broadcast against each other. A label that names one of the primitive's
    axes is that axis. Dispatch places every other label: on a parallel axis if the results have
    it, and otherwise on the reduced axis, which takes only one. So operations never transpose,
    reshape or expand their arguments, and a call holds no lengths but those in `sizes`.
    """

    primitive: Primitive
    operands: tuple[Labels | None, ...]
    results: tuple[Labels, ...]
    result_dtypes: tuple[str, ...]
    working: str
    params: FrozenMap[Any] = FrozenMap()
    sizes: tuple[tuple[Label, int], ...] = ()
    """The lengths of labels that no operand has."""

    def label_sizes(self, shapes: Iterable[Sequence[int] | None]) -> dict[Label, int]:
        """Each label's length, given the operands' shapes."""
        sizes = dict(self.sizes)
        for labels, shape in zip(self.operands, shapes, strict=True):
            for label, length in zip(labels or (), shape or (), strict=True):
                if sizes.get(label, 1) == 1:
                    sizes[label] = length
                elif length != 1 and length != sizes[label]:
                    raise ValueError(
                        f"{self.primitive} got lengths {sizes[label]} and {length} for one axis"
                    )
        return sizes

    def result_shapes(self, shapes: Iterable[Sequence[int] | None]) -> tuple[Shape, ...]:
        sizes = self.label_sizes(shapes)
        return tuple(tuple(sizes[label] for label in labels) for labels in self.results)

    def fresh_label(self) -> int:
        """A label that the call does not use."""
        used = [label for labels in (*self.operands, *self.results) for label in labels or ()]
        return max((label for label in used if isinstance(label, int)), default=-1) + 1

    def mapped(self, axes: Sequence[int | None]) -> Call:
        """The call over one more batch axis: first in the results, at `axes` in the operands."""
        new = self.fresh_label()
        operands = tuple(
            labels if labels is None or axis is None else (*labels[:axis], new, *labels[axis:])
            for labels, axis in zip(self.operands, axes, strict=True)
        )
        return self._replace(
            operands=operands, results=tuple((new, *labels) for labels in self.results)
        )


def batch_labels(rank: int) -> Labels:
    """Labels for `rank` leading axes, counted from the last so that they broadcast."""
    return tuple(range(rank - 1, -1, -1))
