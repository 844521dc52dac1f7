// Packed weights, and products with them.
#pragma once

#include "tile.h"

enum activation { LINEAR, SWIGLU, RELU2 };

// Zeros pad the inputs to whole chunks and the outputs to whole panels. For SWIGLU the first half of each
// panel is the gate and the second half the same outputs' up projection.
struct matrix {
    const pair *panels;  // [panels][inputs / 2][PANEL]
    const float *bias;   // [panels][PANEL], or NULL
    long inputs, outputs, activation;
};

INLINE long panel_outputs(const struct matrix *m) { return m->activation == SWIGLU ? PANEL / 2 : PANEL; }
INLINE long num_panels(const struct matrix *m) { return ceil_div(m->outputs, panel_outputs(m)); }
INLINE long panel_pairs(const struct matrix *m) { return round_up(m->inputs, CHUNK) / 2 * PANEL; }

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
