// The recurrence that the gated delta rule and Mamba-2 share. For each token, with S one head's state:
//
//     S = decay S + k (write (v - erase k'S))'        out = read q'S + skip v
//
// The columns of S are independent, so a block of them stays in the first-level cache while all tokens
// pass. One code serves prefill and decode, which is why the two agree to the bit.
#pragma once

#include "pool.h"
#include "sequences.h"
#include "simd.h"

enum { SCAN_VECTORS = LANES == 8 ? 2 : 4, SCAN_COLUMNS = SCAN_VECTORS * LANES, SCAN_AHEAD = 2 };

struct scan {
    struct sequences sequences;
    struct rows q, k;  // [rows][key_heads][key_dim]
    struct rows v;     // [rows][heads][value_dim]
    float *out;        // [rows][heads][value_dim]
    float *state;      // [slots][heads][key_dim][value_dim]
    long slot_stride, key_heads, heads, key_dim, value_dim;
};

struct factors {
    float decay, write, erase, read, skip;
};

// One item: a head of a sequence.
struct head {
    long index, start, length;
    bool fresh;
    struct rows q, k, v, out, state;  // from the sequence's first row
    float *block;                     // [key_dim][SCAN_COLUMNS], since the state's own stride would alias
    struct factors *factors;          // [length], for the caller to fill
};

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE struct head find_head(const struct scan *scan, long item, struct thread *thread) {
    long s = item / scan->heads, h = item % scan->heads, start = scan->sequences.starts[s];
    long key = h / (scan->heads / scan->key_heads) * scan->key_dim, value = h * scan->value_dim;
    long width = scan->heads * scan->value_dim;
    float *slot = scan->state + scan->sequences.slots[s] * scan->slot_stride, *block = thread->scratch;
    return (struct head){
        .index = h,
        .start = start,
        .length = scan->sequences.starts[s + 1] - start,
        .fresh = scan->sequences.fresh[s],
        .q = {row_of(scan->q, start) + key, scan->q.stride},
        .k = {row_of(scan->k, start) + key, scan->k.stride},
        .v = {row_of(scan->v, start) + value, scan->v.stride},
        .out = {scan->out + start * width + value, width},
        .state = {slot + value * scan->key_dim, scan->value_dim},
        .block = block,
        .factors = (struct factors *)(block + scan->key_dim * SCAN_COLUMNS),
    };
}

// `vectors` vectors of columns from `column` on, with `lanes` columns in each.
INLINE void scan_columns(bool erases, int vectors, long lanes, long column, long key_dim, struct head h) {
    float zeros[SCAN_COLUMNS] = {0};
    struct rows state = {h.state.data + column, h.state.stride}, block = {h.block, SCAN_COLUMNS};
    struct rows from = h.fresh ? (struct rows){zeros, 0} : state;
    vec recalled[SCAN_VECTORS] = {0};  // k'S for the coming token
    for (long i = 0; erases && i < key_dim; i++) {
        UNROLL for (int j = 0; j < vectors; j++) {
            recalled[j] =
                fmadd(splat(h.k.data[i]), load_part(row_of(from, i) + j * LANES, lanes), recalled[j]);
        }
    }

    for (long t = 0; t < h.length; t++, from = block) {
        bool last = t + 1 == h.length;
        struct rows to = last ? state : block;
        struct factors f = h.factors[t];
        const float *q = row_of(h.q, t), *k = row_of(h.k, t), *next_k = row_of(h.k, last ? t : t + 1);
        const float *v = row_of(h.v, t) + column;
        float *out = row_of(h.out, t) + column;
        if (t + SCAN_AHEAD < h.length) {
            prefetch_bytes(q + SCAN_AHEAD * h.q.stride, key_dim * sizeof(float));
            prefetch_bytes(k + SCAN_AHEAD * h.k.stride, key_dim * sizeof(float));
            prefetch_bytes(v + SCAN_AHEAD * h.v.stride, vectors * sizeof(vec));
            prefetch_bytes(out + SCAN_AHEAD * h.out.stride, vectors * sizeof(vec));
        }
        vec written[SCAN_VECTORS], found[SCAN_VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) {
            written[j] = load_part(v + j * LANES, lanes);
            written[j] = f.write * (erases ? written[j] - f.erase * recalled[j] : written[j]);
            found[j] = recalled[j] = splat(0);
        }
        for (long i = 0; i < key_dim; i++) {
            vec key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
            if (last) prefetch_bytes(row_of(state, key_dim + i), vectors * sizeof(vec));  // the next head's
            UNROLL for (int j = 0; j < vectors; j++) {
                vec s = fmadd(key, written[j], f.decay * load_part(row_of(from, i) + j * LANES, lanes));
                store_part(row_of(to, i) + j * LANES, s, lanes);
                found[j] = fmadd(query, s, found[j]);
                if (erases) recalled[j] = fmadd(next_key, s, recalled[j]);
            }
        }
        UNROLL for (int j = 0; j < vectors; j++) {
            vec result = erases ? f.read * found[j] : found[j] + f.skip * load_part(v + j * LANES, lanes);
            store_part(out + j * LANES, result, lanes);
        }
    }
}

// The delta rule `erases` and has no skip term; Mamba-2 has no `erase` and no `read`.
INLINE void scan_head(bool erases, const struct scan *scan, struct head head) {
    if (!head.length) return;
    long column = 0;
    for (; column + SCAN_COLUMNS <= scan->value_dim; column += SCAN_COLUMNS)
        scan_columns(erases, SCAN_VECTORS, LANES, column, scan->key_dim, head);
    for (; column < scan->value_dim; column += LANES)
        scan_columns(erases, 1, scan->value_dim - column, column, scan->key_dim, head);
}

INLINE void run_scan(struct pool *pool, task *task, const void *job, const struct scan *scan) {
    long rows = scan->sequences.starts[scan->sequences.count];
    size_t scratch = scan->key_dim * SCAN_COLUMNS * sizeof(float) + rows * sizeof(struct factors);
    pool->run(pool, task, job, scan->sequences.count * scan->heads, scratch);
}
