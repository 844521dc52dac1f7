// The two AVX-512 BF16 intrinsics that the kernels use, on AVX-512F, after Intel's pseudocode.
#include <immintrin.h>

#define __AVX512BF16__ 1
#define __m512bh __m512i
#define _mm512_dpbf16_ps emulated_dot
#define _mm512_cvtneps_pbh emulated_narrow

static __attribute__((noinline, const, unused)) __m512 emulated_dot(__m512 sum, __m512i a, __m512i b) {
    __m512i high = _mm512_set1_epi32(0xffff0000);
    sum = _mm512_fmadd_ps((__m512)(a & high), (__m512)(b & high), sum);
    return _mm512_fmadd_ps((__m512)_mm512_slli_epi32(a, 16), (__m512)_mm512_slli_epi32(b, 16), sum);
}

static inline __m256i emulated_narrow(__m512 x) {
    __v16su bits = (__v16su)x;
    return _mm512_cvtepi32_epi16((__m512i)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
