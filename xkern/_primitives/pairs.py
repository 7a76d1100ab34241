"""The pair primitives, defined in full in docs/kernel-primitives.md."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xkern._call import Call, Composition, Cuts, Labels, Primitive, summed
from xkern._contract import Array, FrozenMap, Role
from xkern._derivatives import Backward, Labelled
from xkern._dispatch import run
from xkern._primitives import pairs_derivative, pairs_linear, pairs_reference

_COMMON = (("g", "i", "k"), ("g", "j", "k"), ("g", "k"), ("g",), ("g",), ("g", "j"), ("g", "i"))
_V, _G, _W = ("g", "j", "t"), ("g", "i", "t"), ("g", "i", "j")
_DOT_PROFILES = ("polynomial", "tanh")


class Profile(NamedTuple):
    """The function φ of a pair's s."""

    name: str
    degree: int = 0
    function: Callable[[float], float] | None = None
    derivative: Callable[[float], float] | None = None
    """The user's φ′, which only the core reads."""
    dot: bool = False
    """Whether the user's function takes a dot product."""

    def params(self, **more: Any) -> FrozenMap[Any]:
        return FrozenMap[Any](
            form="dot" if self.dot or self.name in _DOT_PROFILES else "distance",
            profile=self.name,
            degree=self.degree,
            function=self.function,
            derivative=self.derivative,
            **more,
        )


def _derivative(backward: Backward) -> Sequence[Labelled | None]:
    return pairs_derivative.derivative(backward, _PARTS_GIVEN if backward.kept else _PARTS)


def _matrix_derivative(backward: Backward) -> Sequence[Labelled | None]:
    return (pairs_linear.derivative if pairs_linear.applies(backward) else _derivative)(backward)


@functools.lru_cache(256)
def _keeping(call: Call) -> Call | None:
    """The call that also gives s. A linear kernel's gradients have no need of it."""
    params, points = call.params, call.operands[:5]
    offsets = params.get("log") or call.operands[5:7] != (None, None)
    if offsets or params["profile"] == "user" or params["degree"] == 1:
        return None
    shared = {label for labels in points for label in labels or ()} - {"i", "j"}
    labels = (*(label for label in call.results[0] if label in shared), "i", "j")
    return call._replace(
        primitive=_KEEPING[call.primitive],
        results=(*call.results, labels),
        result_dtypes=(*call.result_dtypes, call.working),
    )


PAIR_MATRIX = Primitive(
    name="pair_matrix",
    roles=FrozenMap(g="parallel", i="parallel", j="parallel", k="whole"),
    operand_axes=_COMMON,
    result_axes=(_W,),
    reference=pairs_reference.matrix,
    cuts=lambda params: Cuts(mirrored=("i", "j") if params["symmetric"] else None),
    derivative=_matrix_derivative,
    replays=True,
    reads_results=pairs_derivative.reads_results,
    keeping=_keeping,
)

PAIR_MATMUL = Primitive(
    name="pair_matmul",
    roles=FrozenMap(g="parallel", i="parallel", t="parallel", j="reduced", k="whole"),
    operand_axes=(*_COMMON, _V),
    result_axes=(_G,),
    reference=pairs_reference.matmul,
    cuts=lambda params: summed(params["log"]),
    derivative=_derivative,
    replays=True,
    reads_results=pairs_derivative.reads_results,
    keeping=_keeping,
    empty_value=lambda params: -math.inf if params["log"] else 0.0,
)

_KEEPING = {
    plain: Primitive(
        name=f"{plain}_keeping",
        roles=FrozenMap[Role](plain.roles, i="whole", j="whole"),
        operand_axes=plain.operand_axes,
        result_axes=(*plain.result_axes, _W),
        displaces=frozenset({plain.name, "pair_moment", "pair_gradient"}),
    )
    for plain in (PAIR_MATRIX, PAIR_MATMUL)
}

PAIR_MOMENT = Primitive(
    name="pair_moment",
    roles=FrozenMap(g="parallel", i="parallel", j="reduced", k="whole", t="whole"),
    operand_axes=(*_COMMON, _V, _G, _W),
    result_axes=(("g", "i", "k"), ("g", "i")),
    reference=pairs_reference.moment,
    cuts=lambda params: summed(False),
)


def _by_moments(inner: Composition, operands: Sequence[Array | None]) -> Sequence[Array]:
    return pairs_derivative.by_moments(inner, operands, PAIR_MOMENT, PAIR_MATMUL)


PAIR_GRADIENT = Primitive(
    name="pair_gradient",
    roles=FrozenMap(g="parallel", i="whole", j="whole", k="whole", t="whole"),
    operand_axes=PAIR_MOMENT.operand_axes,
    result_axes=(("g", "i", "k"), ("g", "j", "k"), ("g", "k")),
    compose=_by_moments,
)
PAIR_GRADIENT_WITH_PRODUCT = dataclasses.replace(
    PAIR_GRADIENT, result_axes=(*PAIR_GRADIENT.result_axes, _V)
)


def _given(plain: Primitive, scaled: bool = False) -> Primitive:
    """The same with s as one more operand, which its composition does without.

    A `scaled` gradient's first two results are multiplied by 2 / sigma, or by gamma.
    """

    def compose(inner: Composition, operands: Sequence[Array | None]) -> Sequence[Array]:
        spec, rest = inner.spec, operands[:-1]
        pairs = zip(rest, plain.operand_axes, strict=True)
        labels = tuple(None if x is None else axes for x, axes in pairs)
        types, params = (
            tuple(x.dtype for x in spec.results),
            FrozenMap(spec.params, hints=spec.hints),
        )
        call = Call(plain, labels, plain.result_axes, types, spec.working, params)
        found = run(call, rest, inner.options)
        return pairs_derivative.with_scaled_moments(inner, rest, found) if scaled else found

    return Primitive(
        name="pair_scaled_gradient_given" if scaled else f"{plain}_given",
        roles=plain.roles,
        operand_axes=(*plain.operand_axes, _W),
        result_axes=plain.result_axes,
        compose=compose,
    )


_PARTS = pairs_derivative.Parts(
    PAIR_MOMENT, PAIR_MATMUL, (PAIR_GRADIENT, PAIR_GRADIENT_WITH_PRODUCT)
)
_PARTS_GIVEN = pairs_derivative.Parts(
    PAIR_MOMENT,
    _given(PAIR_MATMUL),
    gradients=(_given(PAIR_GRADIENT), _given(PAIR_GRADIENT_WITH_PRODUCT)),
    scaled=(_given(PAIR_GRADIENT, True), _given(PAIR_GRADIENT_WITH_PRODUCT, True)),
)


def _by_products(inner: Composition, operands: Sequence[Array | None]) -> Sequence[Array]:
    (x, y, *rest, v, w), spec = operands, inner.spec
    labels = (
        None if z is None else axes for z, axes in zip(operands[:8], (*_COMMON, _V), strict=True)
    )
    params = FrozenMap(spec.params, log=False)
    call = Call(PAIR_MATMUL, tuple(labels), (_G,), (spec.working,), spec.working, params)
    (u,) = run(call, (x, y, *rest, v), inner.options)
    if w is not None:
        u = u + inner.library.xp.astype(w, u.dtype, copy=False)
    call = call._replace(result_dtypes=(spec.results[0].dtype,))
    return run(call, (y, x, *rest, u), inner.options)


PAIR_NORMAL = Primitive(
    name="pair_normal",
    roles=FrozenMap(g="parallel", t="parallel", i="whole", j="whole", k="whole"),
    operand_axes=(*_COMMON, _V, _G),
    result_axes=(_V,),
    compose=_by_products,
)

# In a call, the labels "i", "j" and "k" are those axes. The columns of V are labelled "t" in a
# moment, and may be anything in a product, where dispatch can then give t to a longer batch axis.


def matrix_call(
    profile: Profile,
    operands: Sequence[Labels | None],
    result: Labels,
    dtype: str,
    working: str,
    *,
    symmetric: bool = False,
) -> Call:
    """A call on operands X, Y, sigma, gamma, beta, C, D with these labels."""
    params = profile.params(symmetric=symmetric)
    return Call(PAIR_MATRIX, tuple(operands), (result,), (dtype,), working, params)


def matmul_call(
    profile: Profile, operands: Sequence[Labels | None], result: Labels, dtype: str, working: str
) -> Call:
    """A call on the operands of `matrix_call` and V. Without V it is the log form."""
    params = profile.params(log=operands[-1] is None)
    return Call(PAIR_MATMUL, tuple(operands), (result,), (dtype,), working, params)


def moment_call(
    profile: Profile, operands: Sequence[Labels | None], batch: Labels, working: str, power: int = 1
) -> Call:
    """A call on the operands of `matrix_call` and V, G, W."""
    results = (*batch, "i", "k"), (*batch, "i")
    params = profile.params(power=power)
    return Call(PAIR_MOMENT, tuple(operands), results, (working,) * 2, working, params)


def gradient_call(
    profile: Profile, operands: Sequence[Labels | None], batch: Labels, working: str
) -> Call:
    """A call on the operands of `moment_call`, of whose results only both sides' M are read."""
    results = (*batch, "i", "k"), (*batch, "j", "k"), (*batch, "k")
    params = profile.params(per_feature=False, hints=FrozenMap(unread=(2,)))
    return Call(PAIR_GRADIENT, tuple(operands), results, (working,) * 3, working, params)
