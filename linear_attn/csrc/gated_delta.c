// The gated delta rule. The normalization of q and k goes into the scan's factors, so neither is copied.
#include "scan.h"

static const float L2_EPS = 1e-6f;

struct gated_delta {
    struct scan scan;
    struct rows a, b;             // [rows][heads]
    const float *rate, *dt_bias;  // [heads]
};
EXPORT_SIZE(gated_delta);

static void delta_head(const void *job, long item, struct thread *thread) {
    const struct gated_delta *d = job;
    struct head head = find_head(&d->scan, item, thread);
    long h = head.index, dim = d->scan.key_dim;
    for (long t = 0; t < head.length; t++) {
        float decay = expf(d->rate[h] * softplus(row_of(d->a, head.start + t)[h] + d->dt_bias[h]));
        float strength = 1 / (1 + expf(-row_of(d->b, head.start + t)[h]));
        float key_scale = 1 / sqrtf(sum_squares(row_of(head.k, t), dim) + L2_EPS);
        head.factors[t] = (struct factors){
            .decay = decay,
            .write = strength * key_scale,
            .erase = decay * key_scale,
            .read = 1 / sqrtf((sum_squares(row_of(head.q, t), dim) + L2_EPS) * dim),
        };
    }
    scan_head(true, &d->scan, head);
}

EXPORT void gated_delta(struct pool *pool, const struct gated_delta *d) {
    run_scan(pool, delta_head, d, &d->scan);
}
