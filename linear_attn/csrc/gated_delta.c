// The gated delta rule. The normalization of q and k goes into the scan's factors, so neither is copied.
#include "scan.h"

static const float L2_EPS = 1e-6f;

struct gated_delta {
    struct scan scan;
    struct rows a, b;             // [rows][heads]
    const float *rate, *dt_bias;  // [heads]
    long by_channel;              // if set, a and dt_bias have key_dim values for each head
};
EXPORT_SIZE(gated_delta);

// Returns token t's factors, given its decay.
INLINE struct factors delta_factors(const struct gated_delta *d, struct head head, long t, float decay) {
    long dim = d->scan.key_dim;
    float strength = 1 / (1 + expf(-row_of(d->b, head.start + t)[head.index]));
    float key_scale = 1 / sqrtf(sum_squares(row_of(head.k, t), dim) + L2_EPS);
    return (struct factors){
        .decay = decay,
        .write = strength * key_scale,
        .erase = decay * key_scale,
        .read = 1 / sqrtf((sum_squares(row_of(head.q, t), dim) + L2_EPS) * dim),
    };
}

static void delta_head(const void *job, long item, struct thread *thread) {
    const struct gated_delta *d = job;
    struct head head = find_head(&d->scan, item, thread);
    long h = head.index;
    for (long t = 0; t < head.length; t++) {
        float decay = expf(d->rate[h] * softplus(row_of(d->a, head.start + t)[h] + d->dt_bias[h]));
        head.factors[t] = delta_factors(d, head, t, decay);
    }
    scan_head(DELTA, &d->scan, head);
}

// Returns max(x, 0) + log(1 + e) in each lane, where e = exp(-|x|). The logarithm is the series of
// 2 atanh(z), where z = e / (2 + e) is at most 1/3.
INLINE vec softplus_lanes(vec x) {
    vec e = exp_negative((vec)((words)x | 0x80000000)), z = e / (2 + e), series = {0};
    UNROLL for (int n = 15; n > 0; n -= 2) series = fmadd(series, z * z, splat(2.f / n));
    return fmadd(series, z, larger(splat(0), x));
}

static void channel_delta_head(const void *job, long item, struct thread *thread) {
    const struct gated_delta *d = job;
    struct head head = find_head(&d->scan, item, thread);
    long h = head.index, dim = d->scan.key_dim;
    for (long t = 0; t < head.length; t++) {
        const float *a = row_of(d->a, head.start + t) + h * dim, *bias = d->dt_bias + h * dim;
        for (long i = 0; i < dim; i += LANES) {
            vec step = softplus_lanes(load_part(a + i, dim - i) + load_part(bias + i, dim - i));
            store_part(head.decays + t * dim + i, exp_negative(d->rate[h] * step), dim - i);
        }
        head.factors[t] = delta_factors(d, head, t, 1);
    }
    scan_head(CHANNEL_DELTA, &d->scan, head);
}

EXPORT void gated_delta(struct pool *pool, const struct gated_delta *d) {
    if (d->by_channel)
        run_scan(CHANNEL_DELTA, pool, channel_delta_head, d, &d->scan);
    else
        run_scan(DELTA, pool, delta_head, d, &d->scan);
}
