// The inner product that the GEMM and attention share: a tile of up to TILE_ROWS rows of operands times
// VECTORS vectors of bf16 columns, summed in fp32 in the order of the inputs.
//
// A column holds two consecutive inputs in each 32-bit word, the earlier in the low half, which is the layout
// that vdpbf16ps takes. Without that instruction, a shift and a mask widen the two to fp32, and the operands
// stay in fp32.
#pragma once

#include "pool.h"
#include "simd.h"

// BF16_OPERANDS says that operands are rounded to bf16. Processors with AMX run vdpbf16ps slowly, so there
// only a file that defines BF16_OPERANDS_ON_AMX has such operands, for AMX's own instructions.
#if defined(__AVX512BF16__) && (!defined(__AMX_BF16__) || defined(BF16_OPERANDS_ON_AMX))
#define BF16_OPERANDS
#endif

#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
enum { TILE_ROWS = 6, VECTORS = 4 };
#elif LANES == 16
// Widening bf16 competes with the FMAs for their two ports, so the tile has many rows and few columns.
enum { TILE_ROWS = 12, VECTORS = 2 };
#elif LANES == 8
// The 12 sums, two widened columns, a broadcast operand and the mask take all 16 registers.
enum { TILE_ROWS = 6, VECTORS = 2 };
#else
enum { TILE_ROWS = 4, VECTORS = 4 };
#endif

enum { PANEL = VECTORS * LANES };  // the columns of a tile

// A tile's operands are packed as [inputs / CHUNK][rows][CHUNK], so that every row's offset is a constant.
enum { CHUNK = 32 };

typedef uint32_t pair;
enum { PAIR_BYTES = PANEL * sizeof(pair) };  // the bytes of a tile's columns for two inputs
typedef vec tile[TILE_ROWS][VECTORS];

INLINE words load_pairs(const pair *from) {
    words pairs = *(const words *)from;
#if LANES == 16
    // Keeps `pairs` in a register. GCC would load it again for each use, and loads limit a tile's speed.
    __asm__("" : "+v"(pairs));
#endif
    return pairs;
}

#ifdef BF16_OPERANDS
typedef bf16 operand;

INLINE void store_operands(operand *to, vec x) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(x));
}

// Adds the products of two consecutive inputs to `sums`. Row r's operands are at a + r * stride.
INLINE void add_pair(int rows, vec (*sums)[VECTORS], const operand *a, long stride,
                     const pair *const from[VECTORS]) {
    words columns[VECTORS];
    UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = load_pairs(from[j]);
    UNROLL for (int r = 0; r < rows; r++) {
        pair both;
        memcpy(&both, a + r * stride, sizeof both);
        __m512bh x = (__m512bh)_mm512_set1_epi32(both);
        UNROLL for (int j = 0; j < VECTORS; j++) sums[r][j] =
            _mm512_dpbf16_ps(sums[r][j], x, (__m512bh)columns[j]);
    }
}
#else
typedef float operand;

INLINE void store_operands(operand *to, vec x) { store(to, x); }

INLINE void add_row(vec sums[VECTORS], const operand *a, const vec wide[VECTORS]) {
#if LANES == 8
    // This is assembly because GCC would move the sums between registers, and then run out of registers.
    vec x;
    __asm__ volatile("vbroadcastss %3, %2\n vfmadd231ps %4, %2, %0\n vfmadd231ps %5, %2, %1"
                     : "+x"(sums[0]), "+x"(sums[1]), "=&x"(x)
                     : "m"(*a), "x"(wide[0]), "x"(wide[1])
                     : "memory");
#else
    UNROLL for (int j = 0; j < VECTORS; j++) sums[j] = fmadd(splat(*a), wide[j], sums[j]);
#endif
}

INLINE void add_pair(int rows, vec (*sums)[VECTORS], const operand *a, long stride,
                     const pair *const from[VECTORS]) {
    UNROLL for (int half = 0; half < 2; half++) {
        vec wide[VECTORS];
        UNROLL for (int j = 0; j < VECTORS; j++) wide[j] =
            (vec)(half ? load_pairs(from[j]) & 0xffff0000 : load_pairs(from[j]) << 16);
        UNROLL for (int r = 0; r < rows; r++) add_row(sums[r], a + r * stride + half, wide);
    }
}
#endif

INLINE void clear_tile(int rows, tile sums) {
    UNROLL for (int r = 0; r < rows; r++) { UNROLL for (int j = 0; j < VECTORS; j++) sums[r][j] = splat(0); }
}

INLINE void store_tile(int rows, tile sums, float *to, long stride) {
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int j = 0; j < VECTORS; j++) store(to + r * stride + j * LANES, sums[r][j]);
    }
}

// Writes scale * x as one row of a tile of `rows` rows, with zeros up to a whole chunk.
INLINE void pack_row(operand *packed, long rows, long row, const float *x, long inputs, float scale) {
    for (long i = 0; i < round_up(inputs, CHUNK); i += LANES) {
        vec part = i < inputs ? scale * load_part(x + i, inputs - i) : splat(0);
        store_operands(packed + ((size_t)i / CHUNK * rows + row) * CHUNK + (size_t)i % CHUNK, part);
    }
}

// WITH_ROWS(rows, function, ...) calls function(rows, ...) with `rows` as a compile-time constant.
#define ROWS_CASE(n, function, ...)                                        \
    case n:                                                                \
        if (n <= TILE_ROWS) function(n <= TILE_ROWS ? n : 1, __VA_ARGS__); \
        break
#define WITH_ROWS(rows, ...)        \
    switch (rows) {                 \
        ROWS_CASE(1, __VA_ARGS__);  \
        ROWS_CASE(2, __VA_ARGS__);  \
        ROWS_CASE(3, __VA_ARGS__);  \
        ROWS_CASE(4, __VA_ARGS__);  \
        ROWS_CASE(5, __VA_ARGS__);  \
        ROWS_CASE(6, __VA_ARGS__);  \
        ROWS_CASE(7, __VA_ARGS__);  \
        ROWS_CASE(8, __VA_ARGS__);  \
        ROWS_CASE(9, __VA_ARGS__);  \
        ROWS_CASE(10, __VA_ARGS__); \
        ROWS_CASE(11, __VA_ARGS__); \
        ROWS_CASE(12, __VA_ARGS__); \
    }
