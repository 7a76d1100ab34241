"""Inner products with three multiplications for four features, where adders would stand idle.

Winograd's `x₀y₀ + x₁y₁ = (x₀ + y₁)(x₁ + y₀) − x₀x₁ − y₀y₁` trades a multiplication for two
additions. The last two terms belong to one point each, so packing folds them into its norm. The
rounding error is a few ε of `‖x‖² + ‖y‖²`, as a distance allows and a dot-product kernel does not.

Of every four features, a panel's first vector pairs the first two, and its second vector the last
two. Taking turns leaves registers for ten sums. The loop is written in assembly because it needs
all 16, and LLVM spills sums.
"""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir

from xkern_numba_cpu._pair_blocks import sum_along
from xkern_numba_cpu._simd import fma, lanes, load, reduce_sum, shuffle, splat
from xkern_numba_cpu._trace import Value, Variable, builder, element, span

LINES = 5
RUN = 128
"""The most features in one sum. It rounds 96 times, and the bound has grown by √2 since 64."""

binding.initialize_native_asmparser()


def paired_sums(x: Any, y: Any, pitch: Any, lines: int, count: Any) -> list[Any]:
    """`Σ x·y` with the surplus of both, for each of some points and each vector of a panel of two.

    The points start at `y`, `pitch` apart. `count` is a multiple of 4.
    """
    zero, size = splat(0, x), element(x).bitwidth // 8
    kind, vector_bytes = "s" if size == 4 else "d", size * lanes(x)
    # The operands are the sums, six vectors to work in, three pointers that move, and the inputs.
    n = 2 * lines
    plain0, plain1, paired0, paired1, y0, y1, *integers = (f"${n + r}" for r in range(14))
    moving, first, fourth, _, _, _, step, end = integers
    rows = [first, f"{first},{step}", f"{first},{step},2", fourth, f"{fourth},{step}"][:lines]
    code = [f"vxorps ${r}, ${r}, ${r}" for r in range(n)]
    code += [f"cmp {end}, {first}", "je 2f", ".p2align 5", "1:"]
    for turn, k in enumerate((0, 2)):
        for side, registers in ((1 - turn, (plain0, plain1)), (turn, (paired0, paired1))):
            for next_, register in enumerate(registers):
                offset = (2 * (k + next_) + side) * vector_bytes
                code.append(f"vmovups {offset}({moving}), {register}")
        for line, row in enumerate(rows):
            plain, paired = f"${2 * line + 1 - turn}", f"${2 * line + turn}"
            code += [
                f"vbroadcasts{kind} {k * size}({row}), {y0}",
                f"vbroadcasts{kind} {(k + 1) * size}({row}), {y1}",
                f"vfmadd231p{kind} {y0}, {plain0}, {plain}",
                f"vfmadd231p{kind} {y1}, {plain1}, {plain}",
                f"vaddp{kind} {paired1}, {y0}, {y0}",
                f"vaddp{kind} {paired0}, {y1}, {y1}",
                f"vfmadd231p{kind} {y0}, {y1}, {paired}",
            ]
    code += [f"add $${8 * vector_bytes}, {moving}"]
    code += [f"add $${4 * size}, {row}" for row in (first, fourth)]
    code += [f"cmp {end}, {first}", "jne 1b", "2:"]
    inputs = [z.ir for z in (x, y, y + 3 * pitch, pitch * size, y + count)]
    outputs = ir.LiteralStructType([zero.ir.type] * (n + 6) + [x.ir.type] * 3)
    constraints = ["=&x"] * (n + 6) + ["=&r"] * 3 + [str(n + 6 + r) for r in range(3)]
    constraints += ["r", "r", "~{flags}", "~{memory}"]
    prototype = ir.FunctionType(outputs, [z.type for z in inputs])
    results = builder().asm(prototype, "\n".join(code), ",".join(constraints), inputs, True)
    return [Value(zero.type, builder().extract_value(results, r)) for r in range(n)]


def surplus_of_rows(x: Any, pitch: Any, turn: Any, start: Any, stop: Any) -> Any:
    """`2·Σ x₀x₁` over a range of features, for the vector of a panel that has this `turn`."""
    total = Variable(splat(0, x))
    for k in span(start + 2 * turn, stop, 4):
        total.value = fma(load(x, k * pitch), load(x, (k + 1) * pitch), total.value)
    return total.value * 2


def surplus_of_point(y: Any, count: Any) -> list[Any]:
    """`2·Σ y₀y₁` for each turn."""
    every = range(lanes(y))

    def factors(k: Any, rest: Any) -> tuple[Any, Any]:
        part = load(y, k, rest)
        return part, shuffle(part, part, [lane ^ 1 for lane in every])

    total = sum_along(count, y, factors)
    turns = ([lane for lane in every if lane // 2 % 2 == turn] for turn in range(2))
    return [reduce_sum(shuffle(total, total, own)) for own in turns]
