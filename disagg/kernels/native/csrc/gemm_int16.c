// A product of many rows with bf16 weights in 16-bit integers, for vision towers on AVX2, where vpmaddwd
// multiplies twice as many numbers as an FMA.
//
// Each row of x and each output's weights are scaled to the Euclidean length LENGTH, and rounded. So every
// element fits in 16 bits, and by the Cauchy-Schwarz inequality every sum fits in 32. The sums are exact, so
// a row's result depends on no other row and on no number of threads. With n inputs, rounding changes a
// vector by about sqrt(n / 12) / LENGTH of its length: 0.05% at 3,072 inputs, where bf16 changes it by 0.17%.
#include "gemm.h"

#if LANES == 8

enum {
    LENGTH = 32700,
    GROUP_BYTES = 192 << 10,  // a work item's panels stay in the L2 cache while the rows pass
    BLOCK_TILES = 64,         // the tiles of rows of a work item
};

struct gemm_int16 {
    struct gemm g;   // of a bf16 matrix without an activation
    pair *packed;    // room for the rounded x: [tiles][depth / 2][TILE_ROWS]
    float *factors;  // room for what each rounded row must be multiplied by: [tiles][TILE_ROWS]
};
EXPORT_SIZE(gemm_int16);

INLINE long depth_pairs(const struct gemm *g) { return g->matrix.panel_bytes / PAIR_BYTES; }
INLINE long group_panels(const struct gemm *g) { return ceil_div(GROUP_BYTES, g->matrix.panel_bytes); }
INLINE long num_blocks(const struct gemm *g) { return ceil_div(g->rows, BLOCK_TILES * TILE_ROWS); }

// Returns the value of one integer step in vectors with these sums of squares. The small addend covers
// vectors of zeros, and those whose squares underflow.
INLINE vec step_of(vec squares) { return (_mm256_sqrt_ps(squares) + 1e-15f) / (float)LENGTH; }
INLINE words rounded(vec x) { return (words)_mm256_cvtps_epi32(x); }

// Rounds and packs one tile of rows. The last row of x also fills what is left of its tile.
static void round_rows(const void *job, long tile, struct thread *thread) {
    const struct gemm_int16 *m = job;
    long inputs = m->g.matrix.inputs, pairs = depth_pairs(&m->g);
    for (long r = 0; r < TILE_ROWS; r++) {
        const float *x = source(&m->g, least(tile * TILE_ROWS + r, m->g.rows - 1));
        vec step = step_of(splat(sum_squares(x, inputs))), scale = 1 / step;
        m->factors[tile * TILE_ROWS + r] = step[0];
        pair *to = m->packed + tile * pairs * TILE_ROWS + r;
        for (long i = 0; i < 2 * pairs; i += LANES) {
            __m256i wide = (__m256i)rounded(i < inputs ? load_part(x + i, inputs - i) * scale : splat(0));
            pair four[4];
            __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
            memcpy(four, &halves, sizeof four);
            UNROLL for (int k = 0; k < 4; k++) to[(i / 2 + k) * TILE_ROWS] = four[k];
        }
    }
}

// Rounds a panel of bf16 weights into `to`, and writes each output's factor.
static void round_panel(const pair *from, long pairs, pair *to, float *factors) {
    vec squares[VECTORS] = {0}, scales[VECTORS];
    for (long at = 0; at < pairs * PANEL; at += PANEL) {
        prefetch((const char *)(from + at) + STREAM_AHEAD);
        UNROLL for (int j = 0; j < VECTORS; j++) {
            words both = load_pairs(from + at + j * LANES);
            vec low = (vec)(both << 16), high = (vec)(both & 0xffff0000);
            squares[j] += fmadd(low, low, high * high);
        }
    }
    UNROLL for (int j = 0; j < VECTORS; j++) {
        store(factors + j * LANES, step_of(squares[j]));
        scales[j] = 1 / step_of(squares[j]);
    }
    for (long at = 0; at < pairs * PANEL; at += PANEL) {
        UNROLL for (int j = 0; j < VECTORS; j++) {
            words both = load_pairs(from + at + j * LANES);
            words low = rounded((vec)(both << 16) * scales[j]),
                  high = rounded((vec)(both & 0xffff0000) * scales[j]);
            *(words *)(to + at + j * LANES) = (low & 0xffff) | high << 16;
        }
    }
}

// Multiplies a rounded tile by a rounded panel, into out [TILE_ROWS][PANEL]. Meanwhile it prefetches from
// `ahead` on, `step` bytes for each two pairs of inputs.
INLINE void multiply(float *out, const pair *a, const pair *w, long pairs, const float *row_factors,
                     const float *factors, const char *ahead, long step) {
    __m256i sums[TILE_ROWS][VECTORS] = {0};
#pragma GCC unroll 1
    for (const pair *end = w + pairs * PANEL; w < end; ahead += step) {
        prefetch(ahead);
        UNROLL for (int k = 0; k < 2; k++, w += PANEL, a += TILE_ROWS) {
            words left = load_pairs(w), right = load_pairs(w + LANES), x, product;
            // This is assembly because the sums and these four take all 16 registers, and GCC would spill.
            UNROLL for (int r = 0; r < TILE_ROWS; r++) __asm__ volatile(
                "vpbroadcastd %4, %2\n vpmaddwd %5, %2, %3\n vpaddd %3, %0, %0\n"
                "vpmaddwd %6, %2, %2\n vpaddd %2, %1, %1" : "+x"(sums[r][0]),
                "+x"(sums[r][1]), "=&x"(x), "=&x"(product) : "m"(a[r]), "x"(left), "x"(right) : "memory");
        }
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        UNROLL for (int j = 0; j < VECTORS; j++)
            store(out + r * PANEL + j * LANES,
                  _mm256_cvtepi32_ps(sums[r][j]) * row_factors[r] * load(factors + j * LANES));
    }
}

// Multiplies a block of rows by a group of panels, which the thread rounds unless its scratch holds them.
static void multiply_group(const void *job, long item, struct thread *thread) {
    const struct gemm_int16 *m = job;
    const struct gemm *g = &m->g;
    long pairs = depth_pairs(g), group = item / num_blocks(g), first = group * group_panels(g);
    long panels = least(group_panels(g), num_panels(&g->matrix) - first);
    pair *weights = thread->scratch;                               // [panels][pairs][PANEL]
    float *factors = (float *)(weights + panels * pairs * PANEL);  // [panels][PANEL]
    for (long p = 0; thread->memo != group && p < panels; p++)
        round_panel((const pair *)panel_of(&g->matrix, first + p), pairs, weights + p * pairs * PANEL,
                    factors + p * PANEL);
    thread->memo = group;

    // The panels share the work of prefetching the next tile.
    long step = ceil_div(2 * TILE_ROWS * sizeof(pair), panels),
         top = item % num_blocks(g) * BLOCK_TILES * TILE_ROWS;
    for (long row = top; row < least(g->rows, top + BLOCK_TILES * TILE_ROWS); row += TILE_ROWS) {
        const pair *a = m->packed + row * pairs;
        long rows = least(TILE_ROWS, g->rows - row);
        for (long p = 0; p < panels; p++) {
            for (long r = 0; r < rows; r++) prefetch(target(g, row + r) + (first + p) * PANEL);
            _Alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
            multiply(sums, a, weights + p * pairs * PANEL, pairs, m->factors + row, factors + p * PANEL,
                     (const char *)(a + TILE_ROWS * pairs) + p * step * pairs / 2, step);
            finish(g, sums, row, rows, first + p);
        }
    }
}

EXPORT const long int16_tile_rows = TILE_ROWS;

EXPORT void gemm_int16(struct pool *pool, const struct gemm_int16 *arguments) {
    struct gemm_int16 m = *arguments;
    struct gemm *g = &m.g;
    shrink(pool, g, 1);
    pool->run(pool, round_rows, &m, ceil_div(g->rows, TILE_ROWS), 0);
    pool->run(pool, multiply_group, &m, ceil_div(num_panels(&g->matrix), group_panels(g)) * num_blocks(g),
              group_panels(g) * (g->matrix.panel_bytes + PANEL * sizeof(float)));
}

#endif
