"""Vector and pointer types for Numba, and `traced`, which turns a formula into an intrinsic.

A traced function runs at compile time on `Value`s, whose operators emit LLVM instructions. Python
loops and conditions in it are therefore unrolled; `span`, `when` and `Variable` are their run-time
counterparts. Jitted functions and other traced functions can call it.

An operation has the type of its first vector operand, else of its first floating operand, else of
its first `Value`. The other operands are converted, so constants never widen float32.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.datamodel import default_manager, models
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, register_model


class Vector(types.Type):
    """`lanes` numbers in registers. With a boolean `dtype` it is a mask."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"xkern_vector({dtype}, {lanes})")


class Pointer(types.Type):
    """The address of elements of `dtype`. It supports `p[i]`, `p[i] = x` and `p + i`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"xkern_pointer({dtype})")


def element(kind: Any) -> Any:
    """The scalar type of a value, of a vector or pointer type, or of a scalar type."""
    kind = kind.type if isinstance(kind, Value) else kind
    return kind.dtype if isinstance(kind, Vector | Pointer) else kind


def reshaped(kind: Any, dtype: Any) -> Any:
    """The type with the lanes of `kind` and elements of `dtype`."""
    return Vector(dtype, kind.lanes) if isinstance(kind, Vector) else dtype


def llvm_type(kind: Any) -> Any:
    """How LLVM spells a Numba type."""
    if isinstance(kind, Vector):
        return ir.VectorType(llvm_type(kind.dtype), kind.lanes)
    if isinstance(kind, Pointer):
        return llvm_type(kind.dtype).as_pointer()
    if isinstance(kind, types.Float):
        return ir.FloatType() if kind.bitwidth == 32 else ir.DoubleType()
    return ir.IntType(1 if isinstance(kind, types.Boolean) else kind.bitwidth)


@register_model(Vector)
@register_model(Pointer)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, llvm_type(kind))


# The builders of the functions being traced. Numba's compiler lock guards it.
_builders: list[Any] = []


def builder() -> Any:
    """The LLVM builder that traced code is writing to."""
    return _builders[-1]


@contextlib.contextmanager
def _writing_to(target: Any) -> Iterator[None]:
    _builders.append(target)
    try:
        yield
    finally:
        _builders.pop()


def cast(x: Any, kind: Any) -> Value:
    """Convert a value or Python number to `kind`, repeating a scalar across the lanes."""
    b, target, to = builder(), llvm_type(kind), element(kind)
    if not isinstance(x, Value):
        number = float(x) if isinstance(to, types.Float) else int(x)
        constant = ir.Constant(llvm_type(to), number)
        lanes = [constant] * kind.lanes if isinstance(kind, Vector) else None
        return Value(kind, ir.Constant(target, lanes) if lanes else constant)
    if x.type == kind:
        return x
    if isinstance(kind, Vector) and not isinstance(x.type, Vector):
        one = b.insert_element(target(ir.Undefined), cast(x, to).ir, ir.IntType(32)(0))
        zeros = ir.VectorType(ir.IntType(32), kind.lanes)(None)
        return Value(kind, b.shuffle_vector(one, one, zeros))
    if reshaped(x.type, to) != kind:
        raise errors.TypingError(f"cannot convert {x.type} to {kind}")
    source = element(x)
    if isinstance(to, types.Boolean):
        return x != 0
    signed = getattr(source, "signed", False)
    widens = getattr(source, "bitwidth", 1) < to.bitwidth
    if isinstance(source, types.Float) and isinstance(to, types.Float):
        convert = b.fpext if widens else b.fptrunc
    elif isinstance(source, types.Float):
        convert = b.fptosi if to.signed else b.fptoui
    elif isinstance(to, types.Float):
        convert = b.sitofp if signed else b.uitofp
    else:
        convert = (b.sext if signed else b.zext) if widens else b.trunc
    return Value(kind, convert(x.ir, target))


def unify(*operands: Any) -> list[Value]:
    """Convert operands to the type of the operation on them."""
    kinds = [x.type for x in operands if isinstance(x, Value)] or list(map(_type_of, operands))
    kind = min(kinds, key=lambda k: (not isinstance(k, Vector), not isinstance(k, types.Float)))
    return [cast(x, kind) for x in operands]


def _arithmetic(floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        if isinstance(self.type, Pointer) and signed == "add":
            return Value(self.type, builder().gep(self.ir, [cast(other, types.int64).ir]))
        x, y = unify(other, self) if swap else unify(self, other)
        dtype = element(x)
        integer = signed if getattr(dtype, "signed", False) else unsigned or signed
        name = floating if isinstance(dtype, types.Float) else integer
        if not name or isinstance(x.type, Pointer):
            raise errors.TypingError(f"{x.type} has no operation {floating or signed}")
        return Value(x.type, getattr(builder(), name)(x.ir, y.ir))

    return method


def _comparison(symbol: str) -> Any:
    def method(self: Value, other: Any) -> Value:
        (x, y), b = unify(self, other), builder()
        if isinstance(element(x), types.Float):
            compare = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered
        else:
            compare = b.icmp_signed if getattr(element(x), "signed", False) else b.icmp_unsigned
        return Value(reshaped(x.type, types.boolean), compare(symbol, x.ir, y.ir))

    return method


class Value:
    """A scalar, vector or pointer of the function being traced. `//` and `%` truncate, as in C."""

    def __init__(self, kind: Any, value: Any) -> None:
        self.type, self.ir = kind, value

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(s) for s in ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")
    __ne__ = _comparison("!=")

    def __neg__(self) -> Value:
        floating = isinstance(element(self), types.Float)
        return Value(self.type, builder().fneg(self.ir)) if floating else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if isinstance(element(self), types.Boolean) else -1)

    def __abs__(self) -> Value:
        if isinstance(element(self), types.Float):
            return call(f"llvm.fabs.{suffix(self.type)}", self.type, self)
        return Value(self.type, builder().select((self < 0).ir, (-self).ir, self.ir))

    def __getitem__(self, index: Any) -> Value:
        if isinstance(self.type, Vector):
            lane = builder().extract_element(self.ir, cast(index, types.int32).ir)
            return Value(element(self), lane)
        return Value(element(self), builder().load((self + index).ir, align=1))

    def __setitem__(self, index: Any, x: Any) -> None:
        builder().store(cast(x, element(self)).ir, (self + index).ir, align=1)

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known until run time; use `when` or `select`")


def suffix(kind: Any) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    lanes = f"v{kind.lanes}" if isinstance(kind, Vector) else ""
    return (
        f"{lanes}{'f' if isinstance(element(kind), types.Float) else 'i'}{element(kind).bitwidth}"
    )


def call(name: str, result: Any, *arguments: Value) -> Any:
    """Call an LLVM intrinsic or C function. `result` is its type, or None."""
    returned = ir.VoidType() if result is None else llvm_type(result)
    prototype = ir.FunctionType(returned, [x.ir.type for x in arguments])
    function = cgutils.get_or_insert_function(builder().module, prototype, name)
    value = builder().call(function, [x.ir for x in arguments])
    return None if result is None else Value(result, value)


def call_at(address: Value, result: Any, *arguments: Value) -> Any:
    """Call the C function at that integer address."""
    prototype = ir.FunctionType(llvm_type(result), [x.ir.type for x in arguments])
    function = builder().inttoptr(address.ir, prototype.as_pointer())
    return Value(result, builder().call(function, [x.ir for x in arguments]))


class Variable:
    """A value that changes inside `span` or `when`: read and assign `.value`."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._slot = cgutils.alloca_once(builder(), llvm_type(initial.type))
        self.value = initial

    @property
    def value(self) -> Any:
        return Value(self._type, builder().load(self._slot))

    @value.setter
    def value(self, x: Any) -> None:
        builder().store(cast(x, self._type).ir, self._slot)


def span(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    """A run-time `range` with a positive step, which LLVM neither unrolls nor vectorises.

    If `stop` is a `Variable`, the body may lower it to leave early.
    """
    b, index = builder(), Variable(cast(start, types.int64))
    head, body, end = (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    current = index.value
    b.cbranch((current < (stop.value if isinstance(stop, Variable) else stop)).ir, body, end)
    b.position_at_end(body)
    yield current
    index.value = current + step
    hint = b.module.add_metadata(["llvm.loop.disable_nonforced"])
    # A loop's metadata must list itself first, which llvmlite has no way to ask for.
    loop = ir.MDValue(b.module, [hint], name=str(len(b.module.metadata)))
    loop.operands = (loop, hint)
    b.branch(head).set_metadata("llvm.loop", loop)
    b.position_at_end(end)


def when(condition: Value, likely: bool | None = None) -> Any:
    """A run-time `if`, as a context manager."""
    return builder().if_then(condition.ir, likely=likely)


def either(condition: Value, likely: bool | None = None) -> Any:
    """A run-time `if` with an `else`: `with either(c) as (then, otherwise)`."""
    return builder().if_else(condition.ir, likely=likely)


def _leaves(x: Any) -> list[Value]:
    if isinstance(x, tuple):
        return [leaf for item in x for leaf in _leaves(item)]
    if isinstance(x, Value):
        return [x]
    return [cast(x, types.boolean if isinstance(x, bool) else _type_of(x))]


def _rebuild(x: Any, leaves: Iterator[Value]) -> Any:
    if not isinstance(x, tuple):
        return next(leaves)
    return getattr(x, "_make", tuple)([_rebuild(item, leaves) for item in x])


def procedure(function: Callable[..., None], *arguments: Any, **constants: Any) -> ir.Function:
    """A traced procedure, which must not be a closure, as a C function of such arguments.

    It is emitted once per module. Each set of keywords makes its own copy.
    """
    values, module = _leaves(arguments), builder().module
    variant = hashlib.sha256(repr(([x.type for x in values], constants)).encode()).hexdigest()
    name = f"{function.__module__}.{function.__name__}.{variant[:16]}"
    if name not in module.globals:
        prototype = ir.FunctionType(ir.VoidType(), [x.ir.type for x in values])
        made = ir.Function(module, prototype, name)
        made.linkage = "linkonce_odr"
        made.attributes.add("noinline")
        received = (Value(x.type, y) for x, y in zip(values, made.args, strict=True))
        with _writing_to(ir.IRBuilder(made.append_basic_block())):
            function(*_rebuild(arguments, received), **constants)
            builder().ret_void()
    return module.globals[name]


def outlined(function: Callable[..., None]) -> Callable[..., None]:
    """Make a traced function call its `procedure`. Positional arguments are passed at run time."""

    @functools.wraps(function)
    def caller(*arguments: Any, **constants: Any) -> None:
        call(procedure(function, *arguments, **constants).name, None, *_leaves(arguments))

    return caller


class _Record:
    """A record whose fields are read as values, or as pointers if they are arrays."""

    def __init__(self, kind: Any, data: Any) -> None:
        raw = Pointer(types.uint8)
        self._type, self._data = kind, Value(raw, builder().bitcast(data, llvm_type(raw)))

    def __getattr__(self, name: str) -> Value:
        field = self._type.typeof(name)
        kind = Pointer(getattr(field, "dtype", field))
        start = self._data + self._type.offset(name)
        p = Value(kind, builder().bitcast(start.ir, llvm_type(kind)))
        return p if isinstance(field, types.Array) else p[0]


def _wrap(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        items = [_wrap(k, builder().extract_value(value, i)) for i, k in enumerate(kind)]
        named = isinstance(kind, types.BaseNamedTuple)
        return kind.instance_class(*items) if named else tuple(items)
    if isinstance(kind, types.Record):
        return _Record(kind, value)
    if isinstance(kind, types.NumberClass):
        return kind.instance_type
    return None if kind == types.none else Value(kind, value)


def _type_of(result: Any) -> Any:
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_type_of(item) for item in result], type(result))
    if isinstance(result, int | float):
        return types.int64 if isinstance(result, int) else types.float64
    return types.none if result is None else result.type


def _unwrap(context: Any, result: Any) -> Any:
    if isinstance(result, tuple):
        items = [_unwrap(context, item) for item in result]
        return context.make_tuple(builder(), _type_of(result), items)
    return context.get_dummy_value() if result is None else cast(result, _type_of(result)).ir


def _register(key: Any, function: Any, accepts: Any, patterns: list[tuple[Any, ...]]) -> None:
    @functools.cache
    def result_type(kinds: tuple[Any, ...]) -> Any:
        parameters = [default_manager[kind].get_value_type() for kind in kinds]
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "trial")
        with _writing_to(ir.IRBuilder(trial.append_basic_block())):
            return _type_of(function(*map(_wrap, kinds, trial.args)))

    class Template(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            if keywords or not accepts(arguments):
                return None
            kinds = tuple(types.unliteral(kind) for kind in arguments)
            return signature(result_type(kinds), *kinds)

    def lower(context: Any, target: Any, sig: Any, arguments: Any) -> Any:
        with _writing_to(target):
            return _unwrap(context, function(*map(_wrap, sig.args, arguments)))

    Template.key = key
    infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lower)


def traced(function: Callable[..., Any]) -> Any:
    """Let jitted code call a function of `Value`s, with positional arguments.

    Tuples and records arrive as such, and a type such as `np.float32` as Numba's. It may return
    values, numbers, tuples of them, or nothing.
    """
    _register(function, function, lambda kinds: True, [(types.VarArg(types.Any),)])
    return function


def _register_operators() -> None:
    def has_vector(kinds: Any) -> bool:
        return any(isinstance(kind, Vector) for kind in kinds)

    def on(*classes: type) -> Any:
        return lambda kinds: bool(kinds) and isinstance(kinds[0], classes)

    pairs = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    pairs += [(Vector, types.Boolean), (types.Boolean, Vector)]
    for name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift"):
        for key in (name, "i" + name.rstrip("_")):
            _register(getattr(operator, key), getattr(operator, name), has_vector, pairs)
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        _register(getattr(operator, name), getattr(operator, name), has_vector, pairs)
    for unary in (operator.neg, operator.invert, abs):
        _register(unary, unary, has_vector, [(Vector,)])
    for add in (operator.add, operator.iadd):
        _register(add, operator.add, on(Pointer), [(Pointer, types.Integer)])
    indexed = [(Pointer, types.Integer), (Vector, types.Integer)]
    _register(operator.getitem, operator.getitem, on(Pointer, Vector), indexed)
    _register(operator.setitem, operator.setitem, on(Pointer), [(*indexed[0], types.Any)])


_register_operators()
