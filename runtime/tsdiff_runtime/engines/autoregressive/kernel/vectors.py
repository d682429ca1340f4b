"""A SIMD vector of `LANES` float32 values for compiled code, which LLVM maps to AVX or NEON registers.

Explicit vectors fix the order of every sum, and make short loops fast. In every operation a scalar operand
stands for a vector of that value. A comparison gives 1 or 0 in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from tsdiff_runtime.engines.autoregressive.kernel.layout import LANES

FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
SQRT_HALF_BITS = 0x3F3504F3  # the float32 nearest to √½

Vector = Any  # exists only in compiled code


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = VectorType()


def _convert_to_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first_lane = builder.insert_element(FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, INTEGERS(None))


def _call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, operands)


def _declare_function(function: Callable[..., Any], get_result_type: Callable[[Any], Any]) -> None:
    """`get_result_type` takes the types of the operands, and returns None if it does not accept them."""

    class VectorTemplate(AbstractTemplate):
        key = function

        def generic(self, operands: Any, keywords: Any) -> Any:
            result_type = get_result_type(operands)
            return None if result_type is None else result_type(*map(types.unliteral, operands))

    infer_global(function, types.Function(VectorTemplate))


def _define_builtin(result_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(context, builder, signature, arguments)` into a function of compiled code."""

    def register(emit: Callable[..., Any]) -> Any:
        _declare_function(emit, lambda _: result_type)
        return lower_builtin(emit, types.VarArg(types.Any))(emit)

    return register


def _lower_lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_convert_to_vector(context, builder, *pair) for pair in pairs))

    return lower


def _define_operation(emit: Callable[..., Any], result_type: Any = VECTOR) -> Any:
    """Turn `emit(builder, *vectors)` into a function of compiled code."""
    return _define_builtin(result_type)(_lower_lanewise(emit))


def _define_operator(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    _declare_function(function, lambda operands: VECTOR if VECTOR in operands else None)
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *operands)(_lower_lanewise(emit))


def _compare(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.uitofp(builder.fcmp_ordered(symbol, left, right), FLOATS)


def _choose(symbol: str) -> Callable[..., Any]:
    """The right operand is chosen if either is NaN."""
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(symbol, left, right), left, right)


def _reduce(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, vector: Any) -> Any:
        for distance in (LANES >> shift for shift in range(1, LANES.bit_length())):
            partners = INTEGERS([lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, ir.IntType(32)(0))

    return emit


def _emit_select(builder: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    return builder.select(builder.fcmp_ordered("!=", mask, FLOATS(None)), if_set, if_clear)


def _emit_power_of_two(builder: Any, exponent: Any) -> Any:
    biased = builder.add(builder.fptosi(exponent, INTEGERS), INTEGERS(EXPONENT_BIAS))
    return builder.bitcast(builder.shl(biased, INTEGERS(MANTISSA_BITS)), FLOATS)


def _emit_exponent(builder: Any, vector: Any) -> Any:
    bits = builder.sub(builder.bitcast(vector, INTEGERS), INTEGERS(SQRT_HALF_BITS))
    return builder.sitofp(builder.ashr(bits, INTEGERS(MANTISSA_BITS)), FLOATS)


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    assert array_type.dtype == types.float32
    assert array_type.layout == "C"
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], index_type, types.intp)
    return builder.gep(data, [index], inbounds=True)


@_define_builtin(VECTOR)
def load_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """(array, index): return the values from the flat `index` on."""
    pointer = _get_pointer(context, builder, signature, arguments)
    return builder.load(builder.bitcast(pointer, FLOATS.as_pointer()), align=4)


@_define_builtin(types.float32)
def load_scalar(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """(array, index): return the value at the flat `index`, without the test for a negative one."""
    return builder.load(_get_pointer(context, builder, signature, arguments))


@_define_builtin(types.none)
def store_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """(array, index, vector): write the values from the flat `index` on."""
    pointer = builder.bitcast(_get_pointer(context, builder, signature, arguments), FLOATS.as_pointer())
    builder.store(_convert_to_vector(context, builder, arguments[2], signature.args[2]), pointer, align=4)
    return context.get_dummy_value()


@_define_builtin(types.none)
def clear_record(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """(record): set every byte to 0."""
    cgutils.memset(builder, arguments[0], cgutils.intp_t(signature.args[0].size), 0)
    return context.get_dummy_value()


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

broadcast_scalar = _define_operation(lambda _, vector: vector)
multiply_add = _define_operation(lambda builder, *operands: _call_llvm(builder, "fmuladd", *operands))
copy_sign = _define_operation(lambda builder, *operands: _call_llvm(builder, "copysign", *operands))
round_nearest = _define_operation(lambda builder, vector: _call_llvm(builder, "rint", vector))
round_down = _define_operation(lambda builder, vector: _call_llvm(builder, "floor", vector))
take_absolute = _define_operation(lambda builder, vector: _call_llvm(builder, "fabs", vector))
take_maximum, take_minimum = _define_operation(_choose(">")), _define_operation(_choose("<"))
is_greater, is_equal = _define_operation(_compare(">")), _define_operation(_compare("=="))
select_lanes = _define_operation(_emit_select)
compute_power_of_two = _define_operation(_emit_power_of_two)  # of whole numbers from −126 to 127
extract_exponent = _define_operation(_emit_exponent)  # the e for which x / 2^e lies within √½..√2
sum_lanes = _define_operation(_reduce(ir.IRBuilder.fadd), types.float32)
find_largest_lane = _define_operation(_reduce(_choose(">")), types.float32)
