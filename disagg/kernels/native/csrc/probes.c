// Loops that do nothing but read memory, or nothing but multiply, for the benchmark's floor.
#include "tile.h"

enum { PIECE = 1 << 20, AHEAD = 4096, SUMS = LANES == 16 ? 24 : 12, ROUNDS = 1 << 16 };

// The operations of one piece of `probe_peak`.
EXPORT const long probe_flops = 2L * ROUNDS * SUMS * LANES * (sizeof(float) / sizeof(operand));

struct probe {
    const char *memory;
    long pieces;
    long streams;  // a power of two: some processors read faster from several places at once
};

static void read_piece(const void *job, long item, struct thread *thread) {
    const struct probe *p = job;
    long length = p->pieces * PIECE / p->streams, share = PIECE / p->streams;
    words seen = {0};
    for (long i = item * share; i < (item + 1) * share; i += CACHE_LINE)
        for (const char *line = p->memory + i; line < p->memory + p->pieces * PIECE; line += length) {
            prefetch(line + AHEAD);
            seen |= load_pairs((const pair *)line);
        }
    *(words *)thread->scratch = seen;
}

static void multiply_piece(const void *job, long item, struct thread *thread) {
    vec sums[SUMS], x = splat(1.f / (item + 2));
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = splat(i);
    for (long round = 0; round < ROUNDS; round++) {
        UNROLL for (int i = 0; i < SUMS; i++) {
#ifdef __AVX512BF16__
            sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x);
#else
            sums[i] = fmadd(sums[i], x, x);
#endif
        }
    }
    UNROLL for (int i = 0; i < SUMS; i++) store((float *)thread->scratch + i * LANES, sums[i]);
}

EXPORT void probe_read(struct pool *pool, const struct probe *p) {
    pool->run(pool, read_piece, p, p->pieces, sizeof(vec));
}

EXPORT void probe_peak(struct pool *pool, const struct probe *p) {
    pool->run(pool, multiply_piece, p, p->pieces, SUMS * sizeof(vec));
}
