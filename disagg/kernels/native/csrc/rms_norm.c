// RMSNorm of each row, written to the output or added to it.
#include "norm.h"
#include "pool.h"

enum { BLOCK_ROWS = 16 };

struct rms_norm {
    long rows, width;
    struct rows x;
    const float *weight;  // [width]
    float *out;           // [rows][width]
    double eps;
    long add;
    const float *scalar;  // with `add`, a factor on the sum; or NULL
};
EXPORT_SIZE(rms_norm);

static void norm_rows(const void *job, long item, struct thread *thread) {
    const struct rms_norm *n = job;
    float scalar = n->scalar ? *n->scalar : 1;
    for (long row = item * BLOCK_ROWS; row < least(n->rows, (item + 1) * BLOCK_ROWS); row++) {
        float *out = n->out + row * n->width, *normed = n->add ? thread->scratch : out;
        normalize(normed, row_of(n->x, row), n->weight, n->width, n->eps);
        if (n->add)
            for (long i = 0; i < n->width; i++) out[i] = (out[i] + normed[i]) * scalar;
    }
}

EXPORT void rms_norm(struct pool *pool, const struct rms_norm *n) {
    pool->run(pool, norm_rows, n, ceil_div(n->rows, BLOCK_ROWS), n->add ? n->width * sizeof(float) : 0);
}
