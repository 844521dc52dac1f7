// Mamba-2's selective scan: C is the query, B the key and x the value.
#include "scan.h"

struct mamba2 {
    struct scan scan;
    struct rows dt;                      // [rows][heads]
    const float *rate, *dt_bias, *skip;  // [heads]
    double dt_min, dt_max;
};
EXPORT_SIZE(mamba2);

static void mamba_head(const void *job, long item, struct thread *thread) {
    const struct mamba2 *m = job;
    struct head head = find_head(&m->scan, item, thread);
    long h = head.index;
    for (long t = 0; t < head.length; t++) {
        float step = softplus(row_of(m->dt, head.start + t)[h] + m->dt_bias[h]);
        step = step < m->dt_min ? m->dt_min : step > m->dt_max ? m->dt_max : step;
        head.factors[t] =
            (struct factors){.decay = expf(m->rate[h] * step), .write = step, .skip = m->skip[h]};
    }
    scan_head(MAMBA, &m->scan, head);
}

EXPORT void mamba2(struct pool *pool, const struct mamba2 *m) {
    run_scan(MAMBA, pool, mamba_head, m, &m->scan);
}
