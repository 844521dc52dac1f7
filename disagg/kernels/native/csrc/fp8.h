// e4m3 numbers: a sign, four bits of exponent and three of fraction. The loops are written to be vectorized.
#pragma once

#include "simd.h"

INLINE int16_t least16(int16_t a, int16_t b) { return a < b ? a : b; }

// Converts e4m3 codes to bf16, exactly. Among the subnormal codes, the bf16 bits rise by 128, then 64, then
// 32 from one code to the next. Among the normal codes they rise by 16.
INLINE void widen_fp8(bf16 *restrict to, const uint8_t *restrict from, long count) {
    for (long i = 0; i < count; i++) {
        int16_t code = (int8_t)from[i], size = code & 0x7f;
        int16_t bits = least16(0x3c00 + 16 * size, 0x3b80 + 32 * size);
        bits = least16(bits, least16(0x3b00 + 64 * size, 0x3a80 + 128 * size));
        to[i] = (size ? bits : 0) | (code & 0x8000);
    }
}

// Returns the e4m3 code nearest to x, with ties to even. A magnitude above 448 becomes 448, and so does NaN.
INLINE uint8_t narrow_to_fp8(float x) {
    float size = fabsf(x) < 448 ? fabsf(x) : 448;
    uint32_t bits = bits_of(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (size < 0x1p-6f ? bits_of(size + 0x1p14f) & 0xf : normal) | (bits_of(x) >> 24 & 0x80);
}
