// Packed weights, and products with them.
#pragma once

#include "tile.h"

enum activation { LINEAR, SWIGLU, RELU2 };
enum kind { BF16, FP8, INT8, INT4, FP4 };

// Zeros pad the inputs to whole groups and the outputs to whole panels. For SWIGLU the first half of each
// panel is the gate and the second half the same outputs' up projection. A panel is, by its kind:
//
//     BF16        pair [inputs / 2][PANEL]
//     any other   float factors[PANEL], and then for each group:
//                     fp16 scales[PANEL]; uint8 zeros[PANEL], if it has any; and the codes, as
//     FP8             uint8 [group / 2][PANEL][2]
//     INT8            uint8 [group / 4][PANEL][4]
//     INT4, FP4       uint8 [group / 8][PANEL][4], with four inputs in the low nibbles and the next in the
//     high
struct matrix {
    const char *panels;
    const float *bias;     // [panels][PANEL], or NULL
    const int32_t *order;  // [inputs] the input that each column takes, or NULL
    long inputs, outputs, activation, kind, group, has_zeros, panel_bytes;
};

INLINE long panel_outputs(const struct matrix *m) { return m->activation == SWIGLU ? PANEL / 2 : PANEL; }
INLINE long num_panels(const struct matrix *m) { return ceil_div(m->outputs, panel_outputs(m)); }
INLINE const char *panel_of(const struct matrix *m, long panel) { return m->panels + panel * m->panel_bytes; }

// y = activation(x @ weight.T + bias), and then out = y, or out += scale * y.
struct gemm {
    struct matrix matrix;
    long rows;
    struct rows x, out;
    long add;
    double scale;
    const int32_t *x_rows, *out_rows;  // [rows] where each row comes from and goes to, or NULL
    const float *row_scales;           // [rows] further factors of what is added, or NULL
};

EXPORT void gemm(struct pool *pool, const struct gemm *g);

// What the products of all kinds share. An item is one panel times one block of rows. No sum is ever split
// between items, so the batch and the threads cannot change a result.

enum { STREAM_AHEAD = 4096 };  // bytes
enum { MOST_ABREAST = 3 };

struct plan {
    struct gemm g;
    long panels, depth;           // depth: the inputs with their padding
    long tiles, blocks;           // the rows are spread evenly over the tiles, and those over the blocks
    long row_bytes, block_bytes;  // of packed operands
    long abreast;                 // the panels of an item, if it has several
};

struct plan make_plan(const struct gemm *g, long tile_rows, long bytes_per_chunk);
long abreast(const struct gemm *g, long tile_rows, long threads);
void finish(const struct gemm *g, const float *sums, long row, long rows, long panel);
void multiply_fp8(struct pool *pool, const struct gemm *g);
void multiply_integers(struct pool *pool, const struct gemm *g);

INLINE long first_row(const struct plan *p, long tile) { return p->g.rows * tile / p->tiles; }
INLINE long first_tile(const struct plan *p, long block) { return p->tiles * block / p->blocks; }
INLINE const float *source(const struct gemm *g, long row) {
    return row_of(g->x, g->x_rows ? g->x_rows[row] : row);
}
INLINE float *target(const struct gemm *g, long row) {
    return row_of(g->out, g->out_rows ? g->out_rows[row] : row);
}

// Writes a block's tiles, one after another, unless the thread's scratch holds them already.
INLINE void pack_block(const struct plan *p, long block, struct thread *thread) {
    long base = first_row(p, first_tile(p, block));
    for (long t = first_tile(p, block); thread->memo != block && t < first_tile(p, block + 1); t++) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        operand *packed = (operand *)thread->scratch + (row - base) * p->depth;
        memset(packed + rows * round_up(p->g.matrix.inputs, CHUNK), 0,
               rows * (p->depth - round_up(p->g.matrix.inputs, CHUNK)) * sizeof(operand));
        for (long r = 0; r < rows; r++)
            pack_row(packed, rows, r, source(&p->g, row + r), p->g.matrix.inputs, 1);
    }
    thread->memo = block;
}
