"""Numba's signatures and NumPy's gufunc layouts: reading them, and choosing among signatures."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from xkern._dtypes import ITEMSIZE
from xkern._ufuncs.promotion import WEAK, can_cast, kind, promote

_DIMENSION = r"(?:[A-Za-z_]\w*|\d+)"
_ARGUMENT = rf"\((?:{_DIMENSION}(?:,{_DIMENSION})*)?\)"
_ARGUMENTS = rf"{_ARGUMENT}(?:,{_ARGUMENT})*"


class CoreLayout(NamedTuple):
    """The names of each argument's core dimensions. A name made of digits is a fixed length."""

    text: str
    inputs: tuple[tuple[str, ...], ...]
    outputs: tuple[tuple[str, ...], ...]


class Signature(NamedTuple):
    """The element types of one declared loop. A ufunc's `outputs` may be left to inference."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    boxed: tuple[bool, ...] = ()
    """For each input of a gufunc, whether it is a scalar that arrives as an array of length 1."""

    def __str__(self) -> str:
        return f"({', '.join(self.inputs)})" + f" -> {', '.join(self.outputs)}" * bool(self.outputs)


def parse_layout(name: str, layout: Any) -> CoreLayout:
    if not isinstance(layout, str):
        raise TypeError(f"the layout of {name} is {layout!r}; expected a text such as '(n)->()'")
    text = "".join(layout.split())
    if not re.fullmatch(f"{_ARGUMENTS}->{_ARGUMENTS}", text):
        raise ValueError(
            f"the layout of {name} is {layout!r}; expected the core dimensions of its inputs and "
            "of its outputs, as in '(m,n),(n)->(m)'"
        )
    inputs, outputs = (
        tuple(tuple(re.findall(r"\w+", group)) for group in re.findall(_ARGUMENT, side))
        for side in text.split("->")
    )
    return CoreLayout(text, inputs, outputs)


def parse_scalar_signatures(name: str, given: Any, count: int) -> tuple[Signature, ...]:
    signatures = []
    for signature in _listed(given):
        arguments, returned = _parse(name, signature, count)
        inputs = tuple(_element(name, signature, x) for x in arguments)
        outputs = () if returned is None else (_element(name, signature, returned),)
        signatures.append(Signature(inputs, outputs))
    return tuple(signatures)


def parse_row_signatures(name: str, given: Any, layout: CoreLayout) -> tuple[Signature, ...]:
    signatures = []
    cores, split = (*layout.inputs, *layout.outputs), len(layout.inputs)
    for signature in _listed(given):
        arguments, returned = _parse(name, signature, len(cores))
        if str(returned).lower() != "none":
            raise TypeError(
                f"the signature {signature} of {name} returns {returned}; a gufunc returns void "
                "and writes to its last arguments"
            )
        ranks = [getattr(x, "ndim", 0) for x in arguments]
        for at, (rank, core) in enumerate(zip(ranks, cores, strict=True)):
            if rank != max(len(core), 1) and (rank != len(core) or at >= split):
                raise TypeError(
                    f"the signature {signature} of {name} gives argument {at + 1} {rank} "
                    f"dimensions; the layout {layout.text} needs {max(len(core), 1)}"
                )
        dtypes = tuple(_element(name, signature, getattr(x, "dtype", x)) for x in arguments)
        boxed = tuple(rank > len(core) for rank, core in zip(ranks, layout.inputs, strict=False))
        signatures.append(Signature(dtypes[:split], dtypes[split:], boxed))
    return tuple(signatures)


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _parse(name: str, signature: Any, count: int) -> tuple[Sequence[Any], Any]:
    from numba.core import sigutils

    try:
        arguments, returned = sigutils.normalize_signature(signature)
    except (TypeError, NameError, SyntaxError, AttributeError, ValueError) as error:
        raise TypeError(
            f"the signature {signature!r} of {name} cannot be read ({error}); expected one such "
            "as 'float32(float32, float32)'"
        ) from None
    if len(arguments) != count:
        raise TypeError(
            f"the signature {signature} of {name} has {len(arguments)} arguments; expected {count}"
        )
    return arguments, returned


def _element(name: str, signature: Any, numba_type: Any) -> str:
    if str(numba_type) not in ITEMSIZE:
        raise TypeError(
            f"the signature {signature} of {name} has the type {numba_type}; expected a boolean, "
            "integer, float or complex type"
        )
    return str(numba_type)


def choose(
    name: str, signatures: Sequence[Signature], dtypes: Sequence[str], result: str | None
) -> Signature:
    """The signature that matches exactly, else the first to which the arguments cast safely.

    With `result`, only signatures that return it count, and arguments may narrow within a kind.
    """
    candidates = [x for x in signatures if result is None or set(x.outputs) <= {result}]
    top = max((kind(x) for x in dtypes if x not in WEAK), default=-1)
    # A Python number of a higher kind than the arrays prefers a type that loses none of it.
    strict = [WEAK[x] if x in WEAK and kind(x) > top else x for x in dtypes]
    exact = tuple(promote(dtypes) if x in WEAK else x for x in dtypes)
    for candidate in candidates:
        if candidate.inputs == exact:
            return candidate
    attempts: list[tuple[Sequence[str], Any]] = [(strict, "safe"), (dtypes, "safe")]
    for sources, rule in attempts + [(dtypes, "same_kind")] * (result is not None):
        for candidate in candidates:
            if all(can_cast(x, y, rule) for x, y in zip(sources, candidate.inputs, strict=True)):
                return candidate
    wanted = Signature(tuple(dtypes), () if result is None else (result,))
    raise TypeError(
        f"{name} has no signature for {wanted}; it has {'; '.join(map(str, signatures))}: "
        "convert the arguments, or add a signature"
    )
