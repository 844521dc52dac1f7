// Products with e4m3 weights. A panel is widened to bf16 a chunk at a time, by the first tile that needs it.
#define BF16_OPERANDS_ON_AMX
#include "gemm.h"
#include "quads.h"
#ifdef __AMX_BF16__
#include "amx.h"
#endif

// Converts CHUNK / 2 inputs of a panel from e4m3 to bf16. The packer has recoded the subnormals, so the
// lowest exponent is decoded like any other.
INLINE void widen_chunk(bf16 *restrict to, const int8_t *restrict from) {
    for (int i = 0; i < CHUNK / 2 * PANEL; i++) to[i] = ((uint16_t)from[i] << 4 & 0x87f0) + 0x3c00;
}

// Multiplies a tile of operands `a` by the panel `w`, into out [rows][PANEL]. `wide` holds the panel in bf16:
// a call with `widens` fills it, and later calls reuse it.
INLINE void multiply(int rows, float *out, const operand *a, const char *w, pair *wide, bool widens,
                     const struct matrix *m) {
    const float *factors = (const float *)w;
    w += PANEL * sizeof(float);
    memset(out, 0, rows * PANEL * sizeof(float));
    for (long first = 0; first < m->inputs; first += m->group) {
        const int16_t *scales = (const int16_t *)w;
        w += PANEL * sizeof(int16_t);
        tile sums;
        clear_tile(rows, sums);
        for (long at = first; at < first + m->group; at += CHUNK / 2, w += CHUNK / 2 * PANEL) {
            if (widens) {
                prefetch_bytes(w + STREAM_AHEAD, CHUNK / 2 * PANEL);
                widen_chunk((bf16 *)(wide + at / 2 * PANEL), (const int8_t *)w);
            }
            const operand *x = a + (size_t)at / CHUNK * rows * CHUNK + (size_t)at % CHUNK;
#pragma GCC unroll 1
            for (int i = 0; i < CHUNK / 2; i += 2) {
                const pair *columns[VECTORS];
                UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = wide + (at + i) / 2 * PANEL + j * LANES;
                add_pair(rows, sums, x + i, CHUNK, columns);
            }
        }
        UNROLL for (int j = 0; j < VECTORS; j++) {
            vec scale = load_scales(scales + j * LANES) * load(factors + j * LANES);
            UNROLL for (int r = 0; r < rows; r++) {
                float *total = out + r * PANEL + j * LANES;
                store(total, fmadd(sums[r][j], scale, load(total)));
            }
        }
    }
}

#ifdef __AMX_BF16__
enum { MAX_ROWS = AMX_ROWS };

// Returns whether a product takes AMX, whose instruction cannot stop within a chunk. No batch changes this.
INLINE bool takes_amx(const struct matrix *m) { return m->group % CHUNK == 0; }

// Does what `multiply` does, on AMX.
INLINE void multiply_on_amx(long rows, float *out, const operand *a, const char *w, pair *wide, bool widens,
                            const struct matrix *m) {
    const float *factors = (const float *)w;
    w += PANEL * sizeof(float);
    memset(out, 0, rows * PANEL * sizeof(float));
    shape_registers(REGISTER_ROW_BYTES);
    for (long first = 0; first < m->inputs; first += m->group, w += m->group * PANEL) {
        const int16_t *scales = (const int16_t *)w;
        w += PANEL * sizeof(int16_t);
        for (long at = 0; widens && at < m->group; at += CHUNK / 2) {
            prefetch_bytes(w + at * PANEL + STREAM_AHEAD, CHUNK / 2 * PANEL);
            widen_chunk((bf16 *)(wide + (first + at) / 2 * PANEL), (const int8_t *)w + at * PANEL);
        }
        _Alignas(CACHE_LINE) float sums[AMX_ROWS * PANEL];
        multiply_in_registers(rows, sums, a + first * rows, wide + first / 2 * PANEL, m->group, w, 0);
        UNROLL for (int j = 0; j < VECTORS; j++) {
            vec scale = load_scales(scales + j * LANES) * load(factors + j * LANES);
            for (long at = j * LANES; at < rows * PANEL; at += PANEL)
                store(out + at, fmadd(load(sums + at), scale, load(out + at)));
        }
    }
}
#else
enum { MAX_ROWS = TILE_ROWS };
#define takes_amx(m) false
#define multiply_on_amx(...)
#endif

static void multiply_block(const void *job, long item, struct thread *thread) {
    const struct plan *p = job;
    const struct matrix *m = &p->g.matrix;
    long block = item / p->panels, panel = item % p->panels, first = first_tile(p, block);
    pack_block(p, block, thread);
    pair *wide = (pair *)((char *)thread->scratch + p->block_bytes);
    for (long t = first; t < first_tile(p, block + 1); t++) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        const operand *a = (operand *)thread->scratch + (row - first_row(p, first)) * p->depth;
        _Alignas(CACHE_LINE) float sums[MAX_ROWS * PANEL];
        if (takes_amx(m)) {
            multiply_on_amx(rows, sums, a, panel_of(m, panel), wide, t == first, m);
        } else {
            WITH_ROWS(rows, multiply, sums, a, panel_of(m, panel), wide, t == first, m);
        }
        finish(&p->g, sums, row, rows, panel);
    }
}

void multiply_fp8(struct pool *pool, const struct gemm *g) {
    struct plan p = make_plan(g, takes_amx(&g->matrix) ? MAX_ROWS : TILE_ROWS, CHUNK * sizeof(operand));
    pool->run(pool, multiply_block, &p, p.blocks * p.panels, p.block_bytes + p.depth * PANEL * sizeof(bf16));
}
