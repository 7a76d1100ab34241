"""What the spec of a pair primitive asks for, and its names in CUDA."""

from __future__ import annotations

import dataclasses
from typing import Any

from xkern.plugin import Layout, Spec
from xkern_cupy_rawkernel._runtime import CTYPE

X, Y, SIGMA, GAMMA, BETA, C, D, V, G, W = range(10)
# The operand that `pair_gradient_given` adds.
S = W + 1
# In a `Window`, the addresses of two results and of the scratch follow.
RESULT, SCRATCH = W + 1, W + 3
# The results of `pair_gradient` that follow the moments of X and Y.
TOTALS, PRODUCT = 2, 3

_KINDS = {
    "gaussian": "kGaussian",
    "laplacian": "kLaplacian",
    "matern32": "kMatern32",
    "matern52": "kMatern52",
    "gaussian_cost": "kGaussianCost",
    "laplacian_cost": "kLaplacianCost",
    "squares": "kSquares",
    "polynomial": "kPolynomial",
    "tanh": "kTanh",
}


def is_log(spec: Spec) -> bool:
    return bool(spec.params.get("log"))


def power_of(spec: Spec) -> int:
    return int(spec.params.get("power", 0))


def has_offsets(spec: Spec) -> bool:
    return is_log(spec) or spec.operands[C] is not None or spec.operands[D] is not None


def is_exact(spec: Spec) -> bool:
    """Whether an expansion must repair the pairs for which it cancels."""
    return not (spec.params["profile"] == "gaussian" and has_offsets(spec))


def is_dense(spec: Spec) -> bool:
    return spec.primitive in ("pair_moment", "pair_gradient") and spec.operands[W] is not None


def given_scores(spec: Spec) -> Layout | None:
    return spec.operands[S] if len(spec.operands) > S else None


def without_scores(spec: Spec) -> Spec:
    return dataclasses.replace(spec, operands=spec.operands[:S], operand_axes=spec.operand_axes[:S])


def scores_params(spec: Spec) -> dict[str, Any]:
    """Those of a `pair_matrix` of s itself, as exact as the spec's profile needs it."""
    if spec.params["form"] == "dot":
        return {"form": "dot", "profile": "polynomial", "degree": 1, "like": None}
    like = None if has_offsets(spec) else spec.params["profile"]
    return {"form": "distance", "profile": "squares", "degree": 0, "like": like}


def unread_of(spec: Spec) -> tuple[int, ...]:
    return tuple(spec.hints.get("unread", ()))


def has_product(spec: Spec) -> bool:
    """Whether a moment gives K V in place of R, as `pair_gradient` asks."""
    return "with_product" in spec.params


def vector_count(spec: Spec) -> int:
    return 1 if is_dense(spec) else spec.sizes.get("t", 1)


def profile_of(spec: Spec) -> str:
    name = spec.params["profile"]
    degree = spec.params["degree"] if name == "polynomial" else 0
    offsets = str(has_offsets(spec)).lower()
    like = f", {_KINDS[spec.params['like']]}" if spec.params.get("like") else ""
    return f"Profile<{CTYPE[spec.working]}, {_KINDS[name]}, {offsets}, {degree}{like}>"


def type_of(spec: Spec, operand: int) -> str:
    layout = spec.operands[operand]
    assert layout is not None
    return CTYPE[layout.dtype]
