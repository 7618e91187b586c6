"""Check the AVX-512 and bf16 paths of the CPU kernels on any x86-64 CPU. Run it with an empty NUMBA_CACHE_DIR.

LLVM splits the 16-lane vectors, and portable code replaces the two bf16 instructions.
"""

from functools import partial

from numba.core.registry import cpu_target

codegen = cpu_target.target_context.codegen()
triple, name, features = codegen.magic_tuple()
codegen.magic_tuple = lambda: (triple, name, features + ",+avx512f,+avx512bf16,+avx512bw,+avx512vl")

from pipeline.engines.cpu import NumbaEngine, matmul, simd  # noqa: E402
from tests import engines  # noqa: E402

emit_native_call = simd.emit_call


def emit_portable_call(builder, name, return_type, *arguments):
    def fill_words(value):
        return simd.WORDS([value] * simd.LANES)

    if "cvtneps2bf16" in name:  # rounds to the nearest, and a tie to even
        bits = builder.bitcast(arguments[0], simd.WORDS)
        bias = builder.add(builder.and_(builder.lshr(bits, fill_words(16)), fill_words(1)), fill_words(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, bias), fill_words(16)), simd.HALVES)
    if "dpbf16ps" in name:
        total, words = arguments[0], [builder.bitcast(argument, simd.WORDS) for argument in arguments[1:]]
        for extract, operand in (builder.shl, 16), (builder.and_, -0x10000):
            halves = (builder.bitcast(extract(each, fill_words(operand)), simd.FLOATS) for each in words)
            total = builder.fadd(total, builder.fmul(*halves))
        return total
    return emit_native_call(builder, name, return_type, *arguments)


if __name__ == "__main__":
    simd.emit_call = matmul.emit_call = emit_portable_call
    assert simd.LANES == 16
    cases = [engines.EVERY_OPERATION, engines.WIDE_AND_STRIDED, *engines.BANDED_CASES.values()]
    cases += list(engines.MOBILE_CASES.values())[:4]
    for case in cases:
        engines.assert_matches_reference(
            NumbaEngine(case, False), case, *engines.make_inputs_with_shifted_biases(case), tolerance=3e-4
        )
    engines.assert_bf16_is_as_close_as_autocast(partial(NumbaEngine, bf16=True), cases)
