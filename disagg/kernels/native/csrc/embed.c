// Embedding lookup: reads rows of a packed bf16 or symmetric int8 matrix, and writes them in fp32.
#include "gemm.h"
#include "quads.h"

enum { BLOCK_ROWS = 4 };  // few, since each pair of a row's numbers lies in a cache line of its own

struct embed {
    struct matrix table;
    long rows;
    const int32_t *tokens;  // [rows]
    float *out;             // [rows][inputs]
    double scale;
    struct lora lora;
};
EXPORT_SIZE(embed);

static void read_bf16(float *out, const struct matrix *m, long token) {
    const pair *column = (const pair *)panel_of(m, token / PANEL) + token % PANEL;
    for (long i = 0; i < m->inputs; i++) out[i] = widen(column[i / 2 * PANEL] >> i % 2 * 16);
}

static void read_int8(float *out, const struct matrix *m, long token) {
    const float *factors = (const float *)panel_of(m, token / PANEL);
    const int16_t *scales = (const int16_t *)(factors + PANEL);
    long column = token % PANEL, lane = column % LANES;
    for (long first = 0; first < m->inputs; first += m->group, scales += PANEL + m->group * PANEL / 2) {
        const uint8_t *codes = (const uint8_t *)(scales + PANEL) + 4 * column;
        float scale = load_scales(scales + column - lane)[lane] * factors[column];
        for (long i = 0; i < least(m->group, m->inputs - first); i++)
            out[first + i] = scale * (codes[i / 4 * 4 * PANEL + i % 4] - 128);
    }
}

static void embed_rows(const void *job, long item, struct thread *thread) {
    const struct embed *e = job;
    float scale = e->scale;
    for (long row = item * BLOCK_ROWS; row < least(e->rows, (item + 1) * BLOCK_ROWS); row++) {
        float *out = e->out + row * e->table.inputs;
        (e->table.kind == BF16 ? read_bf16 : read_int8)(out, &e->table, e->tokens[row]);
        if (e->lora.table) adapt_embedding(out, &e->lora, row, e->tokens[row], e->table.inputs);
        if (scale != 1)
            for (long i = 0; i < e->table.inputs; i++) out[i] *= scale;
    }
}

EXPORT void embed(struct pool *pool, const struct embed *e) {
    pool->run(pool, embed_rows, e, ceil_div(e->rows, BLOCK_ROWS), 0);
}
