// RMSNorms over all query heads and over all key heads, in two calls: the mean squares, and then the scaling.
#include "pool.h"
#include "simd.h"

enum { BLOCK_ROWS = 16 };

// The queries and then the keys, with which each row of `qkv` begins.
struct sections {
    long rows, widths[2];
    struct rows qkv;
};

struct joint_squares {
    struct sections sections;
    float *out;  // [rows][2]
};
EXPORT_SIZE(joint_squares);

static void square_rows(const void *job, long item, struct thread *thread) {
    const struct joint_squares *j = job;
    const struct sections s = j->sections;
    for (long row = item * BLOCK_ROWS; row < least(s.rows, (item + 1) * BLOCK_ROWS); row++) {
        const float *q = row_of(s.qkv, row), *k = q + s.widths[0];
        j->out[2 * row] = sum_squares(q, s.widths[0]) / s.widths[0];
        j->out[2 * row + 1] = sum_squares(k, s.widths[1]) / s.widths[1];
    }
}

EXPORT void joint_squares(struct pool *pool, const struct joint_squares *j) {
    pool->run(pool, square_rows, j, ceil_div(j->sections.rows, BLOCK_ROWS), 0);
}

struct joint_norm {
    struct sections sections;
    long ranks;
    const float *squares;  // [ranks][rows][2]
    const float *weight;   // [widths[0] + widths[1]]
    double eps;
};
EXPORT_SIZE(joint_norm);

static void scale_rows(const void *job, long item, struct thread *thread) {
    const struct joint_norm *j = job;
    const struct sections s = j->sections;
    for (long row = item * BLOCK_ROWS; row < least(s.rows, (item + 1) * BLOCK_ROWS); row++) {
        for (long section = 0; section < 2; section++) {
            long first = section * s.widths[0], count = s.widths[section];
            float total = 0, *x = row_of(s.qkv, row) + first;
            for (long rank = 0; rank < j->ranks; rank++)
                total += j->squares[(rank * s.rows + row) * 2 + section];
            float scale = 1 / sqrtf(total / j->ranks + (float)j->eps);
            for (long i = 0; i < count; i += LANES) {
                vec weight = load_part(j->weight + first + i, count - i);
                store_part(x + i, load_part(x + i, count - i) * scale * weight, count - i);
            }
        }
    }
}

EXPORT void joint_norm(struct pool *pool, const struct joint_norm *j) {
    pool->run(pool, scale_rows, j, ceil_div(j->sections.rows, BLOCK_ROWS), 0);
}
