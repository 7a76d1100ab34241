"""`sinkhorn`, `sinkhorn_divergence` and `barycenter`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from xkern._contract import Array
from xkern._entry import enter
from xkern._options import OptionKeywords
from xkern._transport import barycenter as _barycenter
from xkern._transport import divergence as _divergence
from xkern._transport import sinkhorn as _sinkhorn
from xkern._transport.arguments import Stopping
from xkern._transport.barycenter import Barycenter
from xkern._transport.grid import Grid
from xkern._transport.result import Transport

__all__ = ["Barycenter", "Grid", "Transport", "barycenter", "sinkhorn", "sinkhorn_divergence"]


def sinkhorn(
    cost: Any,
    a: Array | None = None,
    b: Array | None = None,
    *,
    eps: float | Array,
    rho: Any = None,
    tol: float | None = None,
    max_iter: int = 10_000,
    n_iter: int | None = None,
    init: Sequence[Array] | None = None,
    **options: Unpack[OptionKeywords],
) -> Transport:
    """Entropic optimal transport from the weights `a`, (..., n), to the weights `b`, (..., m).

    It minimises `⟨P, C⟩ + eps·KL(P | a⊗b) + rho_a·KL(P1 | a) + rho_b·KL(Pᵀ1 | b)` over plans P,
    with `KL(p|q) = Σ p·log(p/q) − p + q`. Leading axes broadcast into a batch of problems.

    cost
        An array (..., n, m), in which `+inf` forbids a pair; a `PointCloud`; or a `Grid`.
    a, b
        Uniform with mass 1 if omitted. Weights may be zero. A balanced problem needs masses that
        are equal up to rounding, and `b` is then rescaled.
    rho
        One number or a pair. None or `inf` makes that marginal a constraint.
    tol
        The bound on `Transport.error`. The default is 1e-3 in float32 and 1e-4 in float64, or the
        rounding floor, about `ε·max|C|/eps`, if that is higher. A problem that misses it within
        `max_iter` iterations has `converged` false and gives a `ConvergenceWarning`.
    n_iter
        Run exactly this many plain iterations instead, without waiting for the device. Nothing
        then warns, and invalid weights give NaN. The same holds while a function is traced.
    init
        Potentials `(f, g)` to start from.

    Derivatives are those of the optimum, taken at the returned potentials, and their memory does
    not grow with the iterations. `xkern.options` describes the other keywords.
    """
    stopping = Stopping(tol, max_iter, n_iter)
    return enter(_sinkhorn.solve, options, cost, a, b, eps, rho, init, stopping)


def sinkhorn_divergence(
    cost: Any,
    a: Array | None = None,
    b: Array | None = None,
    *,
    eps: float | Array,
    rho: Any = None,
    tol: float | None = None,
    max_iter: int = 10_000,
    n_iter: int | None = None,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`value(a, b) − value(a, a)/2 − value(b, b)/2`, with the values and arguments of `sinkhorn`.

    Unlike the value itself it is 0 where `a` equals `b`, which suits a loss. With `rho`, which is
    one number here, `eps/2 · (Σa − Σb)²` is added. The last two terms of a `PointCloud` are between
    each set of points and itself. An array must be a symmetric cost on one support.
    """
    stopping = Stopping(tol, max_iter, n_iter)
    return enter(_divergence.solve, options, cost, a, b, eps, rho, stopping, out)


def barycenter(
    cost: Any,
    histograms: Array,
    weights: Array | None = None,
    *,
    eps: float | Array,
    debias: bool = False,
    tol: float | None = None,
    max_iter: int = 10_000,
    n_iter: int | None = None,
    **options: Unpack[OptionKeywords],
) -> Barycenter:
    """The histogram that is nearest, on average, to `histograms`, (..., k, n), of equal masses.

    It minimises `Σ w_k · min_P (⟨P, C⟩ + eps·Σ P(log P − 1))`, over plans P from histogram k to the
    barycenter, which blurs it by about `√eps`. With `debias` it minimises the weighted sum of
    `sinkhorn_divergence`, and stays sharp. `weights`, (..., k), are uniform if omitted, and are
    normalised. The other arguments are those of `sinkhorn`.
    """
    stopping = Stopping(tol, max_iter, n_iter)
    return enter(_barycenter.solve, options, cost, histograms, weights, eps, debias, stopping)
