// Fills a matrix with zeros. This is a kernel so that a replay does it too.
#include "pool.h"
#include "simd.h"

enum { BLOCK_ROWS = 16 };

struct zeros {
    long rows, width;
    float *out;  // [rows][width]
};
EXPORT_SIZE(zeros);

static void clear_rows(const void *job, long item, struct thread *thread) {
    const struct zeros *z = job;
    long first = item * BLOCK_ROWS;
    memset(z->out + first * z->width, 0, least(BLOCK_ROWS, z->rows - first) * z->width * sizeof(float));
}

EXPORT void zeros(struct pool *pool, const struct zeros *z) {
    pool->run(pool, clear_rows, z, ceil_div(z->rows, BLOCK_ROWS), 0);
}
