"""The indexed matrix multiplication behind every full convolution, input gradient and weight gradient.

    result[rows[m, 1] + n] (+)= sum over k of left[rows[m, 0] + terms[k, 0]] * right[terms[k, 1] + n]

`rows` and `terms` are tables of byte offsets. With pixels as rows and (tap, channel) as terms this is a convolution;
with the two swapped it is the weight gradient. Operands are 32-bit words: one fp32, or two bf16 whose products are
both added.

Loads with an index register are slower than those with a constant offset. The channels therefore come in groups of
consecutive words, and `terms` holds the differences between successive offsets, which are added to pointers.
One more entry after the end of `terms` is read, and has no effect.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from pipeline.engines.cpu.compilation import define_intrinsic, jit_internal
from pipeline.engines.cpu.prefetching import emit_prefetches, emit_queue_step
from pipeline.engines.cpu.simd import (
    BF16,
    BFLOAT,
    FLOATS,
    FP32,
    GROUP_WORDS,
    HAS_BF16,
    I64,
    INTEGER,
    LANES,
    VECTOR_BYTES,
    count_vectors,
    emit_broadcast,
    emit_call,
    emit_pointer,
    emit_prefetch,
    emit_store,
    emit_switch,
)

# Rows in a register block, by its width in vectors. Each block hides the FMA latency and fits in the registers.
BLOCK_HEIGHTS = {1: 10, 2: 8, 3: 8, 4: 6} if LANES == 16 else {1: 8, 2: 6, 3: 4}
MAX_BLOCK_WIDTH = max(BLOCK_HEIGHTS)
PADDING_ROWS = max(BLOCK_HEIGHTS.values())  # the last block may read this far past the end of `rows`
# The forms. GROUPED_TERMS has one entry of `terms` for each group. In GROUPED_ROWS, `rows` has whole groups.
GROUPED_TERMS, GROUPED_ROWS = range(2)
ADD_TO_RESULT = -1  # in place of the result's encoding: accumulate in FP32


class Variant(NamedTuple):
    form: int
    group_words: int
    is_paired: bool
    width: int

    @property
    def height(self) -> int:
        """In GROUPED_ROWS, a block must consist of whole groups or half groups."""
        height = BLOCK_HEIGHTS[self.width]
        return height - height % 3 if (self.form, self.group_words) == (GROUPED_ROWS, 3) else height


VARIANTS = [
    Variant(form, *operands, width)
    for form in (GROUPED_TERMS, GROUPED_ROWS)
    for operands in [(GROUP_WORDS, False), (3, False), *[(GROUP_WORDS, True)] * HAS_BF16]
    for width in BLOCK_HEIGHTS
]


class Method(NamedTuple):
    form: int
    group_words: int
    operand_encoding: int
    result_encoding: int  # or ADD_TO_RESULT


class Operand(NamedTuple):
    address: int
    vector_stride: int  # in bytes, from one vector of columns to the next


def _emit_multiply_add(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, accumulator: ir.Value, bf16: bool
) -> ir.Value:
    value_type = ir.VectorType(BFLOAT, 2 * LANES) if bf16 else FLOATS
    factors = builder.bitcast(left, value_type), builder.bitcast(right, value_type)
    if bf16:
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, accumulator, *factors)
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOATS, *factors, accumulator)


def _disable_unrolling(builder: ir.IRBuilder, branch: ir.Instruction) -> None:
    """Stop LLVM from unrolling the loop that ends in `branch`, which would spill the accumulators."""
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    loop.operands = loop, hint
    branch.set_metadata("llvm.loop", loop)


def _emit_load(builder: ir.IRBuilder, address: ir.Value, offset: int, value_type: ir.Type) -> ir.Value:
    return builder.load(emit_pointer(builder, builder.add(address, I64(offset)), value_type), align=4)


def _emit_products(
    builder: ir.IRBuilder,
    lefts: list[ir.Value],
    rights: list[ir.Value],
    terms: ir.Value,
    term_count: ir.Value,
    queue: ir.Value,
    variant: Variant,
) -> list[list[ir.Value]]:
    """Emit the sum over `terms` for one register block. `lefts` and `rights` start its rows and its columns."""
    form, group_words, is_paired, _ = variant
    row_group = math.gcd(variant.height, group_words) if form == GROUPED_ROWS else 1
    unrolled_terms = group_words if form == GROUPED_TERMS else 1
    prefetch_start, prefetch_stride = emit_queue_step(builder, queue, builder.mul(term_count, I64(unrolled_terms)))
    prefetched = cgutils.alloca_once_value(builder, prefetch_start)
    accumulators = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rights] for _ in lefts]
    starts = lefts[::row_group], rights
    pointers = [[cgutils.alloca_once_value(builder, start) for start in each] for each in starts]

    def advance_pointers(entry: ir.Value) -> None:
        for column, each in enumerate(pointers):
            difference = _emit_load(builder, entry, 8 * column, I64)
            for pointer in each:
                builder.store(builder.add(builder.load(pointer), difference), pointer)

    advance_pointers(terms)
    end = builder.add(terms, builder.mul(term_count, I64(16)))
    with cgutils.for_range_slice(builder, terms, end, I64(16)) as (entry, _):
        rows, columns = ([builder.load(pointer) for pointer in each] for each in pointers)
        for term in range(unrolled_terms):
            factors = [_emit_load(builder, column, term * VECTOR_BYTES, FLOATS) for column in columns]
            for m, row in enumerate(accumulators):
                word = _emit_load(builder, rows[m // row_group], 4 * (term + m % row_group), ir.FloatType())
                words = emit_broadcast(builder, word)
                for factor, accumulator in zip(factors, row, strict=True):
                    builder.store(
                        _emit_multiply_add(builder, words, factor, builder.load(accumulator), is_paired), accumulator
                    )
        builder.store(emit_prefetches(builder, builder.load(prefetched), prefetch_stride, unrolled_terms), prefetched)
        advance_pointers(builder.add(entry, I64(16)))
        body = builder.block
    _disable_unrolling(builder, body.terminator)
    emit_prefetch(builder, builder.load(prefetched))  # without a use, LLVM would remove the loop's prefetches
    return [[builder.load(accumulator) for accumulator in row] for row in accumulators]


def _emit_columns(builder: ir.IRBuilder, operands: list[ir.Value], variant: Variant) -> None:
    """Emit the multiplication for one register block of columns."""
    (
        result,
        result_stride,
        left,
        right,
        right_stride,
        rows,
        row_count,
        terms,
        term_count,
        encoding,
        queue,
    ) = operands
    width, height = variant.width, variant.height
    results, rights = (
        [builder.add(first, builder.mul(stride, I64(column))) for column in range(width)]
        for first, stride in ((result, result_stride), (right, right_stride))
    )
    encodings = (FP32, ADD_TO_RESULT) if variant.form == GROUPED_ROWS else (FP32, *[BF16] * HAS_BF16)
    with cgutils.for_range_slice(builder, I64(0), row_count, I64(height)) as (first_row, _):
        entries, remaining = builder.add(rows, builder.mul(first_row, I64(16))), builder.sub(row_count, first_row)
        lefts = [builder.add(left, _emit_load(builder, entries, 16 * row, I64)) for row in range(height)]
        sums = _emit_products(builder, lefts, rights, terms, term_count, queue, variant)
        for case in emit_switch(builder, encoding, encodings):
            end = builder.append_basic_block()
            for row, values in enumerate(sums):
                in_range = builder.append_basic_block()
                builder.cbranch(builder.icmp_signed("<", I64(row), remaining), in_range, end).set_weights([99, 1])
                builder.position_at_end(in_range)
                offset = _emit_load(builder, entries, 16 * row + 8, I64)
                for base, value in zip(results, values, strict=True):
                    address = builder.add(base, offset)
                    total = (
                        builder.fadd(value, _emit_load(builder, address, 0, FLOATS)) if case == ADD_TO_RESULT else value
                    )
                    emit_store(builder, address, max(FP32, case), total)
            builder.branch(end)
            builder.position_at_end(end)


@register_jitable
def _encode_variant(form: int, group_words: int, is_paired: bool, width: int) -> int:
    return ((width * 2 + form) * 2 + is_paired) * GROUP_WORDS + group_words


@define_intrinsic(types.void(INTEGER, types.UniTuple(INTEGER, 11)))
def _multiply_columns(builder: ir.IRBuilder, code: ir.Value, operands: ir.Value) -> None:
    variants = {_encode_variant(*variant): variant for variant in VARIANTS}
    for case in emit_switch(builder, code, list(variants)):
        _emit_columns(builder, cgutils.unpack_tuple(builder, operands), variants[case])


@jit_internal
def build_row_table(
    counts: tuple[int, ...], first_strides: tuple[int, ...], second_strides: tuple[int, ...]
) -> np.ndarray:
    """Return two offsets for each index of a 3-dimensional array, followed by PADDING_ROWS rows of zeros."""
    table, index = np.empty((counts[0] * counts[1] * counts[2] + PADDING_ROWS, 2), np.int64), 0
    for i in range(counts[0]):
        for j in range(counts[1]):
            for k in range(counts[2]):
                table[index, 0] = i * first_strides[0] + j * first_strides[1] + k * first_strides[2]
                table[index, 1] = i * second_strides[0] + j * second_strides[1] + k * second_strides[2]
                index += 1
    for row in range(index, len(table)):
        table[row, 0] = table[row, 1] = 0
    return table


@jit_internal
def convert_to_terms(table: np.ndarray, start: int, end: int) -> np.ndarray:
    """Replace the offsets in `table[start:end]` with their differences, and return that part."""
    for index in range(end - 1, start, -1):
        table[index, 0] -= table[index - 1, 0]
        table[index, 1] -= table[index - 1, 1]
    return table[start:end]


@jit_internal
def multiply_indexed(
    method: Method,
    result: Operand,
    left: int,
    right: Operand,
    rows: np.ndarray,
    terms: np.ndarray,
    columns: int,
    queue: np.ndarray,
) -> None:
    """Compute `columns` values in each row of `result`, while prefetching from `queue`."""
    (form, group_words, operand_encoding, encoding), term_count, vector_count = (
        method,
        len(terms),
        count_vectors(columns),
    )
    tables = np.int64(rows.ctypes.data), len(rows), np.int64(terms.ctypes.data), term_count
    options, vector = (encoding, np.int64(queue.ctypes.data)), 0
    while vector < vector_count:
        remaining = vector_count - vector
        width = min(remaining, MAX_BLOCK_WIDTH - (remaining == MAX_BLOCK_WIDTH + 1))
        results = result.address + vector * result.vector_stride, result.vector_stride
        factors = left, right.address + vector * right.vector_stride, right.vector_stride
        _multiply_columns(
            _encode_variant(form, group_words, operand_encoding == BF16, width), results + factors + tables + options
        )
        vector += width
