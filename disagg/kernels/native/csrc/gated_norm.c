// RMSNorm over groups of columns, times the SiLU or the sigmoid of a gate before or after it.
#include "norm.h"
#include "pool.h"

enum { BLOCK_ROWS = 8 };

struct gated_norm {
    long rows, width, group, gate_first, sigmoid;
    struct rows x, gate;
    const float *weight;  // [width]
    float *out;           // [rows][width]
    double eps;
};
EXPORT_SIZE(gated_norm);

static void apply_gate(const struct gated_norm *n, float *out, const float *x, const float *gate) {
    for (long i = 0, count = n->width; i < count; i += LANES) {
        vec g = load_part(gate + i, count - i);
        store_part(out + i, load_part(x + i, count - i) * (n->sigmoid ? sigmoid(g) : silu(g)), count - i);
    }
}

static void norm_rows(const void *job, long item, struct thread *thread) {
    const struct gated_norm *n = job;
    for (long row = item * BLOCK_ROWS; row < least(n->rows, (item + 1) * BLOCK_ROWS); row++) {
        const float *x = row_of(n->x, row), *gate = row_of(n->gate, row);
        float *out = n->out + row * n->width;
        if (n->gate_first) {
            apply_gate(n, out, x, gate);
            x = out;
        }
        for (long i = 0; i < n->width; i += n->group)
            normalize(out + i, x + i, n->weight + i, n->group, n->eps);
        if (!n->gate_first) apply_gate(n, out, out, gate);
    }
}

EXPORT void gated_norm(struct pool *pool, const struct gated_norm *n) {
    pool->run(pool, norm_rows, n, ceil_div(n->rows, BLOCK_ROWS), 0);
}
