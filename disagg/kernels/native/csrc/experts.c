// A mixture of experts: two products for each expert that has tokens. A token's experts are added to its
// residual in the order of their ids, which no batch changes.
#include "gemm.h"

struct experts {
    struct matrix up, down;  // the first expert's matrices; the other experts' panels follow
    long count, rows, top_k;
    struct rows x, residual;
    const int32_t *ids;    // [rows][top_k]
    const float *weights;  // [rows][top_k]
    double scale;
    float *scratch;  // [rows][up.outputs + 2]
    struct lora up_lora, down_lora;
};
EXPORT_SIZE(experts);

EXPORT void experts(struct pool *pool, const struct experts *e) {
    struct rows inner = {e->scratch, e->up.outputs};
    float *weights = row_of(inner, e->rows);
    int32_t *rows = (int32_t *)(weights + e->rows);
    bool used[e->count];
    memset(used, 0, sizeof used);
    for (long i = 0; i < e->rows * e->top_k; i++)
        if (e->ids[i] < e->count) used[e->ids[i]] = true;  // a larger id stands for an expert of another rank

    for (long id = 0; id < e->count; id++) {
        if (!used[id]) continue;
        long count = 0;
        for (long i = 0; i < e->rows * e->top_k; i++) {
            if (e->ids[i] != id) continue;
            if (!count ||
                rows[count - 1] != i / e->top_k) {  // a token that names an expert twice gets one row
                rows[count] = i / e->top_k;
                weights[count++] = 0;
            }
            weights[count - 1] += e->weights[i];
        }
        struct lora up = e->up_lora, down = e->down_lora;
        up.number = down.number = id;
        gemm(pool, &(struct gemm){nth_matrix(e->up, id), count, e->x, inner, .x_rows = rows, .lora = up});
        gemm(pool, &(struct gemm){nth_matrix(e->down, id), count, inner, e->residual, .add = true,
                                  .scale = e->scale, .out_rows = rows, .row_scales = weights, .lora = down});
    }
}
