// Hyper-connections: a residual of `count` streams of `hidden` floats. kernels/hyper.py describes them.
#include "norm.h"
#include "pool.h"

enum { BLOCK_ROWS = 4 };

#define EACH_ROW(row, item, rows) \
    for (long row = (item) * BLOCK_ROWS; row < least(rows, ((item) + 1) * BLOCK_ROWS); row++)

struct hyper_spread {
    long rows, count, hidden;
    struct rows x;
    float *out;  // [rows][count][hidden]
};
EXPORT_SIZE(hyper_spread);

static void spread_rows(const void *job, long item, struct thread *thread) {
    const struct hyper_spread *h = job;
    EACH_ROW(row, item, h->rows)
    for (long s = 0; s < h->count; s++)
        memcpy(h->out + (row * h->count + s) * h->hidden, row_of(h->x, row), h->hidden * sizeof(float));
}

EXPORT void hyper_spread(struct pool *pool, const struct hyper_spread *h) {
    pool->run(pool, spread_rows, h, ceil_div(h->rows, BLOCK_ROWS), 0);
}

struct hyper_norm {
    long rows, count, hidden;
    float *streams;       // [rows][count][hidden]
    const float *output;  // [rows][hidden], or NULL to inject nothing
    struct rows logits;
    const float *weight;  // [count][hidden], or NULL to normalize nothing
    float *out;           // like `streams`
    double eps;
};
EXPORT_SIZE(hyper_norm);

static void norm_rows(const void *job, long item, struct thread *thread) {
    const struct hyper_norm h = *(const struct hyper_norm *)job;
    EACH_ROW(row, item, h.rows)
    for (long s = 0; s < h.count; s++) {
        long first = (row * h.count + s) * h.hidden;
        float *stream = h.streams + first;
        if (h.output) {
            float share = 2 * sigmoid(splat(row_of(h.logits, row)[s] / h.count))[0];
            for (long i = 0; i < h.hidden; i++) stream[i] += share * h.output[row * h.hidden + i];
        }
        if (h.weight) normalize(h.out + first, stream, h.weight + s * h.hidden, h.hidden, h.eps);
    }
}

EXPORT void hyper_norm(struct pool *pool, const struct hyper_norm *h) {
    pool->run(pool, norm_rows, h, ceil_div(h->rows, BLOCK_ROWS), 0);
}

struct hyper_activate {
    long rows, count, width;
    struct rows x;
    float *out;  // [rows][width]
};
EXPORT_SIZE(hyper_activate);

static void activate_rows(const void *job, long item, struct thread *thread) {
    const struct hyper_activate h = *(const struct hyper_activate *)job;
    EACH_ROW(row, item, h.rows)
    for (long i = 0; i < h.width; i += LANES) {
        vec x = load_part(row_of(h.x, row) + i, h.width - i);
        store_part(h.out + row * h.width + i, silu(x / (float)h.count), h.width - i);
    }
}

EXPORT void hyper_activate(struct pool *pool, const struct hyper_activate *h) {
    pool->run(pool, activate_rows, h, ceil_div(h->rows, BLOCK_ROWS), 0);
}

struct hyper_mix {
    long rows, count, hidden;
    const float *normed, *gates;  // [rows][count][hidden]
    float *mean, *zeros;          // [rows][hidden]
};
EXPORT_SIZE(hyper_mix);

static void mix_rows(const void *job, long item, struct thread *thread) {
    const struct hyper_mix h = *(const struct hyper_mix *)job;
    EACH_ROW(row, item, h.rows) {
        for (long i = 0; i < h.hidden; i += LANES) {
            vec sum = {0};
            for (long s = 0, left = h.hidden - i; s < h.count; s++) {
                long at = (row * h.count + s) * h.hidden + i;
                sum = fmadd(load_part(h.normed + at, left), sigmoid(load_part(h.gates + at, left)), sum);
            }
            store_part(h.mean + row * h.hidden + i, sum / (float)h.count, h.hidden - i);
        }
        memset(h.zeros + row * h.hidden, 0, h.hidden * sizeof(float));
    }
}

EXPORT void hyper_mix(struct pool *pool, const struct hyper_mix *h) {
    pool->run(pool, mix_rows, h, ceil_div(h->rows, BLOCK_ROWS), 0);
}
