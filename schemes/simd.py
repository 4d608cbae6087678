"""SIMD vectors of float32 or unsigned integers for numba, which LLVM maps onto the processor's vector unit."""

import operator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_INT = ir.IntType(32)


def kernel(function: Any) -> Any:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No writable cache folder: compile on every start.
        return numba.njit(**options)(function)


inline = numba.njit(error_model="numpy", forceinline=True)


class Lanes(types.Type):
    def __init__(self, width: int, dtype: Any) -> None:
        self.width, self.dtype = width, dtype
        super().__init__(f"Lanes{width}x{dtype}")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.width))


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _spread(builder: Any, value: Any, width: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, _INT(0))
    return _shuffle(builder, single, [0] * width)


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, width: int) -> Any:
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    return builder.bitcast(start, ir.VectorType(context.get_data_type(kind.dtype), width).as_pointer())


def loader(width: int) -> Any:
    @intrinsic
    def load(_typing: Any, array: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            address = _address(context, builder, array, arguments[0], arguments[1], width)
            return builder.load(address, align=4, typ=ir.VectorType(context.get_data_type(array.dtype), width))

        return Lanes(width, array.dtype)(array, types.intp), generate

    return load


@intrinsic
def store(_typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """An integer array gets the lanes truncated."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        value = arguments[2]
        if vector.dtype == types.float32 != array.dtype:
            value = builder.fptosi(value, ir.VectorType(_INT, vector.width))
        if array.dtype.bitwidth < vector.dtype.bitwidth:
            value = builder.trunc(value, ir.VectorType(ir.IntType(array.dtype.bitwidth), vector.width))
        builder.store(value, _address(context, builder, array, arguments[0], arguments[1], vector.width), align=1)

    return types.void(array, types.intp, vector), generate


def _binary(of_floats: Any, of_integers: Any = None) -> Any:
    """The second operand may be a number."""

    @intrinsic
    def apply(_typing: Any, a: Any, b: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            emit = of_floats if a.dtype == types.float32 else of_integers
            return emit(builder, arguments[0], _spread(builder, arguments[1], a.width))

        return a(a, b if isinstance(b, Lanes) else a.dtype), generate

    return apply


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _define_operator(symbol: Any, *emitters: Any) -> None:
    apply = _binary(*emitters)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Lanes) else None)


_define_operator(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_define_operator(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define_operator(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.and_, None, ir.IRBuilder.and_)
_define_operator(operator.rshift, None, ir.IRBuilder.lshr)
# Where the first operand is NaN, these give the second.
larger = _binary(_larger)
smaller = _binary(_smaller, lambda builder, a, b: builder.select(builder.icmp_unsigned("<", a, b), a, b))


def _fold(builder: Any, vector: Any, emit: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        lanes = list(range(2 * half))
        vector = emit(builder, _shuffle(builder, vector, lanes[:half]), _shuffle(builder, vector, lanes[half:]))
    return builder.extract_element(vector, _INT(0))


def _reduction(emit: Any) -> Any:
    @intrinsic
    def reduce(_typing: Any, vector: Any) -> Any:
        return types.float32(vector), lambda _context, builder, _signature, values: _fold(builder, values[0], emit)

    return reduce


total, largest, smallest = _reduction(ir.IRBuilder.fadd), _reduction(_larger), _reduction(_smaller)


@intrinsic
def where_equal(_typing: Any, keys: Any, key: Any, values: Any) -> Any:
    """The value in the first lane that holds the key."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        hits = builder.fcmp_ordered("==", arguments[0], _spread(builder, arguments[1], keys.width))
        bits = builder.zext(builder.bitcast(hits, ir.IntType(keys.width)), _INT)
        lane = builder.cttz(builder.or_(bits, _INT(1 << keys.width - 1)), cgutils.true_bit)
        return builder.extract_element(arguments[2], lane)

    return types.float32(keys, types.float32, values), generate


@intrinsic
def floor(_typing: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.floor.v{vector.width}f32"), arguments
        )

    return vector(vector), generate


@intrinsic
def butterflies(_typing: Any, vector: Any) -> Any:
    """The Hadamard transform of the lanes, not normalised."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value, lanes = arguments[0], range(vector.width)
        for stride in (1 << bit for bit in range(vector.width.bit_length() - 1)):
            signs = ir.Constant(value.type, [-1.0 if lane & stride else 1.0 for lane in lanes])
            value = builder.fadd(
                _shuffle(builder, value, [lane ^ stride for lane in lanes]), builder.fmul(value, signs)
            )
        return value

    return vector(vector), generate


@intrinsic
def interval_value(_typing: Any, v: Any, borders: Any, results: Any) -> Any:
    """For each of 16 lanes, results[i] where i borders lie below it. The borders ascend, padded with infinity."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value, border_lanes, result_lanes = arguments
        result = _shuffle(builder, result_lanes, [0] * 16)
        for i in range(15):
            above = builder.fcmp_ordered(">", value, _shuffle(builder, border_lanes, [i] * 16))
            result = builder.select(above, _shuffle(builder, result_lanes, [i + 1] * 16), result)
        return result

    return v(v, borders, results), generate
