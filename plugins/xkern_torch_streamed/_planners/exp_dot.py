"""`exp_dot` in torch.

Each side of a term, an exponential times a weight, is split into a mantissa and an integer power
of two, so a term needs no exponential of its own and nothing overflows before the last step. (The
log form has no weights, and keeps its exponents as they are.) A tile's sums travel in the same
form. Arithmetic is float64 where the device has it, which TF32 settings do not touch.

On the CPU a float32 tile is first tried as one matrix product. Choosing the rows to redo reads
values, which would make the host wait for a GPU, so other devices always sum term by term.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from xkern.plugin import ArrayPlan, Decline, Spec, TileKernel
from xkern_torch_streamed._tiles import plan_tiles

_LN2 = math.log(2)
# Arrays of an operand's size that are alive at once, and how far CUDA's allocator rounds each up.
_TEMPORARIES = 12
_ALLOCATION_UNIT = 512
# A float64 product this large owes less than 2⁻⁶⁰ of itself to each factor that was raised to
# the floor of 2⁻⁵⁰⁰, for sums of up to 2³² terms.
_CERTAIN = 2.0**-400


class _Split(NamedTuple):
    """`mantissa · base^power`. A masked entry has mantissa 0 and power −inf."""

    mantissa: torch.Tensor
    power: torch.Tensor


def plan(spec: Spec) -> ArrayPlan | Decline:
    return plan_tiles(spec, lambda spec: _ExpDot(spec).kernel())


class _ExpDot:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.log = spec, spec.params["log"]
        self.dtype = torch.float32 if spec.device.kind == "mps" else torch.float64
        self.range = 60 if self.dtype == torch.float32 else 500
        self.by_product = spec.device.kind == "cpu" and spec.working == "float32"

    def kernel(self) -> TileKernel:
        return TileKernel(self.compute, self.tile_bytes, self.merge, self.finish)

    def tile_bytes(self, tile: Mapping[str, int]) -> int:
        g, i, j, k = (tile[axis] for axis in "gijk")
        sides = g * (i * k + k * j + i * j)
        terms = sides if self.by_product else g * i * k * j
        rounding = 0 if self.spec.device.kind == "cpu" else 4 * _TEMPORARIES * _ALLOCATION_UNIT
        return self.dtype.itemsize * (_TEMPORARIES * sides + 3 * terms) + rounding

    def compute(self, operands: Sequence[torch.Tensor | None]) -> _Split:
        device, params = next(x.device for x in operands if x is not None), self.spec.params
        left, right, outer = (
            self.split(
                operands[at], sign, operands[at + 3], device, at == 2 or params["zero_masks"]
            )
            for at, sign in enumerate(params["signs"])
        )
        g = max(len(left.power), len(right.power))
        k = max(left.power.shape[2], right.power.shape[1])
        left = _Split(*(x.expand(g, -1, k) for x in left))
        right = _Split(*(x.expand(g, k, -1) for x in right))
        total = self.product(left, right) if self.by_product else self.by_terms(left, right)
        mantissa, power = total.mantissa * outer.mantissa, total.power + outer.power
        # An infinite outer factor meets each term, not just their sum.
        infinite = outer.mantissa.isinf()
        weighted = operands[3] is not None or operands[4] is not None
        if weighted and (device.type != "cpu" or infinite.any()):
            mantissa.masked_fill_(infinite & self.signs_differ(left, right), math.nan)
        return _Split(mantissa.masked_fill_(power == -math.inf, 0), power)

    def signs_differ(self, left: _Split, right: _Split) -> torch.Tensor:
        """Whether the terms that are not masked have both signs, or a zero among them."""
        count = torch.bmm(*((x.power > -math.inf).to(self.dtype) for x in (left, right)))
        return torch.bmm(left.mantissa.sign(), right.mantissa.sign()).abs_() != count

    def split(
        self,
        exponent: torch.Tensor | None,
        sign: int,
        weight: torch.Tensor | None,
        device: torch.device,
        zero_masks: bool,
    ) -> _Split:
        if exponent is None:
            x = torch.zeros((1, 1, 1), dtype=self.dtype, device=device)
        else:
            x = exponent.detach().to(self.dtype) * sign
        masked = x == -math.inf
        limit = torch.finfo(self.dtype).max / 4
        if self.log:
            power = x.nan_to_num(0, 0, 0)
            mantissa = torch.where(x.isfinite(), 1, x)
        else:
            power = (x.nan_to_num(0, 0, 0).clamp_(-limit / 2, limit / 2) / _LN2).round_()
            mantissa = torch.where(x.isfinite(), (x - power * _LN2).clamp_(-1, 1).exp_(), x)
        if weight is not None:
            fraction, scale = torch.frexp(weight.detach().to(self.dtype))
            mantissa, power = mantissa * fraction, power + scale.where(fraction.isfinite(), 0)
            if zero_masks:
                masked = masked | (fraction == 0)
            else:
                power = power.masked_fill_(fraction == 0, -limit)
        return _Split(mantissa.masked_fill_(masked, 0), power.masked_fill_(masked, -math.inf))

    def below(self, power: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
        """`base^(power − top)`, with a floor, so that an infinite mantissa stays infinite."""
        gap = power - top.nan_to_num(neginf=0)
        if self.log:
            return gap.clamp_(min=-self.range * _LN2).exp_()
        return gap.clamp_(min=-self.range).exp2_()

    def by_terms(self, left: _Split, right: _Split) -> _Split:
        power = left.power[..., None] + right.power[:, None]
        top = power.amax(2, keepdim=True)
        terms = self.below(power, top).mul_(left.mantissa[..., None]).mul_(right.mantissa[:, None])
        return _Split(terms.masked_fill_(power == -math.inf, 0).sum(2), top.squeeze(2))

    def product(self, left: _Split, right: _Split) -> _Split:
        rows, columns = left.power.amax(2, keepdim=True), right.power.amax(1, keepdim=True)
        mantissa = torch.bmm(
            self.below(left.power, rows).mul_(left.mantissa),
            self.below(right.power, columns).mul_(right.mantissa),
        )
        total = _Split(mantissa, rows + columns)
        certain = mantissa.isfinite() & (mantissa.abs() >= _CERTAIN)
        redo = (~certain).any(2).any(0).nonzero()[:, 0]
        (_, i, j), k = mantissa.shape, left.power.shape[2]
        for part in redo.split(1 + i // j + i // k) if len(redo) else ():
            exact = self.by_terms(_Split(*(x[:, part] for x in left)), right)
            total.mantissa[:, part], total.power[:, part] = exact
        # Merging floors what is far below the larger power, so that power must mean its size.
        fraction, scale = torch.frexp(total.mantissa)
        scale = scale.where(fraction.isfinite(), 0).to(self.dtype)
        return _Split(fraction, total.power + scale * (_LN2 if self.log else 1))

    def merge(self, first: _Split, second: _Split) -> _Split:
        top = torch.maximum(first.power, second.power)
        a, b = (self.below(x.power, top).mul_(x.mantissa) for x in (first, second))
        return _Split(a.add_(b), top)

    def finish(self, total: _Split) -> tuple[torch.Tensor]:
        if self.log:
            value = total.mantissa.log() + total.power
        else:
            # Three factors reach across the whole range, and none of them is 0 or infinite.
            power = total.power.clamp(-6 * self.range, 6 * self.range)
            third = (power / 3).round_()
            value = total.mantissa * third.exp2() * third.exp2() * (power - 2 * third).exp2_()
            value *= self.spec.params["sign"]
        return (value.to(getattr(torch, self.spec.results[0].dtype)),)
