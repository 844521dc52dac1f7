// The kernels of vision towers that treat each patch alone: LayerNorm, GELU, and RoPE on two axes.
#include "gelu.h"
#include "norm.h"
#include "patches.h"
#include "pool.h"

enum { BLOCK_ROWS = 16, BLOCK_ELEMENTS = 16384 };

struct layer_norm {
    long rows, width;
    struct rows x;
    const float *weight, *bias;  // [width]
    float *out;                  // [rows][width]
    double eps;
};
EXPORT_SIZE(layer_norm);

static void layer_norm_rows(const void *job, long item, struct thread *thread) {
    const struct layer_norm *n = job;
    long width = n->width;
    for (long row = item * BLOCK_ROWS; row < least(n->rows, (item + 1) * BLOCK_ROWS); row++) {
        const float *x = row_of(n->x, row);
        float *out = n->out + row * width;
        vec sum = {0};
        for (long i = 0; i < width; i += LANES) sum += load_part(x + i, width - i);
        float mean = sum_lanes(sum) / width;
        for (long i = 0; i < width; i += LANES)
            store_part(out + i, load_part(x + i, width - i) - mean, width - i);
        normalize(out, out, n->weight, width, n->eps);
        for (long i = 0; i < width; i++) out[i] += n->bias[i];
    }
}

EXPORT void layer_norm(struct pool *pool, const struct layer_norm *n) {
    pool->run(pool, layer_norm_rows, n, ceil_div(n->rows, BLOCK_ROWS), 0);
}

struct apply_gelu {
    long count;
    float *x;  // [count]
    long exact;
};
EXPORT_SIZE(apply_gelu);

static void gelu_block(const void *job, long item, struct thread *thread) {
    const struct apply_gelu *g = job;
    long first = item * BLOCK_ELEMENTS, end = least(g->count, first + BLOCK_ELEMENTS);
    float *x = g->x;
    if (g->exact)
        for (long i = first; i < end; i++) x[i] *= (1 + erff(x[i] * (float)M_SQRT1_2)) / 2;
    else
        for (long i = first; i < end; i += LANES) store_part(x + i, gelu(load_part(x + i, end - i)), end - i);
}

EXPORT void apply_gelu(struct pool *pool, const struct apply_gelu *g) {
    pool->run(pool, gelu_block, g, ceil_div(g->count, BLOCK_ELEMENTS), 0);
}

struct rotate_patches {
    long pair_distance;
    struct patches patches;
    const float *rotary;  // [count][cos, sin][head_dim / 2]
    const float *norms;   // [queries, keys, values][head_dim], or NULL
    double eps;
};
EXPORT_SIZE(rotate_patches);

// Rotates each pair (x[i], x[count + i]).
INLINE void rotate_run(float *restrict x, const float *cos, const float *sin, long count) {
    for (long i = 0; i < count; i++) {
        float first = x[i], second = x[count + i];
        x[i] = first * cos[i] - second * sin[i];
        x[count + i] = second * cos[i] + first * sin[i];
    }
}

static void rotate_rows(const void *job, long item, struct thread *thread) {
    const struct rotate_patches *r = job;
    const struct patches *p = &r->patches;
    long dim = p->head_dim, rotated = p->heads + p->kv_heads;
    for (long patch = item * BLOCK_ROWS; patch < least(p->count, (item + 1) * BLOCK_ROWS); patch++) {
        const float *cos = r->rotary + patch * dim, *sin = cos + dim / 2;
        for (long head = 0; head < rotated + p->kv_heads; head++) {
            float *x = head_of(p, patch, head);
            if (r->norms)
                normalize(x, x, r->norms + ((head >= p->heads) + (head >= rotated)) * dim, dim, r->eps);
            for (long at = 0; head < rotated && at < dim / 2; at += r->pair_distance)
                rotate_run(x + 2 * at, cos + at, sin + at, r->pair_distance);
        }
    }
}

EXPORT void rotate_patches(struct pool *pool, const struct rotate_patches *r) {
    pool->run(pool, rotate_rows, r, ceil_div(r->patches.count, BLOCK_ROWS), 0);
}
