// Vectors of LANES floats. The compiler's flags choose the instruction set.
//
// Every kernel gives an output the same operations in the same order wherever it falls in a batch, and
// floating-point contraction is off, so only `fmadd` fuses.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#else
#ifdef __aarch64__
#include <arm_neon.h>
#endif
#define LANES 4
#endif

// INLINE and UNROLL together keep an array of vectors in registers, if its size is a constant at the call.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 24")
#endif

enum { CACHE_LINE = 64 };

typedef uint16_t bf16;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

// A matrix of floats whose columns are adjacent.
struct rows {
    float *data;
    long stride;
};

INLINE float *row_of(struct rows rows, long row) { return rows.data + row * rows.stride; }
INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }

// Prefetches into the second-level cache, which can have more misses under way than the first. The address
// need not be valid.
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_bytes(const void *address, long bytes) {
    for (long i = 0; i < bytes; i += CACHE_LINE) prefetch((const char *)address + i);
}

// Prefetches bytes that will be written, and takes them from other cores' caches. After a plain prefetch, a
// store would still wait for that. An x86 processor without prefetchw ignores the instruction.
INLINE void prefetch_to_write(const void *address, long bytes) {
    for (long i = 0; i < bytes; i += CACHE_LINE) {
#ifdef __x86_64__
        __asm__("prefetchw %0" : : "m"(((const char *)address)[i]));
#else
        __builtin_prefetch((const char *)address + i, 1);
#endif
    }
}

INLINE float widen(bf16 x) {
    uint32_t bits = (uint32_t)x << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

// Rounds to the nearest bf16, ties to even.
INLINE bf16 narrow(float x) {
    uint32_t bits = bits_of(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec x) { *(vec *)to = x; }
INLINE vec choose(words mask, vec yes, vec no) { return (vec)((mask & (words)yes) | (~mask & (words)no)); }

// load_part and store_part touch only the first `count` floats, if that is less than a vector. The other
// lanes load as 0.
INLINE vec load_part(const float *from, long count) {
    if (count >= LANES) return load(from);
#if LANES == 16
    return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#else
    float part[LANES] = {0};
    memcpy(part, from, count * sizeof(float));
    return load(part);
#endif
}

INLINE void store_part(float *to, vec x, long count) {
    if (count >= LANES) {
        store(to, x);
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
#else
    float part[LANES];
    store(part, x);
    memcpy(to, part, count * sizeof(float));
#endif
}

INLINE vec fmadd(vec a, vec b, vec c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Returns the max of a and b in each lane, or b's value where either is NaN.
INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose((words)(a > b), a, b);
#endif
}

INLINE float sum_lanes(vec x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#else
    float sum = x[0];
    for (int i = 1; i < LANES; i++) sum += x[i];
    return sum;
#endif
}

INLINE float max_lanes(vec x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
    float max = x[0];
    for (int i = 1; i < LANES; i++) max = x[i] > max ? x[i] : max;
    return max;
#endif
}

// Returns e^x for x <= 0, within 3e-7 of it. The result is exactly 1 at 0, and exactly 0 from -88 down.
INLINE vec exp_negative(vec x) {
    const float shift = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
    x = larger(splat(-88), x);
    vec shifted = fmadd(x, splat(1.44269504f), splat(shift));
    vec n = shifted - shift;
    vec rest = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));  // x - n ln 2
    const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 720);
    UNROLL for (int i = 0; i < 6; i++) series = fmadd(series, rest, splat(taylor[i]));
    return series * (vec)((words)shifted << 23);
}

INLINE vec sigmoid(vec x) {
    vec e = exp_negative((vec)((words)x | 0x80000000));
    return choose((words)(x < 0), e, splat(1)) / (1 + e);
}

INLINE vec silu(vec x) { return x * sigmoid(x); }

INLINE float sum_squares(const float *x, long count) {
    vec sum = {0};
    for (long i = 0; i < count; i += LANES) {
        vec part = load_part(x + i, count - i);
        sum = fmadd(part, part, sum);
    }
    return sum_lanes(sum);
}
