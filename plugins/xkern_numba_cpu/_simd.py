"""Full-width vectors for jitted and traced code.

    p = pointer(address, np.float32)
    total = splat(0, p)
    for k in range(0, n, lanes(p)):
        total = fma(load(p, k, n - k), 0.5, total)
    return reduce_sum(total)

Vectors have Python's arithmetic, bitwise and comparison operators, `abs`, and `v[lane]`. A scalar
operand takes the vector's type. Comparisons give masks. Element-wise functions take scalars too.
An argument `like` is a scalar type, or any scalar, vector or pointer with that element type.

Everything is portable LLVM IR. With a `count`, loads and stores are single instructions on AVX2
and AVX-512 but a branch per lane elsewhere, so keep them to the tails of hot loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, codegen, config, types

from xkern_numba_cpu._trace import (
    Pointer,
    Value,
    Vector,
    builder,
    call,
    cast,
    element,
    llvm_type,
    reshaped,
    span,
    suffix,
    traced,
    unify,
    when,
)

_TARGET = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = frozenset(_TARGET.split(","))
X86 = binding.get_process_triple().startswith("x86_64")
AVX512 = {"+avx512f", "+avx512dq", "+avx512bw", "+avx512vl"} <= _FEATURES
INTEL_AVX512 = AVX512 and "+sse4a" not in _FEATURES
"""Only AMD's processors have that extension."""
F16C = "+f16c" in _FEATURES
"""Whether one instruction converts between float16 and float32."""
BFLOAT16_PAIRS = AVX512 and "+avx512bf16" in _FEATURES
"""Whether one instruction multiplies and adds two bfloat16 numbers in each lane of float32."""
AMX = BFLOAT16_PAIRS and {"+amx-tile", "+amx-bf16"} <= _FEATURES
"""Whether it has a matrix unit for bfloat16."""
VECTOR_BYTES = 64 if AVX512 else 32 if "+avx" in _FEATURES else 16
"""The width of a vector register."""
REGISTERS = 16 if X86 and not AVX512 else 32
"""How many vector registers there are."""
BUNDLE = 4
"""The vectors that `bundles` takes at once."""
_PROCESSOR = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
SEPARATE_ADDERS = _PROCESSOR == "znver3" and "+fma" in _FEATURES and VECTOR_BYTES == 32
"""Whether two additions are known to run beside two multiply-adds in every cycle."""


def _full(like: Any) -> Vector:
    if isinstance(like, Value) and isinstance(like.type, Vector):
        return like.type
    return Vector(element(like), VECTOR_BYTES * 8 // element(like).bitwidth)


@traced
def lanes(like: Any) -> int:
    """The number of lanes in a vector: a constant."""
    return _full(like).lanes


@traced
def splat(x: Any, like: Any) -> Any:
    """A vector with `x` in every lane."""
    return cast(x, _full(like))


@traced
def iota(like: Any) -> Any:
    """The vector 0, 1, 2, …"""
    kind = _full(like)
    return Value(kind, llvm_type(kind)([cast(i, kind.dtype).ir for i in range(kind.lanes)]))


@traced
def convert(x: Any, like: Any) -> Any:
    """`x` with another element type and the same lanes, so perhaps in several registers."""
    return cast(x, reshaped(x.type, element(like)) if isinstance(x, Value) else element(like))


@traced
def reinterpret(x: Any, like: Any) -> Any:
    """The bits of `x` as another element type of the same size."""
    kind = reshaped(x.type, element(like))
    return Value(kind, builder().bitcast(x.ir, llvm_type(kind)))


@traced
def pointer(address: Any, like: Any) -> Any:
    """A typed pointer from an integer address or another pointer. It need not be aligned."""
    kind, b = Pointer(element(like)), builder()
    if isinstance(address, Value) and isinstance(address.type, Pointer):
        return Value(kind, b.bitcast(address.ir, llvm_type(kind)))
    return Value(kind, b.inttoptr(cast(address, types.int64).ir, llvm_type(kind)))


@traced
def address_of(p: Any) -> Any:
    """A pointer as an integer."""
    return Value(types.int64, builder().ptrtoint(p.ir, ir.IntType(64)))


def pinned(p: Any, *, here: bool = False) -> Any:
    """For traced code: the pointer in a register of its own, which LLVM derives from no other.

    With `here`, LLVM cannot compute it any earlier either, and so has no need to spill it.
    """
    prototype = ir.FunctionType(p.ir.type, [p.ir.type])
    return Value(p.type, builder().asm(prototype, "", "=r,0", [p.ir], here))


@traced
def stack(count: Any, like: Any) -> Any:
    """A pointer to `count` uninitialised elements, a constant, that last until the return."""
    if isinstance(count, Value):
        raise TypeError("call `stack` from a traced function, with a Python integer")
    slot = cgutils.alloca_once(builder(), llvm_type(element(like)), size=count)
    slot.align = 64
    return Value(Pointer(element(like)), slot)


@traced
def first_lanes(count: Any, like: Any) -> Any:
    """The mask of lanes below `count`, which may be any integer."""
    kind = _full(like)
    count = minimum(maximum(cast(count, types.int64), 0), kind.lanes)
    return iota(cast(0, Vector(types.int32, kind.lanes))) < count


def _as_vector(p: Any, index: Any, kind: Vector) -> Value:
    return Value(None, builder().bitcast((p + index).ir, llvm_type(kind).as_pointer()))


@traced
def load_like(like: Any, p: Any, index: Any = 0, count: Any = None, fill: Any = 0) -> Any:
    """`load`, with as many lanes as the vector `like`, converted to its type."""
    kind = Vector(element(p), _full(like).lanes)
    source = _as_vector(p, index, kind)
    if count is None:
        return convert(Value(kind, builder().load(source.ir, align=1)), like)
    rest = cast(1, types.int32), first_lanes(count, like), cast(fill, kind)
    return convert(call(f"llvm.masked.load.{suffix(kind)}.p0", kind, source, *rest), like)


@traced
def load(p: Any, index: Any = 0, count: Any = None, fill: Any = 0) -> Any:
    """The vector at `p + index`. Lanes from `count` on are not read, and hold `fill`."""
    return load_like(p, p, index, count, fill)


@traced
def store(p: Any, index: Any, x: Any, count: Any = None) -> None:
    """Write a vector, or its first `count` lanes, at `p + index`, converted to the type of `p`."""
    x = convert(x, p)
    target = _as_vector(p, index, x.type)
    if count is None:
        builder().store(x.ir, target.ir, align=1)
    else:
        rest = cast(1, types.int32), first_lanes(count, x)
        call(f"llvm.masked.store.{suffix(x.type)}.p0", None, x, target, *rest)


def padded(count: Any, like: Any) -> Any:
    """For traced code: `count`, rounded up to whole vectors."""
    return (count + (lanes(like) - 1)) & -lanes(like)


def vectors(count: Any, like: Any) -> Iterator[tuple[Any, Any]]:
    """For traced code: loop over `count` elements by (index, count) for `load` and `store`.

    The body is traced twice: for whole vectors, with a count of None, and for the tail.
    """
    whole = count & -lanes(like)
    for index in span(0, whole, lanes(like)):
        yield index, None
    with when(whole < count):
        yield whole, count - whole


def bundles(count: Any, like: Any) -> Iterator[tuple[Any, Any]]:
    """For traced code: loop over `count` elements, padded to whole vectors, by (index, zeros).

    The zeros are as long as `BUNDLE` vectors, or at the end as one, and serve `load_like`.
    A bundle's operations are interleaved, which hides latencies that the processor alone cannot.
    """
    whole = padded(count, like) & -(BUNDLE * lanes(like))
    for start, stop, width in (0, whole, BUNDLE * lanes(like)), (whole, count, lanes(like)):
        for index in span(start, stop, width):
            yield index, cast(0, Vector(element(like), width))


@traced
def prefetch(p: Any, index: Any = 0) -> None:
    """Start loading the cache line of `p + index`, which need not be a valid address."""
    prefetch_to(1, p + index)


def prefetch_to(level: int, p: Any) -> None:
    """For traced code: `prefetch`, as far as the cache of that level."""
    _prefetch(p, 0, 4 - level)


def prefetch_to_write(p: Any) -> None:
    """For traced code: `prefetch`, and take the line away from other cores."""
    _prefetch(p, 1, 3)


def _prefetch(p: Any, writing: int, locality: int) -> None:
    hints = (cast(hint, types.int32) for hint in (writing, locality, 1))
    call("llvm.prefetch.p0", None, pointer(p, types.uint8), *hints)


def prefetch_bundle(p: Any, index: Any, like: Any) -> None:
    """For traced code: `prefetch` as many elements as `like` has lanes."""
    for at in range(0, lanes(like), 512 // element(p).bitwidth):
        prefetch(p, index + at)


@traced
def select(mask: Any, x: Any, y: Any) -> Any:
    """`x` where `mask` holds and `y` elsewhere."""
    x, y = unify(x, y)
    if isinstance(mask.type, Vector):
        x, y = (cast(z, reshaped(mask.type, element(x))) for z in (x, y))
    return Value(x.type, builder().select(mask.ir, x.ir, y.ir))


@traced
def maximum(x: Any, y: Any) -> Any:
    """The larger, or `y` if either is NaN."""
    x, y = unify(x, y)
    return select(x > y, x, y)


@traced
def minimum(x: Any, y: Any) -> Any:
    """The smaller, or `y` if either is NaN."""
    x, y = unify(x, y)
    return select(x < y, x, y)


def _elementwise(name: str, *operands: Any) -> Any:
    values = unify(*operands)
    return call(f"llvm.{name}.{suffix(values[0].type)}", values[0].type, *values)


@traced
def fma(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z`, rounded once on every processor that has the instruction."""
    return _elementwise("fmuladd", x, y, z)


@traced
def sqrt(x: Any) -> Any:
    """The correctly rounded square root."""
    return _elementwise("sqrt", x)


@traced
def rint(x: Any) -> Any:
    """The nearest integer, ties to even, as a float."""
    return _elementwise("rint", x)


@traced
def floor(x: Any) -> Any:
    """The largest integer not above `x`, as a float."""
    return _elementwise("floor", x)


@traced
def copysign(x: Any, y: Any) -> Any:
    """The magnitude of `x` with the sign of `y`."""
    return _elementwise("copysign", x, y)


def shuffle(x: Any, y: Any, order: Any) -> Any:
    """For traced code: the lanes `order`, Python integers, of `x` followed by `y`."""
    order = list(order)
    indices = ir.VectorType(ir.IntType(32), len(order))(order)
    return Value(Vector(element(x), len(order)), builder().shuffle_vector(x.ir, y.ir, indices))


@traced
def halves(x: Any) -> Any:
    """The lower and the upper half of a vector."""
    n = x.type.lanes
    return shuffle(x, x, range(n // 2)), shuffle(x, x, range(n // 2, n))


@traced
def join(low: Any, high: Any) -> Any:
    """The vector whose halves are given."""
    return shuffle(low, high, range(2 * low.type.lanes))


def joined(parts: Sequence[Any]) -> Any:
    """For traced code: one vector that starts with the lanes of all these equal parts."""
    while len(parts) > 1:
        parts = list(map(join, parts[::2], [*parts[1::2], parts[-1]]))
    return parts[0]


@traced
def reverse(x: Any) -> Any:
    """The lanes in the opposite order."""
    return shuffle(x, x, reversed(range(x.type.lanes)))


def _reduce(x: Any, combine: Any) -> Any:
    while x.type.lanes > 1:
        x = combine(*halves(x))
    return x[0]


@traced
def reduce_sum(x: Any) -> Any:
    """The sum of the lanes, as a fixed tree."""
    return _reduce(x, lambda low, high: low + high)


@traced
def reduce_max(x: Any) -> Any:
    """The largest lane of a vector without NaN."""
    return _reduce(x, maximum)


@traced
def reduce_min(x: Any) -> Any:
    """The smallest lane of a vector without NaN."""
    return _reduce(x, minimum)


@traced
def mask_bits(mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""
    bits = builder().bitcast(mask.ir, ir.IntType(mask.type.lanes))
    return Value(types.int64, builder().zext(bits, ir.IntType(64)))


@traced
def any_lane(mask: Any) -> Any:
    """Whether the mask holds in some lane."""
    return mask_bits(mask) != 0


@traced
def all_lanes(mask: Any) -> Any:
    """Whether the mask holds in every lane."""
    return mask_bits(~mask) == 0
