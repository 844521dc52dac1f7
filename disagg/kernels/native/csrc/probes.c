// Loops that only read memory, or only multiply. The benchmark times them for the hardware's peak rates.
#include "tile.h"
#ifdef __AMX_BF16__
#include "amx.h"
#endif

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

#ifdef __AMX_BF16__
enum { AMX_ROUNDS = ROUNDS / 8, PIECE_BYTES = AMX_ROWS * PAIR_BYTES };
static const long PIECE_PRODUCTS = (long)AMX_ROUNDS * AMX_ROWS * PANEL * CHUNK;

static void multiply_piece(const void *job, long item, struct thread *thread) {
    // The operands are not zeros, which draw less power and so allow a faster clock than real weights do.
    bf16 *numbers = thread->scratch;
    for (long i = 0; i < AMX_ROWS * CHUNK; i++) numbers[i] = narrow(1.f / (i + 2));
    shape_registers(REGISTER_ROW_BYTES);
    clear_registers(AMX_ROWS);
    ADD_TO_REGISTERS(_tile_dpbf16ps, AMX_ROWS, numbers, REGISTER_ROW_BYTES, numbers);
    for (long round = 1; round < AMX_ROUNDS; round++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    store_registers(AMX_ROWS, thread->scratch);
}
#else
enum { PIECE_BYTES = SUMS * sizeof(vec) };
static const long PIECE_PRODUCTS = ROUNDS * SUMS * (sizeof(vec) / sizeof(operand));

static void multiply_piece(const void *job, long item, struct thread *thread) {
    vec sums[SUMS], x = splat(1.f / (item + 2));
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = splat(i);
    for (long round = 0; round < ROUNDS; round++) {
        UNROLL for (int i = 0; i < SUMS; i++) {
#ifdef BF16_OPERANDS
            sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x);
#else
            sums[i] = fmadd(sums[i], x, x);
#endif
        }
    }
    UNROLL for (int i = 0; i < SUMS; i++) store((float *)thread->scratch + i * LANES, sums[i]);
}
#endif

EXPORT void probe_read(struct pool *pool, const struct probe_read *p) {
    pool->run(pool, read_piece, p, p->pieces, sizeof(vec));
}

EXPORT void probe_peak(struct pool *pool, const struct probe_peak *p) {
    pool->run(pool, multiply_piece, p, p->pieces, PIECE_BYTES);
    *p->flops = 2 * p->pieces * PIECE_PRODUCTS;
}
