// The AVX-512 intrinsics that the kernels use, in plain C after Intel's pseudocode, for any processor.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AMX_BF16__
#include "tiles.h"
#endif

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));

#define EMULATED static __attribute__((noinline, unused))
#define EACH_LANE for (int i = 0; i < 16; i++)
#define __asm__(...)  // it names a register that is not there

EMULATED __m512 _mm512_maskz_loadu_ps(int mask, const float *from) {
    __m512 x = {0};
    EACH_LANE if (mask >> i & 1) x[i] = from[i];
    return x;
}

EMULATED void _mm512_mask_storeu_ps(float *to, int mask, __m512 x) {
    EACH_LANE if (mask >> i & 1) to[i] = x[i];
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    EACH_LANE c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

EMULATED __m512 _mm512_max_ps(__m512 a, __m512 b) {
    EACH_LANE b[i] = a[i] > b[i] ? a[i] : b[i];
    return b;
}

EMULATED float _mm512_reduce_add_ps(__m512 x) {
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) x[i] += x[i + half];
    return x[0];
}

EMULATED float _mm512_reduce_max_ps(__m512 x) {
    EACH_LANE x[0] = x[i] > x[0] ? x[i] : x[0];
    return x[0];
}

// Products of bf16 are exact in fp32, so this rounds as two FMAs do.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    sum += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
    return sum + (__m512)(a << 16) * (__m512)(b << 16);
}

EMULATED __m256i _mm512_cvtneps_pbh(__m512 x) {
    __m512bh bits = (__m512bh)x;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, __m256i);
}

#define _mm512_set1_epi32(x) ((__m512bh){0} + (x))
#define _mm256_storeu_si256(to, x) memcpy((void *)(to), (__m256i[]){x}, sizeof(__m256i))

typedef uint8_t __m128i __attribute__((vector_size(16)));
typedef uint8_t __m512i __attribute__((vector_size(64)));
typedef int32_t emulated_ints __attribute__((vector_size(64)));

#define _mm_loadu_si128(from) ({ __m128i x; memcpy(&x, (const void *)(from), sizeof x); x; })
#define _mm256_loadu_si256(from) ({ __m256i x; memcpy(&x, (const void *)(from), sizeof x); x; })

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i codes, __m512i operands) {
    emulated_ints result = (emulated_ints)sums;
    for (int i = 0; i < 64; i++) result[i / 4] += codes[i] * (int8_t)operands[i];
    return (__m512i)result;
}

EMULATED __m512i _mm512_broadcast_i32x4(__m128i x) {
    __m512i result;
    for (int i = 0; i < 64; i++) result[i] = x[i % 16];
    return result;
}

EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
    for (int i = 0; i < 64; i++) indices[i] = indices[i] & 128 ? 0 : table[i / 16 * 16 + indices[i] % 16];
    return indices;
}

EMULATED __m512i _mm512_cvtepi16_epi32(__m256i x) {
    emulated_ints result;
    EACH_LANE result[i] = (int16_t)x[i];
    return (__m512i)result;
}

EMULATED __m512i _mm512_cvtepu8_epi32(__m128i x) {
    emulated_ints result;
    EACH_LANE result[i] = x[i];
    return (__m512i)result;
}
