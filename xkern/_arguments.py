"""Brings an operation's array arguments into one library, and finds the result's type."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._call import Shape
from xkern._contract import Array
from xkern._dtypes import FLOATS, ITEMSIZE, REALS, promote_floats, working_type
from xkern._interop import BY_TYPE, streams
from xkern._interop.adoption import Adopted, adopt, converter
from xkern._interop.library import Library
from xkern._options import Options
from xkern._registry import REFERENCE

_checked: dict[Hashable, str | None] = {}


def _unchanged(x: Array) -> Array:
    return x


class Arguments(NamedTuple):
    """An operation's arrays, all of one library and on one device."""

    arrays: Sequence[Any]
    """In the order given; None where an argument was omitted."""
    library: Library
    like: Array
    """One of the arrays, to tell the device."""
    dtype: str
    """The floating type of the result."""
    working: str
    options: Options
    restore: Callable[[Array], Array] = _unchanged
    """Hands a result back as the user's kind of array. Every result goes through it."""

    @property
    def shapes(self) -> tuple[Shape | None, ...]:
        return tuple([None if x is None else x.shape for x in self.arrays])


def gather(
    names: Sequence[str],
    values: Sequence[Any],
    options: Options,
    *,
    parameters: Collection[str] = (),
    arithmetic: bool = False,
    dtypes: frozenset[str] = REALS,
) -> Arguments:
    """Check and convert the arguments `values`, at least one of which is not None.

    Those named in `parameters` never widen the result, and join the others from the host.
    With `arithmetic`, the library is sure to have a namespace. `dtypes` are the types allowed.
    """
    library, like = None, None
    kinds: list[Hashable] = []
    for x in values:
        if x is None:
            kinds.append(None)
            continue
        found = BY_TYPE.get(type(x))
        if found is None or (found is not library and library is not None):
            return _gather_mixed(names, values, options, parameters, arithmetic, dtypes)
        library, like = found, x
        kinds.append(found.kind(x))
    if library is None or parameters or options.stream is not None:
        return _gather_mixed(names, values, options, parameters, arithmetic, dtypes)
    key = (library, dtypes, *kinds)
    if key not in _checked:
        present = {name: x for name, x in zip(names, values, strict=True) if x is not None}
        for name, x in present.items():
            _check_kind(name, x, library, dtypes)
        _check_devices(present, library)
        _checked[key] = _promoted(library, present.values())
    dtype = _checked[key] or library.default_float()
    working = working_type(dtype, options.compute_dtype)
    return Arguments(values, library, like, dtype, working, options)


def _gather_mixed(
    names: Sequence[str],
    values: Sequence[Any],
    options: Options,
    parameters: Collection[str],
    arithmetic: bool,
    dtypes: frozenset[str],
) -> Arguments:
    given = {name: x for name, x in zip(names, values, strict=True) if x is not None}
    if not given:
        raise TypeError(f"{names[0]} is None; expected an array")
    own = options.backend == REFERENCE
    adopted = {
        name: adopt(name, x, own_namespace=own, arithmetic=arithmetic or own)
        for name, x in given.items()
    }
    for name, item in adopted.items():
        _check_kind(name, item.array, item.library, dtypes)
        if name in parameters and item.library.name == "numpy" and item.origin is None:
            adopted[name] = item._replace(loose=True)
    firm = {name: item for name, item in adopted.items() if not item.loose}
    main = {name: item for name, item in firm.items() if name not in parameters}
    lead_name, lead = next(iter((main or firm or adopted).items()))
    library, like = lead.library, lead.array
    _check_libraries(firm, lead_name, lead)
    if lead.origin is not None and lead.origin.has_namespace:
        _check_devices({name: given[name] for name in main}, lead.origin)

    arrays = {name: item.array for name, item in firm.items()}
    for name in firm.keys() - main.keys():
        if library.device(arrays[name]).kind == "cpu" != library.device(like).kind:
            arrays[name] = library.to_device(arrays[name], like)
    _check_devices(arrays, library)
    dtype = _promoted(library, (item.array for item in main.values()))
    if dtype is None and not main:
        typed = (x for name, x in given.items() if name not in parameters)
        dtype = promote_floats(x.dtype.name for x in typed if isinstance(x, np.generic))
    dtype = dtype or (lead.origin or library).default_float()
    working = working_type(dtype, options.compute_dtype)
    for name in adopted.keys() - firm.keys():
        with np.errstate(over="ignore"):
            arrays[name] = library.from_host(_in_working_type(adopted[name].array, working), like)

    restore = converter(lead.origin, given[lead_name]) if lead.origin else _unchanged
    if lead.namespace:
        options = options._replace(namespace=lead.namespace)
    others = {item.stream for item in firm.values() if item.stream is not None}
    if options.stream is not None:
        others.add(options.stream.handle)
    if others and library.device(like).kind == "cuda" and library.mutable:
        restore = _ordered_with(others, library, like, restore)
    ordered = [arrays.get(name) for name in names]
    return Arguments(ordered, library, like, dtype, working, options, restore)


def _promoted(library: Library, arrays: Iterable[Array]) -> str | None:
    return promote_floats(library.dtype(x) for x in arrays if not library.is_number(x))


def _in_working_type(x: np.ndarray, working: str) -> np.ndarray:
    return x if x.dtype.kind == "c" else x.astype(working, order="C")


def _ordered_with(
    others: set[int], library: Library, like: Array, restore: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Make the library's stream wait for `others` now, and them for it with each result."""
    device = library.device(like)
    for other in others:
        streams.wait(device, library.stream(like), other)

    def ordered(x: Array) -> Array:
        for other in others:
            streams.wait(device, other, library.stream(x))
        return restore(x)

    return ordered


def _check_kind(name: str, x: Array, library: Library, dtypes: frozenset[str]) -> None:
    if refusal := library.refusal(x):
        raise TypeError(f"{name} {refusal}")
    dtype = library.dtype(x)
    if dtype in dtypes:
        return
    if dtype in ITEMSIZE and dtype not in REALS:
        remedy = "pass the real and imaginary parts in separate calls"
    else:
        remedy = "convert it to float32 or float64"
    kinds = ", ".join(sorted(FLOATS))
    raise TypeError(f"{name} has dtype {dtype}; expected {kinds}, integers or booleans: {remedy}")


def _check_libraries(firm: dict[str, Adopted], lead_name: str, lead: Adopted) -> None:
    for name, item in firm.items():
        if item.library is not lead.library or item.origin is not lead.origin:
            raise TypeError(
                f"{name} is a {(item.origin or item.library).title} array but {lead_name} is a "
                f"{(lead.origin or lead.library).title} array; convert them to one library"
            )


def _check_devices(arrays: dict[str, Array], library: Library) -> None:
    places = {name: library.place(x) for name, x in arrays.items()}
    known = [(name, place) for name, place in places.items() if place is not None]
    for name, place in known[1:]:
        if place != known[0][1]:
            raise ValueError(
                f"{name} is on {place} but {known[0][0]} is on {known[0][1]}; "
                "move them to one device"
            )
