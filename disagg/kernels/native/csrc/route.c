// Chooses each token's experts from the router's logits.
#include "pool.h"
#include "simd.h"

enum { BLOCK_ROWS = 8, ELSEWHERE = 1 << 30 };  // `ELSEWHERE` is as in kernels/interface.py

struct route {
    long rows, experts, top_k, softmax, normalize, groups, top_groups;
    double scale;
    const float *bias, *expert_scales;  // [experts], or NULL
    struct rows logits;
    int32_t *ids;           // [rows][top_k]
    float *weights;         // [rows][top_k]
    long first_held, held;  // this rank's experts
};
EXPORT_SIZE(route);

// Returns the argmax among the entries that are still `open`, and closes it. Ties go to the first. Even with
// NaN values, it never returns a closed entry.
static long take_best(const float *values, bool *open, long count) {
    long best = 0;
    while (!open[best]) best++;
    for (long i = best + 1; i < count; i++)
        if (values[i] > values[best] && open[i]) best = i;
    open[best] = false;
    return best;
}

static void score(const struct route *r, const float *logits, float *scores) {
    long count = r->experts;
    float max = -INFINITY, total = 0;
    for (long e = 0; e < count; e++) max = logits[e] > max ? logits[e] : max;
    for (long e = 0; e < count; e += LANES) {
        vec x = load_part(logits + e, count - e);
        store_part(scores + e, r->softmax ? exp_negative(x - max) : sigmoid(x), count - e);
    }
    if (!r->softmax) return;
    for (long e = 0; e < count; e++) total += scores[e];
    for (long e = 0; e < count; e++) scores[e] /= total;
}

// Leaves open only the experts of the `top_groups` groups whose two best scores have the highest sum.
static void close_groups(const struct route *r, const float *biased, bool *open) {
    long size = r->experts / r->groups;
    float sums[r->groups];
    bool losing[r->groups];
    for (long g = 0; g < r->groups; g++) {
        sums[g] = 0;
        losing[g] = true;
        for (long i = 0; i < least(2, size); i++)
            sums[g] += biased[g * size + take_best(biased + g * size, open + g * size, size)];
    }
    for (long i = 0; i < r->top_groups; i++) take_best(sums, losing, r->groups);
    for (long g = 0; g < r->groups; g++) memset(open + g * size, !losing[g], size);
}

// Renumbers a row's choices from this rank's first expert, and marks those that other ranks hold.
static void keep_held(const struct route *r, int32_t *ids, float *weights) {
    for (long k = 0; k < r->top_k; k++) {
        ids[k] -= r->first_held;
        if (ids[k] >= 0 && ids[k] < r->held) continue;
        ids[k] = ELSEWHERE;
        weights[k] = 0;
    }
}

static void route_rows(const void *job, long item, struct thread *thread) {
    const struct route *r = job;
    float *scores = thread->scratch, *biased = scores + r->experts;
    bool *open = (bool *)(biased + r->experts);
    for (long row = item * BLOCK_ROWS; row < least(r->rows, (item + 1) * BLOCK_ROWS); row++) {
        score(r, row_of(r->logits, row), scores);
        for (long e = 0; e < r->experts; e++) biased[e] = r->bias ? scores[e] + r->bias[e] : scores[e];
        memset(open, true, r->experts);
        if (r->groups > 1) close_groups(r, biased, open);
        int32_t *ids = r->ids + row * r->top_k;
        float total = 1e-20f;  // sigmoid scores can all be 0
        for (long k = 0; k < r->top_k; k++) {
            ids[k] = take_best(biased, open, r->experts);
            total += scores[ids[k]];
        }
        for (long k = 0; k < r->top_k; k++) {
            double scale = r->expert_scales ? r->scale * r->expert_scales[ids[k]] : r->scale;
            r->weights[row * r->top_k + k] = scores[ids[k]] / (r->normalize ? total : 1) * scale;
        }
        keep_held(r, ids, r->weights + row * r->top_k);
    }
}

EXPORT void route(struct pool *pool, const struct route *r) {
    pool->run(pool, route_rows, r, ceil_div(r->rows, BLOCK_ROWS),
              r->experts * (2 * sizeof(float) + sizeof(bool)));
}
