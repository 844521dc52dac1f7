// Matrix products with bf16 weights, and the planning and epilogue that all weight formats share.
#include "gemm.h"

#include <limits.h>

#include "gelu.h"

#ifdef __AMX_BF16__
// AMX multiplies so fast that a weight must serve several hundred rows to be worth its read from memory. Its
// processors have 2 MiB of L2 cache.
enum { BLOCK_BYTES = 1 << 20, MIN_BLOCK_ROWS = 64, MAX_BLOCK_ROWS = 512 };
#else
enum {
    BLOCK_BYTES = 640 << 10,  // a row block's operands stay in the L2 cache beside two panels
    MIN_BLOCK_ROWS = 48,      // with fewer rows, rereading the weights costs more than L2 misses
    MAX_BLOCK_ROWS = 192,
};
#endif

EXPORT const long panel_width = PANEL, vector_width = LANES, chunk_length = CHUNK;
EXPORT_SIZE(gemm);

// Prefetches a line of weights. AMD's cores, for which avx512_bf16 is the default, read memory faster if the
// prefetch names the first-level cache.
INLINE void prefetch_weights(const void *address) {
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
    __builtin_prefetch(address, 0, 3);
#else
    prefetch(address);
#endif
}

// Multiplies a tile of operands `a` by the panel `w`, into out [rows][PANEL]. Meanwhile it prefetches from
// `ahead` on, `step` bytes for each pair of inputs.
INLINE void multiply(int rows, float *out, const operand *a, const pair *w, long depth, const char *ahead,
                     long step) {
    enum { LINES = (PAIR_BYTES + CACHE_LINE - 1) / CACHE_LINE };
    tile sums;
    clear_tile(rows, sums);
    for (long chunk = 0; chunk < depth; chunk += CHUNK, a += rows * CHUNK) {
#pragma GCC unroll 1
        for (int i = 0; i < CHUNK; i += 2, w += PANEL) {
            const pair *columns[VECTORS];
            UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = w + j * LANES;
            UNROLL for (int line = 0; line < LINES; line++, ahead += step / LINES) prefetch_weights(ahead);
            add_pair(rows, sums, a + i, CHUNK, columns);
        }
    }
    store_tile(rows, sums, out, PANEL);
}

// Multiplies a tile of operands by `count` panels at once, each read as its own stream of memory. `out` is
// [count][rows][PANEL].
INLINE void multiply_abreast(int rows, int count, float *out, const operand *a, const pair *const *w,
                             long depth) {
    tile sums;
    clear_tile(rows * count, sums);
    for (long chunk = 0, at = 0; chunk < depth; chunk += CHUNK, a += rows * CHUNK) {
#pragma GCC unroll 1
        for (int i = 0; i < CHUNK; i += 2, at += PANEL) {
            UNROLL for (int n = 0; n < count; n++) {
                const pair *columns[VECTORS];
                UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = w[n] + at + j * LANES;
                prefetch_bytes((const char *)columns[0] + STREAM_AHEAD, PAIR_BYTES);
                add_pair(rows, sums + n * rows, a + i, CHUNK, columns);
            }
        }
    }
    store_tile(rows * count, sums, out, PANEL);
}

// Returns how many panels one work item multiplies at once. A narrow tile of few rows has too few sums to
// hide an FMA's latency, and one stream of weights is slower than several. Of the counts that fit in a tile,
// this picks the one that gives the busiest thread the fewest panels.
long abreast(const struct gemm *g, long tile_rows, long threads) {
    long best = 1, fewest = LONG_MAX, panels = num_panels(&g->matrix);
    for (long count = VECTORS > 2 || !g->rows ? 1 : least(MOST_ABREAST, tile_rows / g->rows); count > 1;
         count--) {
        long busiest = ceil_div(ceil_div(panels, count), threads) * count;
        if (busiest < fewest) best = count, fewest = busiest;
    }
    return 2 * ceil_div(panels, threads) <= fewest ? 1 : best;  // with few panels, no thread may idle
}

// Returns gpt-oss's activation. The constants are interface.py's SWIGLU_ALPHA and SWIGLU_LIMIT.
INLINE vec clamped_swiglu(vec gate, vec up) {
    const float alpha = 1.702f, limit = 7;
    gate = -larger(splat(-limit), -gate);
    up = larger(splat(-limit), -larger(splat(-limit), -up));
    return gate * sigmoid(alpha * gate) * (up + 1);
}

// Applies the bias and the activation to the first `count` outputs of one panel's sums [rows][PANEL], and
// writes or adds them to the output.
INLINE void write_outputs(long activation, long count, const struct gemm *g, const float *sums, long row,
                          long rows, long panel) {
    const struct matrix m = {.activation = activation};
    const float *bias = g->matrix.bias ? g->matrix.bias + panel * PANEL : NULL;
    bool add = g->add;
    for (long end = row + rows; row < end; row++, sums += PANEL) {
        float *out = target(g, row) + panel * panel_outputs(&m);
        float scale = g->row_scales ? g->scale * g->row_scales[row] : g->scale;
        for (long i = 0; i < count; i += LANES) {
            vec y = bias ? load(sums + i) + load(bias + i) : load(sums + i);
            if (has_gate(&m)) {
                vec up = load(sums + PANEL / 2 + i);
                if (bias) up += load(bias + PANEL / 2 + i);
                if (activation == CLAMPED_SWIGLU)
                    y = clamped_swiglu(y, up);
                else
                    y = (activation == SWIGLU ? silu(y) : gelu(y)) * up;
            } else if (activation == RELU2) {
                y = larger(splat(0), y) * y;
            }
            if (add) y = fmadd(splat(scale), y, load_part(out + i, count - i));
            store_part(out + i, y, count - i);
        }
    }
}

// Applies the adapters, the bias and the activation to one panel's sums [rows][PANEL], and writes or adds
// them to the output. The usual cases pass constants, so that their loops are unrolled and have no branches.
void finish(const struct gemm *g, float *sums, long row, long rows, long panel) {
    if (g->lora.table) expand(g, sums, row, rows, panel);
    const struct matrix *m = &g->matrix;
    long count = least(panel_outputs(m), m->outputs - panel * panel_outputs(m));
    if (m->activation == LINEAR && count == PANEL)
        write_outputs(LINEAR, PANEL, g, sums, row, rows, panel);
    else if (m->activation == SWIGLU && count == PANEL / 2)
        write_outputs(SWIGLU, PANEL / 2, g, sums, row, rows, panel);
    else
        write_outputs(m->activation, count, g, sums, row, rows, panel);
}

#ifndef __AMX_BF16__
// Gives each thread whole row blocks of equal size, if the matrix is small. Then no two threads pack the same
// rows, and a product's outputs are in the cache of the core that reads them next. Each further block reads
// the weights again, so the blocks must stay tall, and their number may at most double.
static void give_threads_own_rows(struct plan *p, long threads) {
    enum { FEW_PANELS = 32, MIN_OWN_ROWS = 24 };  // for each thread, and in each block
    long blocks = round_up(p->blocks, threads);
    if (threads == 1 || !blocks || p->panels > FEW_PANELS * threads) return;
    if (blocks > 2 * p->blocks || p->g.rows < MIN_OWN_ROWS * blocks) return;
    p->blocks = blocks;
    p->tiles = round_up(p->tiles, blocks);
}

struct plan plan_bf16(const struct gemm *g, long threads) {
    struct plan p = make_plan(g, TILE_ROWS, CHUNK * sizeof(operand));
    give_threads_own_rows(&p, threads);
    p.abreast = abreast(g, TILE_ROWS, threads);
    return p;
}

static void multiply_tile(long rows, float *out, const operand *a, const pair *w, long depth,
                          const char *ahead, long sharers) {
    long step = ceil_div(PAIR_BYTES / VECTORS, sharers) * VECTORS;
    WITH_ROWS(rows, multiply, out, a, w, depth, ahead, step);
}

void multiply_bf16_block(const void *job, long item, struct thread *thread) {
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
    multiply_bf16_tiles(job, item, thread, sums, multiply_tile);
}
#endif

// Multiplies all the rows, which fit in one tile, by several panels. A work item's panels are far apart, so
// that consecutive items read each stream of weights sequentially.
static void multiply_few_rows(const void *job, long item, struct thread *thread) {
    const struct plan *p = job;
    const struct gemm *g = &p->g;
    pack_block(p, 0, thread);

    long count = p->abreast, apart = ceil_div(p->panels, count);
    const pair *w[MOST_ABREAST];
    for (long n = 0; n < count; n++)
        w[n] = (const pair *)panel_of(&g->matrix, least(item + n * apart, p->panels - 1));
    _Alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
    UNROLL for (int rows = 1; rows <= TILE_ROWS / 2; rows++) {
        UNROLL for (int n = 2; n <= MOST_ABREAST; n++) {
            if (VECTORS == 2 && rows * n <= TILE_ROWS && rows == g->rows && n == count)
                multiply_abreast(rows, n, sums, thread->scratch, w, p->depth);
        }
    }
    for (long n = 0; n < count && item + n * apart < p->panels; n++)
        finish(g, sums + n * g->rows * PANEL, 0, g->rows, item + n * apart);
}

// Divides a product's rows into tiles, and the tiles into row blocks whose operands fit in the L2 cache.
struct plan make_plan(const struct gemm *g, long tile_rows, long bytes_per_chunk) {
    long depth = round_up(round_up(g->matrix.inputs, g->matrix.group), CHUNK),
         tiles = ceil_div(g->rows, tile_rows);
    long row_bytes = depth / CHUNK * bytes_per_chunk,
         block_rows = least(BLOCK_BYTES / row_bytes, MAX_BLOCK_ROWS);
    long block_tiles = (block_rows < MIN_BLOCK_ROWS ? MIN_BLOCK_ROWS : block_rows) / tile_rows;
    long block_bytes = round_up(least(g->rows, block_tiles * tile_rows) * row_bytes, CACHE_LINE);
    return (struct plan){
        *g, num_panels(&g->matrix), depth, tiles, ceil_div(tiles, block_tiles), row_bytes, block_bytes};
}

static void multiply_bf16(struct pool *pool, const struct gemm *g) {
    struct plan p = plan_bf16(g, pool->threads);
    if (p.abreast > 1)
        pool->run(pool, multiply_few_rows, &p, ceil_div(p.panels, p.abreast), p.block_bytes);
    else
        pool->run(pool, multiply_bf16_block, &p, p.blocks * p.panels, p.block_bytes);
}

void gemm(struct pool *pool, const struct gemm *arguments) {
    struct gemm g = *arguments;
    shrink(pool, &g, 1);
    (g.matrix.kind == BF16  ? multiply_bf16
     : g.matrix.kind == FP8 ? multiply_fp8
                            : multiply_integers)(pool, &g);
}

// The arguments of a product in which each head's columns of x meet that head's own bf16 matrix.
struct gemm_by_head {
    struct matrix first;  // the first head's matrix; the other heads' panels follow
    long heads, rows;
    struct rows x;  // [rows][heads][inputs]
    float *out;     // [rows][heads][outputs]
    struct lora lora;
};
EXPORT_SIZE(gemm_by_head);

// Multiplies one row block by all the panels of one head. `job` is the plan of the first head's product.
static void multiply_head(const void *job, long item, struct thread *thread) {
    struct plan p = *(const struct plan *)job;
    long head = item / p.blocks, block = item % p.blocks;
    p.g.matrix = nth_matrix(p.g.matrix, head);
    p.g.x.data += head * p.g.matrix.inputs;
    p.g.out.data += head * p.g.matrix.outputs;
    p.g.lora.number = head;
    if (p.g.lora.table) p.g.lora.shrunk += head * p.g.rows * p.g.lora.sections * p.g.lora.width;
    thread->memo = -1;  // the scratch holds another head's inputs
    if (p.abreast > 1)
        for (long i = 0; i < ceil_div(p.panels, p.abreast); i++) multiply_few_rows(&p, i, thread);
    else
        for (long panel = 0; panel < p.panels; panel++)
            multiply_bf16_block(&p, block * p.panels + panel, thread);
}

EXPORT void gemm_by_head(struct pool *pool, const struct gemm_by_head *h) {
    struct gemm g = {h->first, h->rows, h->x, {h->out, h->heads * h->first.outputs}, .lora = h->lora};
    shrink(pool, &g, h->heads);
    struct plan p = plan_bf16(&g, 1);
    pool->run(pool, multiply_head, &p, h->heads * p.blocks, p.block_bytes);
}
