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

void multiply_bf16_block(const void *job, long item, struct thread *thread) {
    const struct plan *p = job;
    const struct gemm *g = &p->g;
    long block = item / p->panels, panel = item % p->panels;
    long first = first_tile(p, block), end = first_tile(p, block + 1), base = first_row(p, first);
    pack_block(p, block, thread);
    shape_registers(REGISTER_ROW_BYTES);

    // A row block with one tile prefetches just ahead in its own panel. Several tiles share the work of
    // prefetching the next panel.
    const char *w = panel_of(&g->matrix, panel);
    const char *ahead = w + (end - first == 1 ? STREAM_AHEAD : g->matrix.panel_bytes);
    long step = round_up(ceil_div(CHUNK / 2 * PAIR_BYTES, end - first), CACHE_LINE);
    long width = panel_outputs(&g->matrix);
    for (long t = first; t < end; t++, ahead += g->matrix.panel_bytes / (end - first)) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        for (long r = 0; r < rows; r++)
            prefetch_to_write(target(g, row + r) + panel * width, width * sizeof(float));
        const operand *a = (operand *)thread->scratch + (row - base) * p->depth;
        _Alignas(CACHE_LINE) float sums[AMX_ROWS * PANEL];
        multiply_in_registers(rows, sums, a, (const pair *)w, p->depth, ahead, step);
        finish(g, sums, row, rows, panel);
    }
}
#endif
