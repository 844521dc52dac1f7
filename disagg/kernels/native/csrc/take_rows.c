// Copies some rows of a matrix. This is a kernel so that a replay does it too.
#include "pool.h"
#include "simd.h"

enum { BLOCK_ROWS = 32 };

struct take_rows {
    long rows, width;
    struct rows x;
    const int32_t *indices;  // [rows] each row's index in x
    float *out;              // [rows][width]
};
EXPORT_SIZE(take_rows);

static void copy_rows(const void *job, long item, struct thread *thread) {
    const struct take_rows *t = job;
    for (long row = item * BLOCK_ROWS; row < least(t->rows, (item + 1) * BLOCK_ROWS); row++)
        memcpy(t->out + row * t->width, row_of(t->x, t->indices[row]), t->width * sizeof(float));
}

EXPORT void take_rows(struct pool *pool, const struct take_rows *t) {
    pool->run(pool, copy_rows, t, ceil_div(t->rows, BLOCK_ROWS), 0);
}
