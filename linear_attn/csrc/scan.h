// The recurrence that the gated delta rule and Mamba-2 share. For each token, with S one head's state:
//
//     S = decay S + k (write (v - erase k'S))'        out = read q'S + skip v
//
// With a decay for each channel, `decay` is a diagonal matrix, and k'S is taken from the decayed S.
//
// The columns of S are independent, so SCAN_COLUMNS of them stay in the first-level cache while all tokens
// pass. The same code serves prefill and decode, which is why the two agree to the bit.
#pragma once

#include "pool.h"
#include "sequences.h"
#include "simd.h"

enum { SCAN_VECTORS = LANES == 8 ? 2 : 4, SCAN_COLUMNS = SCAN_VECTORS * LANES, SCAN_AHEAD = 2 };
// A decode step computes no k'S for a next token, which frees the registers for twice the columns.
enum { WIDE_VECTORS = 2 * SCAN_VECTORS };

// Mamba-2 has no `erase` and no `read`, and the two delta rules have no `skip`.
enum rule { MAMBA, DELTA, CHANNEL_DELTA };

struct scan {
    struct sequences sequences;
    struct rows q, k;  // [rows][key_heads][key_dim]
    struct rows v;     // [rows][heads][value_dim]
    float *out;        // [rows][heads][value_dim]
    float *state;      // [slots][heads][key_dim][value_dim]
    long slot_stride, key_heads, heads, key_dim, value_dim;
};

// One token's scalars in the recurrence above.
struct factors {
    float decay, write, erase, read, skip;
};

// One work item: one head of one sequence.
struct head {
    long index, start, length;
    bool fresh, trial;
    struct rows q, k, v, out, state;  // this head's part, from the sequence's first row or in its slot
    // Scratch [key_dim][SCAN_COLUMNS] for the columns being computed. At the state's own stride, their rows
    // would alias in the CPU's cache.
    float *block;
    struct factors *factors;  // [length], for the caller to fill
    float *decays;            // [length][key_dim], for the caller to fill under CHANNEL_DELTA
};

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE struct head find_head(const struct scan *scan, long item, struct thread *thread) {
    long s = item / scan->heads, h = item % scan->heads, start = scan->sequences.starts[s];
    long key = h / (scan->heads / scan->key_heads) * scan->key_dim, value = h * scan->value_dim;
    long width = scan->heads * scan->value_dim;
    float *slot = scan->state + scan->sequences.slots[s] * scan->slot_stride, *block = thread->scratch;
    long length = scan->sequences.starts[s + 1] - start;
    struct factors *factors = (struct factors *)(block + scan->key_dim * SCAN_COLUMNS);
    return (struct head){
        .index = h,
        .start = start,
        .length = length,
        .fresh = scan->sequences.fresh[s],
        .trial = is_trial(scan->sequences, s),
        .q = {row_of(scan->q, start) + key, scan->q.stride},
        .k = {row_of(scan->k, start) + key, scan->k.stride},
        .v = {row_of(scan->v, start) + value, scan->v.stride},
        .out = {scan->out + start * width + value, width},
        .state = {slot + value * scan->key_dim, scan->value_dim},
        .block = block,
        .factors = factors,
        .decays = (float *)(factors + length),
    };
}

// Returns channel i of token t's key, as the factor of row i of the S that precedes the token.
INLINE float recalling_key(enum rule rule, long key_dim, struct head h, long t, long i) {
    float key = row_of(h.k, t)[i];
    return rule == CHANNEL_DELTA ? key * h.decays[t * key_dim + i] : key;
}

// Computes token t, for `vectors` vectors of columns from `column` on, with `lanes` columns in each.
// `recalled` holds k'S for this token on entry, and for the next token on return. The `last` token writes S
// to the slot, unless `h.trial` is set. Otherwise S goes to the scratch, `h.block`.
INLINE void scan_token(enum rule rule, bool last, int vectors, long lanes, long column, long key_dim,
                       struct head h, long t, struct rows from, vec *recalled) {
    struct rows to = last && !h.trial ? (struct rows){h.state.data + column, h.state.stride}
                                      : (struct rows){h.block, SCAN_COLUMNS};
    bool erases = rule != MAMBA;
    struct factors f = h.factors[t];
    const float *q = row_of(h.q, t), *k = row_of(h.k, t);
    const float *v = row_of(h.v, t) + column;
    float *out = row_of(h.out, t) + column;
    if (!last) {
        prefetch_bytes(q + SCAN_AHEAD * h.q.stride, key_dim * sizeof(float));
        prefetch_bytes(k + SCAN_AHEAD * h.k.stride, key_dim * sizeof(float));
        prefetch_bytes(v + SCAN_AHEAD * h.v.stride, vectors * sizeof(vec));
        prefetch_bytes(out + SCAN_AHEAD * h.out.stride, vectors * sizeof(vec));
    }
    vec written[WIDE_VECTORS], found[WIDE_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) {
        written[j] = load_part(v + j * LANES, lanes);
        written[j] = f.write * (erases ? written[j] - f.erase * recalled[j] : written[j]);
        found[j] = recalled[j] = splat(0);
    }
#pragma GCC unroll 2
    for (long i = 0; i < key_dim; i++) {
        vec key = splat(k[i]), query = splat(q[i]);
        vec next_key = splat(last ? 0 : recalling_key(rule, key_dim, h, t + 1, i));
        float decay = rule == CHANNEL_DELTA ? h.decays[t * key_dim + i] : f.decay;
        if (last) prefetch_bytes(row_of(to, key_dim + i), vectors * sizeof(vec));  // the next head's state
        UNROLL for (int j = 0; j < vectors; j++) {
            vec s = fmadd(key, written[j], decay * load_part(row_of(from, i) + j * LANES, lanes));
            store_part(row_of(to, i) + j * LANES, s, lanes);
            found[j] = fmadd(query, s, found[j]);
            if (erases && !last) recalled[j] = fmadd(next_key, s, recalled[j]);
        }
    }
    UNROLL for (int j = 0; j < vectors; j++) {
        vec result = erases ? f.read * found[j] : found[j] + f.skip * load_part(v + j * LANES, lanes);
        store_part(out + j * LANES, result, lanes);
    }
}

INLINE void scan_columns(enum rule rule, int vectors, long lanes, long column, long key_dim, struct head h) {
    static float zeros[WIDE_VECTORS * LANES];
    struct rows from =
        h.fresh ? (struct rows){zeros, 0} : (struct rows){h.state.data + column, h.state.stride};
    vec recalled[WIDE_VECTORS] = {0};
    for (long i = 0; rule != MAMBA && i < key_dim; i++) {
        vec key = splat(recalling_key(rule, key_dim, h, 0, i));
        UNROLL for (int j = 0; j < vectors; j++) {
            recalled[j] = fmadd(key, load_part(row_of(from, i) + j * LANES, lanes), recalled[j]);
        }
    }
    for (long t = 0; vectors <= SCAN_VECTORS && t + 1 < h.length; t++) {
        scan_token(rule, false, vectors, lanes, column, key_dim, h, t, from, recalled);
        from = (struct rows){h.block, SCAN_COLUMNS};
    }
    scan_token(rule, true, vectors, lanes, column, key_dim, h, h.length - 1, from, recalled);
}

// Runs the recurrence over all of one head's tokens and columns.
INLINE void scan_head(enum rule rule, const struct scan *scan, struct head head) {
    if (!head.length) return;
    long column = 0;
    for (; head.length == 1 && !head.trial && column + WIDE_VECTORS * LANES <= scan->value_dim;
         column += WIDE_VECTORS * LANES)
        scan_columns(rule, WIDE_VECTORS, LANES, column, scan->key_dim, head);
    for (; column + SCAN_COLUMNS <= scan->value_dim; column += SCAN_COLUMNS)
        scan_columns(rule, SCAN_VECTORS, LANES, column, scan->key_dim, head);
    for (; column < scan->value_dim; column += LANES)
        scan_columns(rule, 1, scan->value_dim - column, column, scan->key_dim, head);
}

INLINE void run_scan(enum rule rule, struct pool *pool, task *task, const void *job,
                     const struct scan *scan) {
    long rows = scan->sequences.starts[scan->sequences.count];
    size_t scratch = scan->key_dim * SCAN_COLUMNS * sizeof(float) + rows * sizeof(struct factors);
    if (rule == CHANNEL_DELTA) scratch += rows * scan->key_dim * sizeof(float);
    pool->run(pool, task, job, scan->sequences.count * scan->heads, scratch);
}
