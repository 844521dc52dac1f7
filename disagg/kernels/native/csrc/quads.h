// The inner product of integer codes and int8 operands. A quad is four consecutive inputs in a 32-bit word.
// Every instruction set gives the same integers.
#pragma once

#include "simd.h"

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(4)));

// Twice the value of each e2m1 code, plus 12.
static const uint8_t FP4_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
enum { FP4_ZERO = 12 };

#ifdef __AVX512VNNI__
enum { WHOLE_BYTES = 1 };

// Adds each lane's four products of an unsigned code and an operand.
INLINE ints add_quads(ints sums, words codes, words operands) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)operands);
}

INLINE ints total_of(ints sums, int factor) { return factor * sums; }
#else
// Without VNNI, each lane has two 16-bit sums. They can hold eight quads of codes below 16, or four quads of
// codes below 32, so an 8-bit code is multiplied as two nibbles.
enum { WHOLE_BYTES = 0 };

INLINE ints add_quads(ints sums, words codes, words operands) {
#if LANES == 16
    shorts products = (shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)operands);
#elif LANES == 8
    shorts products = (shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)operands);
#else
    shorts c = (shorts)codes, x = (shorts)operands;
    shorts products = (c & 0xff) * ((shorts)(operands << 8 & 0xff00ff00) >> 8) + (c >> 8) * (x >> 8);
#endif
    sums = (ints)((shorts)sums + products);
#if LANES == 8
    // Without this barrier GCC reorders the additions, and keeps every product on the stack.
    __asm__("" : "+x"(sums));
#endif
    return sums;
}

INLINE ints total_of(ints sums, int factor) {
#if LANES == 16
    return (ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(factor));
#elif LANES == 8
    return (ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(factor));
#else
    return factor * (((ints)((words)sums << 16) >> 16) + (sums >> 16));
#endif
}
#endif

INLINE words fp4_as_integers(words nibbles) {
#if LANES == 16
    __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)FP4_CODES));
    return (words)_mm512_shuffle_epi8(table, (__m512i)nibbles);
#elif LANES == 8
    __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)FP4_CODES));
    return (words)_mm256_shuffle_epi8(table, (__m256i)nibbles);
#else
    uint8_t bytes[sizeof nibbles];
    memcpy(bytes, &nibbles, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = FP4_CODES[bytes[i]];
    memcpy(&nibbles, bytes, sizeof bytes);
    return nibbles;
#endif
}

// Loads LANES finite fp16 scales as fp32. Zero becomes 2^-15, which is negligible beside the largest scale of
// its row.
INLINE vec load_scales(const int16_t *from) {
#if LANES == 16
    words bits = (words)_mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8
    words bits = (words)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    words bits = {from[0], from[1], from[2], from[3]};
#endif
    return (vec)((bits << 13 & 0x8fffe000) + (112 << 23));
}

INLINE vec load_zeros(const uint8_t *from) {
#if LANES == 16
    ints zeros = (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif LANES == 8
    ints zeros = (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
    ints zeros = {from[0], from[1], from[2], from[3]};
#endif
    return __builtin_convertvector(zeros, vec);
}
