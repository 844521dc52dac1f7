// Matrix products with bf16 weights, on AMX. Its instruction rounds differently from any vector instruction,
// so every row takes it, even a batch of one.
#define BF16_OPERANDS_ON_AMX
#include "gemm.h"

#ifdef __AMX_BF16__
#include "amx.h"

struct plan plan_bf16(const struct gemm *g, long threads) {
    struct plan p = make_plan(g, AMX_ROWS, CHUNK * sizeof(operand));
    p.block_bytes += REGISTER_BYTES;
    p.abreast = 1;
    return p;
}

static void multiply_tile(long rows, float *out, const operand *a, const pair *w, long depth,
                          const char *ahead, long sharers) {
    long step = round_up(ceil_div(CHUNK / 2 * PAIR_BYTES, sharers), CACHE_LINE);
    multiply_in_registers(rows, out, a, w, depth, ahead, step);
}

void multiply_bf16_block(const void *job, long item, struct thread *thread) {
    _Alignas(CACHE_LINE) float sums[AMX_ROWS * PANEL];
    shape_registers(REGISTER_ROW_BYTES);
    multiply_bf16_tiles(job, item, thread, sums, multiply_tile);
}
#endif
