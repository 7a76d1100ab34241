"""The object that `guvectorize` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from xkern._call import Call, Label, Labels, Shape, batch_labels
from xkern._contract import FrozenMap
from xkern._dtypes import working_type
from xkern._entry import enter
from xkern._ops.shapes import cached_by_shape
from xkern._options import OptionKeywords, Options
from xkern._primitives.user_functions import core_axes, gufunc_primitive
from xkern._ufuncs.definition import Definition, Types
from xkern._ufuncs.operands import Operands, Out, broadcast, split_outputs, stored_type
from xkern._ufuncs.promotion import WEAK, can_cast, computed_as, dtype_name, kind, promote, settled
from xkern._ufuncs.reductions import normalised_axes
from xkern._ufuncs.signatures import choose, parse_layout, parse_row_signatures

# For each argument, the positions of its core axes; None for the last ones.
Placement = tuple[tuple[Any, ...] | None, ...]


class Gufunc(Definition):
    """A function of rows or matrices, applied along the broadcast leading axes of arrays."""

    identity = None

    def __init__(
        self, python: Any, signatures: Any, layout: Any, keywords: Mapping[str, Any]
    ) -> None:
        super().__init__(python, keywords)
        self._layout = parse_layout(self.__name__, layout)
        self.signature = self._layout.text
        self.nin, self.nout = len(self._layout.inputs), len(self._layout.outputs)
        if len(self._names) != self.nargs:
            raise TypeError(
                f"{self.__name__} has {len(self._names)} parameters but its layout "
                f"{self.signature} has {self.nargs}; outputs are parameters too, after the inputs"
            )
        self._given = signatures
        self._declare(parse_row_signatures(self.__name__, signatures, self._layout))

    def __repr__(self) -> str:
        return f"<xkern gufunc {self.__name__!r} {self.signature}>"

    def __call__(
        self,
        *args: Any,
        out: Any = None,
        dtype: Any = None,
        axis: int | None = None,
        axes: Sequence[Any] | None = None,
        keepdims: bool = False,
        **options: Unpack[OptionKeywords],
    ) -> Any:
        """The output, or a tuple of them. Arrays to fill go in `out` or after the inputs.

        `dtype` is the outputs' type. `axis`, `axes` and `keepdims` place the core dimensions, as
        in NumPy. `xkern.options` describes the other keywords.
        """
        return enter(_apply, options, self, args, out, dtype, axis, axes, keepdims)

    def _recipe(self) -> tuple[Any, ...]:
        return self.py_func, self._given, self.signature, self._function.options

    def _resolve(
        self,
        dtypes: tuple[str, ...],
        outs: tuple[str | None, ...],
        dtype: str | None,
        compute: str | None,
    ) -> Types:
        key = dtypes, outs, dtype, compute
        if key not in self._types:
            if self._signatures:
                inputs, results, boxed = choose(self.__name__, self._signatures, dtypes, dtype)
            else:
                inputs, boxed = settled(dtypes), (False,) * self.nin
                results = tuple(dtype or out or promote(dtypes) for out in outs)
                if dtype:
                    top = max(map(kind, inputs))
                    inputs = tuple(
                        dtype if kind(x) == top and can_cast(x, dtype, "safe") else x
                        for x in inputs
                    )
            seen = tuple(computed_as(WEAK.get(x, x), compute) for x in (*inputs, *results))
            self._types[key] = Types(seen[: self.nin], seen[self.nin :], results, boxed)
        return self._types[key]


def _apply(
    options: Options,
    gufunc: Gufunc,
    values: Sequence[Any],
    out: Any,
    dtype: Any,
    axis: Any,
    axes: Any,
    keepdims: Any,
) -> Any:
    values, outs = split_outputs(gufunc._function, values, out, gufunc.nin, gufunc.nout)
    operands = Operands(gufunc._names[: gufunc.nin], values, outs, options)
    dtype = None if dtype is None else dtype_name(dtype)
    given = tuple([x and x.dtype for x in operands.outs])
    types = gufunc._resolve(operands.dtypes, given, dtype, options.compute_dtype)
    if dtypes := operands.widened(types.inputs):
        # An integer that the arrays' type cannot hold is a length or a count.
        wider = gufunc._resolve(dtypes, given, dtype, options.compute_dtype)
        types = wider if gufunc._signatures else types._replace(inputs=wider.inputs)
    kept = _kept_rank(gufunc) if keepdims else 0
    placement = _placement(gufunc, axis, axes, kept)
    call = _gufunc_call(gufunc, types, operands.shapes, operands.outs, placement, kept)
    results = operands.deliver(call, types.inputs)
    return results[0] if gufunc.nout == 1 else tuple(results)


def _kept_rank(gufunc: Gufunc) -> int:
    ranks = set(map(len, gufunc._layout.inputs))
    if len(ranks) > 1 or any(gufunc._layout.outputs):
        raise TypeError(
            f"keepdims needs inputs with equally many core dimensions and outputs with none; "
            f"{gufunc.__name__} has {gufunc.signature}"
        )
    return ranks.pop()


def _placement(gufunc: Gufunc, axis: Any, axes: Any, kept: int) -> Placement:
    name, layout = gufunc.__name__, gufunc._layout
    if axis is None and axes is None:
        return (None,) * gufunc.nargs
    ranks = [*map(len, layout.inputs), *(kept or len(core) for core in layout.outputs)]
    if axes is None:
        if len({x for core in (*layout.inputs, *layout.outputs) for x in core}) * max(ranks) != 1:
            raise TypeError(
                f"axis needs a single shared core dimension, but {name} has {gufunc.signature}; "
                "use axes"
            )
        return tuple((axis,) * rank for rank in ranks)
    if axis is not None or not isinstance(axes, list | tuple):
        raise TypeError(f"{name} takes either axis, or axes as a list with a tuple per argument")
    entries: list[Any] = [tuple(x) if isinstance(x, list | tuple) else (x,) for x in axes]
    if len(entries) == gufunc.nin and not any(layout.outputs):
        entries += [None] * gufunc.nout
    lengths = [rank if x is None else len(x) for x, rank in zip(entries, ranks, strict=False)]
    if len(entries) != len(ranks) or lengths != ranks:
        raise ValueError(
            f"axes is {axes!r}; {name} needs a position for each dimension of {gufunc.signature}"
        )
    return tuple(entries)


def _core_positions(gufunc: Gufunc, name: str, rank: int, count: int, placed: Any) -> Shape:
    if rank < count:
        raise ValueError(
            f"{name} has {rank} dimensions, but {gufunc.__name__} with the layout "
            f"{gufunc.signature} needs at least {count}"
        )
    if placed is None:
        return tuple(range(rank - count, rank))
    return normalised_axes(gufunc.__name__, placed, rank)


def _labels(rank: int, positions: Shape, core: Labels) -> Labels:
    placed, batch = dict(zip(positions, core, strict=True)), iter(batch_labels(rank - len(core)))
    return tuple(placed[at] if at in placed else next(batch) for at in range(rank))


@cached_by_shape
def _gufunc_call(
    gufunc: Gufunc,
    types: Types,
    shapes: Sequence[Shape],
    outs: Sequence[Out | None],
    placement: Placement,
    kept: int,
) -> Call:
    function, nin = gufunc._function, gufunc.nin
    cores = (*gufunc._layout.inputs, *gufunc._layout.outputs)
    axes: list[Labels] = [core_axes(at, len(core)) for at, core in enumerate(cores)]
    if kept:
        axes[nin:] = [tuple(range(-1, -1 - kept, -1))] * gufunc.nout

    # The length of each dimension, and the argument that set it.
    found = {x: (int(x), "the layout") for core in cores for x in core if x.isdigit()}
    batches, operands = {}, []
    for at, shape in enumerate([*shapes, *(x and x.shape for x in outs)]):
        if shape is None:
            continue
        name = gufunc._names[at]
        positions = _core_positions(gufunc, name, len(shape), len(axes[at]), placement[at])
        for dimension, position in zip(cores[at], positions, strict=False):
            length, owner = found.setdefault(dimension, (shape[position], name))
            if length != shape[position]:
                raise ValueError(
                    f"{function} got {shape[position]} for the core dimension {dimension} of "
                    f"{name} but {length} from {owner}; in {gufunc.signature} they must be equal"
                )
        batches[name] = tuple(n for axis, n in enumerate(shape) if axis not in positions)
        if at < nin:
            operands.append(_labels(len(shape), positions, axes[at]))

    batch = broadcast(function, batches, "loop dimensions")
    sizes: dict[Label, int] = {}
    if any(outs):
        sizes.update(zip(batch_labels(len(batch)), batch, strict=True))
    results = []
    for at in range(nin, gufunc.nargs):
        name, rank = gufunc._names[at], len(batch) + len(axes[at])
        if unknown := [x for x in cores[at] if x not in found]:
            raise ValueError(
                f"{function} cannot tell the core dimension {unknown[0]} of {name} from its "
                "inputs; pass that output as out"
            )
        lengths = [found[x][0] for x in cores[at]] or [1] * kept
        sizes.update(zip(axes[at], lengths, strict=True))
        positions = _core_positions(gufunc, name, rank, len(axes[at]), placement[at])
        results.append(_labels(rank, positions, axes[at]))

    return Call(
        gufunc_primitive(tuple(map(len, cores)), nin, len(batch)),
        tuple(operands),
        tuple(results),
        tuple(stored_type(function, *pair) for pair in zip(types.results, outs, strict=True)),
        working_type(types.outputs[0], None),
        FrozenMap[Any](
            function=function,
            inputs=types.inputs,
            outputs=types.outputs,
            boxed=types.boxed,
            rank=len(batch),
        ),
        tuple(sizes.items()),
    )
