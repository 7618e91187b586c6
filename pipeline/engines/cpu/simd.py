"""An fp32 SIMD vector type for Numba, with the intrinsics that the kernels need. Addresses are in bytes."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from pipeline.engines.cpu.compilation import define_intrinsic, jit_inlined, jit_internal

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
HAS_FP32 = {"+avx2", "+fma"} <= _FEATURES
HAS_BF16 = {"+avx512bf16", "+avx512bw", "+avx512vl"} <= _FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8
VECTOR_BYTES, CACHE_LINE = 4 * LANES, 64
GROUP_WORDS = 4  # the matrix multiplication reads this many consecutive words from one pointer

# Encodings in memory. BF16_LOW and BF16_HIGH are the halves of a 32-bit word. Storing BF16_LOW clears the high half.
FP32, BF16, BF16_LOW, BF16_HIGH = range(4)


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


class Vector(types.Type):
    pass


I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS, HALVES = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), I32, I16))
BFLOAT = BFloat()
VECTOR, INTEGER = Vector("vector"), types.int64
register_model(Vector)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))

for _operator, _name in {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul"}.items():
    type_callable(_operator)(lambda context: lambda left, right: VECTOR if left == right == VECTOR else None)
    lower_builtin(_operator, Vector, Vector)(lambda _, builder, __, pair, name=_name: getattr(builder, name)(*pair))


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    value_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


def emit_pointer(builder: ir.IRBuilder, address: ir.Value, value_type: ir.Type) -> ir.Value:
    return builder.inttoptr(address, value_type.as_pointer())


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    first_lane = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(I32, lanes)(None))


def emit_switch(builder: ir.IRBuilder, value: ir.Value, cases: Sequence[int]) -> Iterator[int]:
    """Yield each of `cases` with `builder` positioned in its block. The first case is also the default."""
    blocks = {case: builder.append_basic_block() for case in cases}
    end = builder.append_basic_block()
    switch = builder.switch(value, blocks[cases[0]])
    for case, block in blocks.items():
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)


def _emit_encoding_switch(builder: ir.IRBuilder, encoding: ir.Value, cases: Sequence[int]) -> Iterator[int]:
    """Emit a switch on `encoding`. On a CPU without bf16, only the FP32 case is emitted."""
    return emit_switch(builder, encoding, cases if HAS_BF16 else [FP32])


def _emit_lane_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), emit_broadcast(builder, builder.trunc(count, I32)))


def _emit_bf16_cast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    converted = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), value)
    return builder.bitcast(converted, HALVES)


def _emit_fp32_cast(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(halves, WORDS), WORDS([16] * LANES)), FLOATS)


def emit_store(builder: ir.IRBuilder, address: ir.Value, encoding: int, value: ir.Value) -> None:
    bits = value if encoding == FP32 else _emit_bf16_cast(builder, value)
    if encoding == BF16_HIGH:
        bits = builder.bitcast(_emit_fp32_cast(builder, bits), WORDS)
        bits = builder.or_(
            bits, builder.and_(builder.load(emit_pointer(builder, address, WORDS), align=1), WORDS([0xFFFF] * LANES))
        )
    elif encoding == BF16_LOW:
        bits = builder.zext(bits, WORDS)
    builder.store(bits, emit_pointer(builder, address, bits.type), align=1)


@define_intrinsic(VECTOR(INTEGER, INTEGER))
def load(builder: ir.IRBuilder, address: ir.Value, encoding: ir.Value) -> ir.Value:
    """Load LANES values in FP32 or BF16."""
    result = cgutils.alloca_once(builder, FLOATS)
    for case in _emit_encoding_switch(builder, encoding, (FP32, BF16)):
        bits = builder.load(emit_pointer(builder, address, FLOATS if case == FP32 else HALVES), align=1)
        builder.store(bits if case == FP32 else _emit_fp32_cast(builder, bits), result)
    return builder.load(result)


@define_intrinsic(INTEGER(INTEGER))
def load_integer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(emit_pointer(builder, address, I64))


@define_intrinsic(VECTOR(INTEGER, INTEGER))
def load_prefix(builder: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    """Load at most `count` FP32 values. The remaining lanes are zero, and their memory is not accessed."""
    pointer, mask = emit_pointer(builder, address, FLOATS), _emit_lane_mask(builder, count)
    return emit_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, pointer, I32(1), mask, FLOATS(None))


@define_intrinsic(VECTOR(INTEGER, INTEGER, INTEGER))
def load_strided(builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, count: ir.Value) -> ir.Value:
    """Like `load_prefix`, for values that are `stride` bytes apart. `count` must be positive."""
    result = FLOATS(None)
    for lane in range(LANES):
        index = builder.select(builder.icmp_signed("<", I64(lane), count), I64(lane), I64(0))
        pointer = emit_pointer(builder, builder.add(address, builder.mul(index, stride)), ir.FloatType())
        result = builder.insert_element(result, builder.load(pointer), I32(lane))
    return builder.select(_emit_lane_mask(builder, count), result, FLOATS(None))


@define_intrinsic(types.void(INTEGER, INTEGER, VECTOR))
def store(builder: ir.IRBuilder, address: ir.Value, encoding: ir.Value, value: ir.Value) -> None:
    for case in _emit_encoding_switch(builder, encoding, (FP32, BF16, BF16_LOW, BF16_HIGH)):
        emit_store(builder, address, case, value)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Prefetch `address` into the L2 cache. An invalid address is safe."""
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), emit_pointer(builder, address, I32), I32(0), I32(2), I32(1))


prefetch = define_intrinsic(types.void(INTEGER))(emit_prefetch)


@define_intrinsic(INTEGER(INTEGER))
def make_opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return `value`, in a way that LLVM cannot analyse.

    LLVM unrolls a loop whose iterations it can count, and gives each derived address a register. Both are slower.
    """
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False)


@define_intrinsic(VECTOR(INTEGER))
def splat_bits(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Broadcast the fp32 in the low half of `bits`."""
    return builder.bitcast(emit_broadcast(builder, builder.trunc(bits, I32)), FLOATS)


@define_intrinsic(VECTOR(types.float32))
def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    return emit_broadcast(builder, scalar)


@define_intrinsic(VECTOR(VECTOR, VECTOR, VECTOR))
def fma(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOATS, left, right, addend)


@define_intrinsic(VECTOR(VECTOR, VECTOR, VECTOR))
def clamp(builder: ir.IRBuilder, value: ir.Value, minimum: ir.Value, maximum: ir.Value) -> ir.Value:
    """Propagates a NaN in `value`."""
    value = builder.select(builder.fcmp_ordered(">", minimum, value), minimum, value)
    return builder.select(builder.fcmp_ordered("<", maximum, value), maximum, value)


@define_intrinsic(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def select_below(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
    """Return `other if left >= right else chosen`."""
    return builder.select(builder.fcmp_ordered(">=", left, right), other, chosen)


@define_intrinsic(types.CPointer(types.float32)(INTEGER))
def as_float_pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Cast `address` to an indexable fp32 pointer."""
    return emit_pointer(builder, address, ir.FloatType())


@jit_inlined
def accumulate(address: int, value: Any) -> None:
    store(address, FP32, load(address, FP32) + value)


@jit_internal
def fill_zeros(address: int, size: int) -> None:
    """`size` must be a multiple of 4 bytes."""
    for index in range(size // 4):
        as_float_pointer(address)[index] = 0


@register_jitable
def align_to_cache_line(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


@register_jitable
def get_item_size(encoding: int) -> int:
    """Return the stride in bytes between consecutive values in `encoding`."""
    return 2 if encoding == BF16 else 4


@register_jitable
def count_vectors(channels: int) -> int:
    return (channels + LANES - 1) // LANES


@register_jitable
def count_words(channels: int, encoding: int) -> int:
    """Return the 32-bit words that hold `channels`, padded to whole groups. Three words, as for RGB, are one group."""
    words = (channels * get_item_size(encoding) + 3) >> 2
    return words if words == 3 and encoding == FP32 else -(-words // GROUP_WORDS) * GROUP_WORDS
