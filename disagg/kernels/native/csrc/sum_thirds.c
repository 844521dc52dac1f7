// Adds up the products with the three bf16 matrices that stand for one in fp32, smallest first.
#include "pool.h"
#include "simd.h"

enum { BLOCK_ROWS = 64 };

struct sum_thirds {
    long rows, width;
    const float *thirds;  // [rows][high, middle, low][width]
    float *out;           // [rows][width]
};
EXPORT_SIZE(sum_thirds);

static void sum_rows(const void *job, long item, struct thread *thread) {
    const struct sum_thirds *s = job;
    for (long row = item * BLOCK_ROWS; row < least(s->rows, (item + 1) * BLOCK_ROWS); row++) {
        const float *high = s->thirds + row * 3 * s->width, *middle = high + s->width,
                    *low = middle + s->width;
        for (long i = 0; i < s->width; i++) s->out[row * s->width + i] = low[i] + middle[i] + high[i];
    }
}

EXPORT void sum_thirds(struct pool *pool, const struct sum_thirds *s) {
    pool->run(pool, sum_rows, s, ceil_div(s->rows, BLOCK_ROWS), 0);
}
