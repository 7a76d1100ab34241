"""`scan` in torch. The core composes `rrnn` and the backward passes from it.

Many channels take their steps together, one at a time. Few long sequences are cut into about √t
chunks, which then count as channels: the chunks are summarised in float64, a scan of the summaries
gives the state in which each begins, and then they take their steps. Sequences whose summaries
went out of range are run again step by step. Finding those reads values, which on a GPU would be a
wait, so only the host uses chunks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from xkern.plugin import ArrayPlan, Decline, Spec, TileKernel
from xkern_torch_streamed._tiles import plan_tiles

_OPERATIONS = {
    "real": (torch.mul, torch.add),
    "log": (torch.add, torch.logaddexp),
    "max-plus": (torch.add, torch.maximum),
    "max-times": (torch.mul, torch.maximum),
}
# The most channels and the fewest steps for chunks.
_MAX_CHANNELS = 2048
_MIN_STEPS = 256
# Beyond this gain, a real summary may be the difference of two huge numbers where the loop's state
# stays small.
_MAX_GAIN = 2.0**20
_FLOAT64 = torch.finfo(torch.float64)
_COPIES = 8
_ALLOCATION_UNIT = 512


def plan(spec: Spec) -> ArrayPlan | Decline:
    return plan_tiles(spec, lambda spec: _Scan(spec).kernel())


class _Scan:
    """Its loops take tensors with time first."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.dtype = spec, getattr(torch, spec.working)
        self.times, self.plus = _OPERATIONS[spec.params["semiring"]]
        self.multiplies = self.times is torch.mul
        self.zero = 0.0 if self.multiplies else -math.inf

    def kernel(self) -> TileKernel:
        return TileKernel(self.compute, self.tile_bytes)

    def tile_bytes(self, tile: Mapping[str, int]) -> int:
        rounding = 0 if self.spec.device.kind == "cpu" else 2 * _COPIES * _ALLOCATION_UNIT
        return math.prod(tile.values()) * self.dtype.itemsize * _COPIES + rounding

    def compute(self, operands: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor]:
        gate, x, *initial = (a.detach().to(self.dtype) for a in operands if a is not None)
        start = initial[0] if initial else x.new_full((), self.zero)
        gate, x, start = torch.broadcast_tensors(gate, x, start[..., None])
        gate, x, start = gate.movedim(-1, 0), x.movedim(-1, 0), start[..., 0]
        reverse = self.spec.params["reverse"]
        if reverse:
            gate, x = gate.flip(0), x.flip(0)
        states = (self.chunked if self.worth_chunks(x) else self.loop)(gate, x, start)
        states = states.flip(0) if reverse else states
        return (states.movedim(0, -1).to(getattr(torch, self.spec.results[0].dtype)),)

    def worth_chunks(self, x: torch.Tensor) -> bool:
        return x.is_cpu and len(x) >= _MIN_STEPS and x[0].numel() <= _MAX_CHANNELS

    def loop(self, gate: torch.Tensor, x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        states = x.new_empty(x.shape)
        for t in range(len(x)):
            state = self.plus(self.times(gate[t], state), x[t], out=states[t])
        return states

    def chunked(self, gate: torch.Tensor, x: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        length = math.isqrt(len(x))
        whole = len(x) // length * length
        gates, inputs = (a[:whole].unflatten(0, (-1, length)).transpose(0, 1) for a in (gate, x))
        gain, value = gates[0].double(), inputs[0].double()
        underflows = self.multiplies and self.dtype == torch.float64
        for t in range(1, length):
            wide = gates[t].double()
            if underflows:
                gain = gain.masked_fill(gain.abs() < _FLOAT64.tiny, 0)
            gain = self.times(wide, gain)
            value = self.plus(self.times(wide, value), inputs[t].double())
        if self.plus is torch.add:
            value = value.masked_fill(gain.abs() > _MAX_GAIN, math.nan)
        ends = self.loop(gain, value, start.double()).to(self.dtype)
        body = self.loop(gates, inputs, torch.cat([start[None], ends[:-1]]))
        states = x.new_empty(x.shape)
        states[:whole].unflatten(0, (-1, length)).copy_(body.transpose(0, 1))
        states[whole:] = self.loop(gate[whole:], x[whole:], body[-1, -1])
        final = torch.cat([body[-1], states[-1:]])
        doubtful = ~((final.abs() if self.multiplies else final) < math.inf).all(0)
        if underflows:
            # A gain can underflow where no state does. The chunk then ends elsewhere than foretold.
            apart = (body[-1] - ends).abs() > 2 * _FLOAT64.eps * ends.abs() + _FLOAT64.tiny
            doubtful |= (apart & (gain.abs() < _FLOAT64.tiny)).any(0)
        if doubtful.any():
            states[:, doubtful] = self.loop(gate[:, doubtful], x[:, doubtful], start[doubtful])
        return states
