// Packed weights, and products with them.
#pragma once

#include "lora.h"
#include "norm.h"
#include "tile.h"

// Python passes these numbers: `ACTIVATION_NUMBERS` in weights.py, and `native_number` in weight_formats.py.
enum activation { LINEAR = 0, SWIGLU = 1, RELU2 = 2, GEGLU = 3, CLAMPED_SWIGLU = 4 };
enum kind { BF16 = 0, FP8 = 1, INT8 = 2, INT4 = 3, FP4 = 4 };

// A packed matrix, stored as panels that each hold the weights of PANEL outputs. Zeros pad the inputs to
// whole groups and the outputs to whole panels. With a gate, the first half of each panel is the gate and the
// second half the same outputs' up projection. A panel's layout depends on the matrix's kind:
//
//     BF16        pair [inputs / 2][PANEL]
//     any other   float factors[PANEL], and then for each group:
//                     fp16 scales[PANEL]; uint8 zeros[PANEL], if it has any; and the codes, as
//     FP8             uint8 [group / 2][PANEL][2]
//     INT8            uint8 [group / 4][PANEL][4]
//     INT4, FP4       uint8 [group / 8][PANEL][4], with four inputs in the low nibbles
//                     and the next four in the high nibbles
struct matrix {
    const char *panels;
    const float *bias;     // [panels][PANEL], or NULL
    const int32_t *order;  // [inputs] GPTQ's permutation: each column's input, or NULL
    long inputs, outputs, activation, kind, group, has_zeros, panel_bytes;
};

INLINE bool has_gate(const struct matrix *m) { return m->activation != LINEAR && m->activation != RELU2; }
INLINE long panel_outputs(const struct matrix *m) { return has_gate(m) ? PANEL / 2 : PANEL; }
INLINE long num_panels(const struct matrix *m) { return ceil_div(m->outputs, panel_outputs(m)); }
INLINE const char *panel_of(const struct matrix *m, long panel) { return m->panels + panel * m->panel_bytes; }

// Returns one of several matrices that were packed back to back, such as a layer's experts.
INLINE struct matrix nth_matrix(struct matrix first, long number) {
    first.panels += number * num_panels(&first) * first.panel_bytes;
    if (first.bias) first.bias += number * num_panels(&first) * PANEL;
    return first;
}

// The arguments of a product: y = activation(x @ weight.T + bias), and then out = y, or with `add`, out +=
// scale * y.
struct gemm {
    struct matrix matrix;
    long rows;
    struct rows x, out;
    long add;
    double scale;
    const int32_t *x_rows, *out_rows;  // [rows] each row's index in x and in out, or NULL
    const float *row_scales;           // [rows] each row's extra factor on `scale`, or NULL
    struct lora lora;                  // each row's adapter adds its term to x @ weight.T
    const float *norm;                 // [inputs] the weight of an RMSNorm that x passes first, or NULL
    double eps;                        // of that norm
};

EXPORT void gemm(struct pool *pool, const struct gemm *g);

// The rest of this file is shared by the products of all weight formats. A work item of the thread pool is
// one panel times one block of rows. No sum is ever split between items, so neither the batch nor the number
// of threads can change a result.

enum { STREAM_AHEAD = 4096 };  // how many bytes ahead a stream of weights is prefetched
// The max number of panels that one work item multiplies at once.
enum { MOST_ABREAST = 3 };

// How a product is divided into work items.
struct plan {
    struct gemm g;
    long panels, depth;           // depth: the number of inputs, with their padding
    long tiles, blocks;           // rows are spread evenly over tiles, and tiles over row blocks
    long row_bytes, block_bytes;  // the size of one row's packed operands, and of one row block's
    long abreast;                 // how many panels a work item takes, if it takes several
};

struct plan make_plan(const struct gemm *g, long tile_rows, long bytes_per_chunk);
long abreast(const struct gemm *g, long tile_rows, long threads);
void finish(const struct gemm *g, float *sums, long row, long rows, long panel);
// The plan of a product with bf16 weights, and one of its work items. With AMX, gemm_amx.c has these two.
struct plan plan_bf16(const struct gemm *g, long threads);
task multiply_bf16_block;
void multiply_fp8(struct pool *pool, const struct gemm *g);
void multiply_integers(struct pool *pool, const struct gemm *g);

// Multiplies each adapted row by its adapter's A, into `lora.shrunk`. It must precede the product itself.
// With several `heads`, each has its own columns of x and its own factors. It clears `lora.terms`
// unless it has filled them, and `lora.table` if no row is adapted.
void shrink(struct pool *pool, struct gemm *g, long heads);
// Adds the adapters' terms to one panel's sums [rows][PANEL].
void expand(const struct gemm *g, float *sums, long row, long rows, long panel);
// Adds the term of a row's adapter to `out`, which is the embedding of that row's token.
void adapt_embedding(float *out, const struct lora *l, long row, long token, long inputs);

INLINE long first_row(const struct plan *p, long tile) { return p->g.rows * tile / p->tiles; }
INLINE long first_tile(const struct plan *p, long block) { return p->tiles * block / p->blocks; }
INLINE const float *source(const struct gemm *g, long row) {
    return row_of(g->x, g->x_rows ? g->x_rows[row] : row);
}
INLINE float *target(const struct gemm *g, long row) {
    return row_of(g->out, g->out_rows ? g->out_rows[row] : row);
}

// Returns the floats that `input_row` needs as scratch.
INLINE long input_scratch(const struct gemm *g) { return g->norm ? g->matrix.inputs : 1; }

// Returns a row as the weights multiply it: the row of x itself, or its RMSNorm, which is written to
// `scratch`. That norm has the bits of rms_norm.c's.
INLINE const float *input_row(const struct gemm *g, long row, float *scratch) {
    if (!g->norm) return source(g, row);
    normalize(scratch, source(g, row), g->norm, g->matrix.inputs, g->eps);
    return scratch;
}

// Packs a row block's inputs into the thread's scratch, tile after tile, unless the scratch holds them
// already.
INLINE void pack_block(const struct plan *p, long block, struct thread *thread) {
    long base = first_row(p, first_tile(p, block));
    _Alignas(CACHE_LINE) float normed[input_scratch(&p->g)];
    for (long t = first_tile(p, block); thread->memo != block && t < first_tile(p, block + 1); t++) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        operand *packed = (operand *)thread->scratch + (row - base) * p->depth;
        memset(packed + rows * round_up(p->g.matrix.inputs, CHUNK), 0,
               rows * (p->depth - round_up(p->g.matrix.inputs, CHUNK)) * sizeof(operand));
        for (long r = 0; r < rows; r++)
            pack_row(packed, rows, r, input_row(&p->g, row + r, normed), p->g.matrix.inputs, 1);
    }
    thread->memo = block;
}

// Multiplies a tile of operands `a` by the bf16 panel `w`, into out [rows][PANEL]. Meanwhile it prefetches
// from `ahead` on, as many bytes as a panel has, divided by `sharers`.
typedef void tile_product(long rows, float *out, const operand *a, const pair *w, long depth,
                          const char *ahead, long sharers);

// Computes one work item of a product with bf16 weights, a tile at a time. `sums` is scratch for one tile.
INLINE void multiply_bf16_tiles(const struct plan *p, long item, struct thread *thread, float *sums,
                                tile_product *multiply_tile) {
    const struct gemm *g = &p->g;
    long block = item / p->panels, panel = item % p->panels;
    long first = first_tile(p, block), tiles = first_tile(p, block + 1) - first, base = first_row(p, first);
    pack_block(p, block, thread);

    // A row block with one tile prefetches just ahead in its own panel. Several tiles share the work of
    // prefetching the next panel.
    const char *w = panel_of(&g->matrix, panel);
    const char *ahead = w + (tiles == 1 ? STREAM_AHEAD : g->matrix.panel_bytes);
    long width = panel_outputs(&g->matrix);
    for (long t = first; t < first + tiles; t++, ahead += g->matrix.panel_bytes / tiles) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        for (long r = 0; r < rows; r++)
            prefetch_to_write(target(g, row + r) + panel * width, width * sizeof(float));
        const operand *a = (operand *)thread->scratch + (row - base) * p->depth;
        multiply_tile(rows, sums, a, (const pair *)w, p->depth, ahead, tiles);
        finish(g, sums, row, rows, panel);
    }
}
