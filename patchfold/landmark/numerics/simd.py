"""A SIMD vector type and its intrinsics for Numba kernels, with one data row per lane.

Every lane runs the same instructions, so a row's result cannot depend on its position in a batch, and small solves
and top-k selection vectorize where a compiler would leave them scalar. Offsets count elements from the start of a
C-contiguous array and are not bounds-checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from patchfold.landmark.numerics.jit import CPU_FEATURES

#: Floats in one hardware register.
REGISTER_WIDTH = 16 if "+avx512f" in CPU_FEATURES else 8
#: Rows in a vector. Two registers hide the latency of a multiply-add.
LANES = 2 * REGISTER_WIDTH

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def aligned_empty(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Allocate an array of a 4-byte `dtype` on a cache-line boundary: a load across two lines takes twice as long."""
    size = math.prod(shape)
    buffer: np.ndarray = np.empty(size + 16, dtype)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size].reshape(shape)


class VectorType(types.Type):
    """The Numba type of a vector of LANES elements of `dtype`."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(
            manager, vector_type, _make_vector_type(manager.lookup(vector_type.dtype).get_value_type())
        )


def _make_vector_type(element_type: ir.Type, n_lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element_type, n_lanes)


FLOAT32_VECTOR = VectorType(types.float32)
INT32_VECTOR = VectorType(types.int32)
INT64_VECTOR = VectorType(types.int64)


def _define_intrinsic(
    infer_type: Callable[..., types.Type],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes `emit(builder, *values)` callable in kernels, with the result type `infer_type`.

    Arrays reach `emit` as pointers to their data.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def intrinsic(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} works only inside a kernel")

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            unpacked = [
                context.make_array(argument_type)(context, builder, value).data
                if isinstance(argument_type, types.Array)
                else value
                for argument_type, value in zip(signature.args, values, strict=True)
            ]
            emitted = emit(builder, *unpacked)
            return context.get_dummy_value() if emitted is None else emitted

        type_callable(intrinsic)(lambda context: infer_type)
        lower_builtin(intrinsic, types.VarArg(types.Any))(lower)
        return intrinsic

    return decorate


def _emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *values: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _emit_shuffle(builder: ir.IRBuilder, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_make_vector_type(_I32, len(indices)), indices))


def _emit_splat(builder: ir.IRBuilder, value: Any) -> Any:
    first_lane = builder.insert_element(
        ir.Constant(_make_vector_type(value.type), ir.Undefined), value, _I32(0)
    )
    return _emit_shuffle(builder, first_lane, first_lane, [0] * LANES)


def _emit_vector_pointer(builder: ir.IRBuilder, data: Any, offset: Any, n_lanes: int = LANES) -> Any:
    return builder.bitcast(
        builder.gep(data, [offset]), _make_vector_type(data.type.pointee, n_lanes).as_pointer()
    )


def _emit_less_than(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    is_integer = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)("<", left, right)


@_define_intrinsic(lambda value: VectorType(types.unliteral(value)))
def splat(builder: ir.IRBuilder, value: Any) -> Any:
    """Return the scalar `value` in every lane."""
    return _emit_splat(builder, value)


@_define_intrinsic(lambda array, offset: VectorType(array.dtype))
def load(builder: ir.IRBuilder, data: Any, offset: Any) -> Any:
    return builder.load(_emit_vector_pointer(builder, data, offset), align=4)


@_define_intrinsic(lambda array, offset: VectorType(array.dtype))
def broadcast(builder: ir.IRBuilder, data: Any, offset: Any) -> Any:
    """Return the array element at `offset` in every lane."""
    return _emit_splat(builder, builder.load(builder.gep(data, [offset])))


@_define_intrinsic(lambda array, offset, lanes: types.none)
def store(builder: ir.IRBuilder, data: Any, offset: Any, vector: Any) -> None:
    builder.store(vector, _emit_vector_pointer(builder, data, offset), align=4)


@_define_intrinsic(lambda array, offset: types.none)
def prefetch(builder: ir.IRBuilder, data: Any, offset: Any) -> None:
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


@_define_intrinsic(lambda array, offsets: VectorType(array.dtype))
def gather(builder: ir.IRBuilder, data: Any, offsets: Any) -> Any:
    """Load each lane from its own element offset."""
    vector = ir.Constant(_make_vector_type(data.type.pointee), ir.Undefined)
    for lane in map(_I32, range(LANES)):
        offset = builder.zext(builder.extract_element(offsets, lane), _I64)
        vector = builder.insert_element(vector, builder.load(builder.gep(data, [offset])), lane)
    return vector


@_define_intrinsic(lambda left, right, addend: FLOAT32_VECTOR)
def multiply_add(builder: ir.IRBuilder, left: Any, right: Any, addend: Any) -> Any:
    return _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", left.type, left, right, addend)


@_define_intrinsic(lambda lanes: FLOAT32_VECTOR)
def sqrt(builder: ir.IRBuilder, vector: Any) -> Any:
    return _emit_call(builder, f"llvm.sqrt.v{LANES}f32", vector.type, vector)


@_define_intrinsic(lambda lanes: types.float32)
def reduce_sum(builder: ir.IRBuilder, vector: Any) -> Any:
    """Return the sum of all lanes."""
    n_lanes = LANES
    while n_lanes > 1:
        n_lanes //= 2
        halves = (
            _emit_shuffle(builder, vector, vector, list(range(first, first + n_lanes)))
            for first in (0, n_lanes)
        )
        vector = builder.fadd(*halves)
    return builder.extract_element(vector, _I32(0))


@_define_intrinsic(lambda left, right: left)
def minimum(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    return builder.select(_emit_less_than(builder, left, right), left, right)


@_define_intrinsic(lambda left, right: left)
def maximum(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    return builder.select(_emit_less_than(builder, right, left), left, right)


@_define_intrinsic(lambda left, right, then, otherwise: then)
def where_less(builder: ir.IRBuilder, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` in the lanes where `left < right`, and `if_false` in the others."""
    return builder.select(_emit_less_than(builder, left, right), if_true, if_false)


@_define_intrinsic(lambda left, right: types.boolean)
def all_less(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    bits = builder.bitcast(_emit_less_than(builder, left, right), ir.IntType(LANES))
    return builder.icmp_signed("==", bits, bits.type(-1))


@_define_intrinsic(lambda left, right: types.uint32)
def compute_less_mask(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    """Return a bit mask of the lanes where `left < right`."""
    return builder.zext(builder.bitcast(_emit_less_than(builder, left, right), ir.IntType(LANES)), _I32)


@_define_intrinsic(lambda bits: types.uint32)
def count_trailing_zeros(builder: ir.IRBuilder, bits: Any) -> Any:
    return builder.cttz(builder.trunc(bits, _I32), ir.IntType(1)(1))


@_define_intrinsic(lambda squared, tags: INT64_VECTOR)
def pack_keys(builder: ir.IRBuilder, squared_distances: Any, tags: Any) -> Any:
    """Return int64 keys that sort by squared distance, then by int32 tag."""
    bits = builder.zext(builder.bitcast(squared_distances, _make_vector_type(_I32)), _make_vector_type(_I64))
    high_bits = builder.shl(bits, _emit_splat(builder, _I64(32)))
    return builder.or_(high_bits, builder.zext(tags, _make_vector_type(_I64)))


@_define_intrinsic(lambda keys: FLOAT32_VECTOR)
def unpack_squared_distances(builder: ir.IRBuilder, keys: Any) -> Any:
    bits = builder.trunc(builder.lshr(keys, _emit_splat(builder, _I64(32))), _make_vector_type(_I32))
    return builder.bitcast(bits, _make_vector_type(ir.FloatType()))


@_define_intrinsic(lambda keys: INT32_VECTOR)
def unpack_tags(builder: ir.IRBuilder, keys: Any) -> Any:
    return builder.trunc(keys, _make_vector_type(_I32))


@_define_intrinsic(lambda rows, starts, first_lane, column, tile: types.none)
def transpose(
    builder: ir.IRBuilder, rows: Any, row_offsets: Any, first_lane: Any, column: Any, tile: Any
) -> None:
    """Copy REGISTER_WIDTH columns of as many rows from `rows[row_offsets[lane] + column]` to `tile[column, lane]`."""
    half_width = REGISTER_WIDTH // 2
    vectors = []
    for lane in range(REGISTER_WIDTH):
        row_offset = builder.load(builder.gep(row_offsets, [builder.add(first_lane, _I64(lane))]))
        vectors.append(
            builder.load(
                _emit_vector_pointer(builder, rows, builder.add(row_offset, column), REGISTER_WIDTH), align=4
            )
        )
    interleavings = [
        [base + i // 2 + i % 2 * REGISTER_WIDTH for i in range(REGISTER_WIDTH)] for base in (0, half_width)
    ]
    for _ in range(half_width.bit_length()):
        vectors = [
            _emit_shuffle(builder, vectors[i], vectors[i + half_width], indices)
            for i in range(half_width)
            for indices in interleavings
        ]
    for i, vector in enumerate(vectors):
        offset = builder.add(builder.mul(builder.add(column, _I64(i)), _I64(LANES)), first_lane)
        builder.store(vector, _emit_vector_pointer(builder, tile, offset, REGISTER_WIDTH), align=4)


def _define_operator(
    function: Callable[..., Any], float_instruction: str | None, integer_instruction: str | None
) -> None:
    @type_callable(function)
    def infer_type(context: Any) -> Callable[..., Any]:
        return lambda left, right: left if isinstance(left, VectorType) and left == right else None

    @lower_builtin(function, VectorType, VectorType)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        instruction = float_instruction if signature.return_type == FLOAT32_VECTOR else integer_instruction
        return getattr(builder, str(instruction))(*values)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.rshift, None, "ashr")
