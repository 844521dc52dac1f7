// Loops that only read memory, or only multiply. The benchmark times them for the hardware's peak rates.
#include "tile.h"

enum { PIECE = 1 << 20, AHEAD = 4096, SUMS = LANES == 16 ? 24 : 12, ROUNDS = 1 << 16 };

// A probe of memory bandwidth. `streams` and `prefetches` choose how it reads, because the fastest way
// differs between processors.
struct probe_read {
    const char *memory;
    long pieces;
    long streams;  // how many ranges of memory are read side by side; a power of two
    long prefetches;
};
EXPORT_SIZE(probe_read);

struct probe_peak {
    long pieces;
    long *flops;  // output: the number of floating-point operations done
};
EXPORT_SIZE(probe_peak);

static void read_piece(const void *job, long item, struct thread *thread) {
    const struct probe_read p = *(const struct probe_read *)job;
    long length = p.pieces * PIECE / p.streams, share = PIECE / p.streams;
    words seen = {0};
    for (long i = item * share; i < (item + 1) * share; i += CACHE_LINE)
        for (const char *line = p.memory + i; line < p.memory + p.pieces * PIECE; line += length) {
            if (p.prefetches) prefetch(line + AHEAD);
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

EXPORT void probe_read(struct pool *pool, const struct probe_read *p) {
    pool->run(pool, read_piece, p, p->pieces, sizeof(vec));
}

EXPORT void probe_peak(struct pool *pool, const struct probe_peak *p) {
    pool->run(pool, multiply_piece, p, p->pieces, SUMS * sizeof(vec));
    *p->flops = 2 * p->pieces * ROUNDS * SUMS * (sizeof(vec) / sizeof(operand));
}
