// The indexer of sparse attention: it caches one key for each group of tokens, and chooses each row's groups.
#include "norm.h"
#include "pool.h"
#include "store.h"

enum {
    BLOCK_ROWS = 8,
    HEADS_AT_ONCE = 4,  // that share each load of a key
    PAGES_AHEAD = 4,    // how far ahead of its use a page of keys is prefetched
};

// One layer's indexer. A page holds its keys as [page_size / every][head_dim].
struct index {
    bf16 *keys;
    long page_stride;  // in numbers
    long heads, head_dim, page_size;
    long every;  // the tokens in a group
    long top;    // the groups that a row chooses
};

// Each sequence's latest raw keys, the oldest first.
struct recent {
    long sequences;
    const int32_t *starts, *slots, *fresh, *trial;  // as in Python's `Batch`; `trial` may be NULL
    bf16 *state;                                    // [slots][count][head_dim]
    long slot_stride, count;
};

INLINE bf16 *slot_of(const struct recent *recent, long sequence) {
    return recent->state + recent->slots[sequence] * recent->slot_stride;
}

INLINE bf16 *key_of(const struct index *x, const int32_t *page_table, long group) {
    long per_page = x->page_size / x->every;
    return x->keys + page_table[group / per_page] * x->page_stride + group % per_page * x->head_dim;
}

struct pool_store {
    struct index index;
    const float *rotary;           // [positions][cos, sin][half]
    const float *q_norm, *k_norm;  // [head_dim]
    long half;
    double eps;
    struct batch batch;
    struct recent recent;
    struct rows qk;  // [rows][heads + 1][head_dim]
    float *q;        // [rows][heads][head_dim]
};
EXPORT_SIZE(pool_store);

// Writes the key of the group that ends at `row`. `mean` is scratch for head_dim numbers.
static void store_group(const struct pool_store *s, long row, float *mean) {
    const struct index *x = &s->index;
    long dim = x->head_dim, sequence = s->batch.sequences[row], start = s->recent.starts[sequence];
    long group = s->batch.positions[row] / x->every;
    memset(mean, 0, dim * sizeof(float));
    for (long member = row + 1 - x->every; member <= row; member++) {
        if (member < start) {
            const bf16 *raw = slot_of(&s->recent, sequence) + (s->recent.count - (start - member)) * dim;
            for (long i = 0; i < dim; i++) mean[i] += widen(raw[i]);
        } else {
            const float *raw = row_of(s->qk, member) + x->heads * dim;
            for (long i = 0; i < dim; i++) mean[i] += widen(narrow(raw[i]));
        }
    }
    for (long i = 0; i < dim; i++) mean[i] /= x->every;
    normalize(mean, mean, s->k_norm, dim, s->eps);
    rotate(mean, s->rotary, s->half, group * x->every);
    bf16 *key = key_of(x, page_table_of(&s->batch, row), group);
    for (long i = 0; i < dim; i++) key[i] = narrow(mean[i]);
}

static void store_rows(const void *job, long item, struct thread *thread) {
    const struct pool_store *s = job;
    long heads = s->index.heads, dim = s->index.head_dim;
    for (long row = item * BLOCK_ROWS; row < least(s->batch.rows, (item + 1) * BLOCK_ROWS); row++) {
        long position = s->batch.positions[row];
        for (long h = 0; h < heads; h++) {
            float *query = s->q + (row * heads + h) * dim;
            normalize(query, row_of(s->qk, row) + h * dim, s->q_norm, dim, s->eps);
            rotate(query, s->rotary, s->half, position);
        }
        if ((position + 1) % s->index.every == 0) store_group(s, row, thread->scratch);
    }
}

EXPORT void pool_store(struct pool *pool, const struct pool_store *s) {
    pool->run(pool, store_rows, s, ceil_div(s->batch.rows, BLOCK_ROWS), s->index.head_dim * sizeof(float));
}

struct keep_recent {
    struct recent recent;
    long head_dim;
    struct rows k;
};
EXPORT_SIZE(keep_recent);

static void keep_sequence(const void *job, long sequence, struct thread *thread) {
    const struct keep_recent *k = job;
    const struct recent *r = &k->recent;
    long dim = k->head_dim, count = r->count, end = r->starts[sequence + 1];
    long added = least(count, end - r->starts[sequence]), kept = count - added;
    if (!added || (r->trial && r->trial[sequence])) return;
    bf16 *slot = slot_of(r, sequence);
    if (r->fresh[sequence])
        memset(slot, 0, kept * dim * sizeof(bf16));
    else
        memmove(slot, slot + added * dim, kept * dim * sizeof(bf16));
    for (long place = kept; place < count; place++)
        for (long i = 0; i < dim; i++) slot[place * dim + i] = narrow(row_of(k->k, end - count + place)[i]);
}

EXPORT void keep_recent(struct pool *pool, const struct keep_recent *k) {
    pool->run(pool, keep_sequence, k, k->recent.sequences, 0);
}

struct select_groups {
    struct index index;
    struct batch batch;
    struct rows q;    // [rows][heads][head_dim]
    int32_t *chosen;  // [rows][top]
};
EXPORT_SIZE(select_groups);

INLINE long query_floats(const struct index *x) {
    return round_up(x->heads, HEADS_AT_ONCE) * round_up(x->head_dim, 2 * LANES);
}

// Packs a row's queries as [heads / HEADS_AT_ONCE][head_dim / (2 * LANES)][HEADS_AT_ONCE][even, odd][LANES],
// padded with zeros. A vector of a key's pairs then widens into its even and its odd dimensions.
static void pack_queries(const struct index *x, const float *q, float *packed) {
    size_t width = round_up(x->head_dim, 2 * LANES);
    memset(packed, 0, query_floats(x) * sizeof(float));
    for (size_t h = 0; h < (size_t)x->heads; h++) {
        float *head = packed + (h - h % HEADS_AT_ONCE) * width + h % HEADS_AT_ONCE * 2 * LANES;
        for (size_t i = 0; i < (size_t)x->head_dim; i++)
            head[(i - i % (2 * LANES)) * HEADS_AT_ONCE + i % 2 * LANES + i / 2 % LANES] = *q++;
    }
}

// Returns the sum over the heads of ReLU(query . key).
INLINE float score(const struct index *x, const float *packed, const bf16 *key) {
    float total = 0;
    for (long head = 0; head < x->heads; head += HEADS_AT_ONCE) {
        vec sums[HEADS_AT_ONCE] = {0};
        for (long i = 0; i < x->head_dim; i += 2 * LANES) {
            words pairs = (words)load_part((const float *)(key + i), (x->head_dim - i) / 2);
            vec even = (vec)(pairs << 16), odd = (vec)(pairs & 0xffff0000);
            UNROLL for (int h = 0; h < HEADS_AT_ONCE; h++, packed += 2 * LANES) sums[h] =
                fmadd(load(packed + LANES), odd, fmadd(load(packed), even, sums[h]));
        }
        UNROLL for (int h = 0; h < HEADS_AT_ONCE; h++) {
            float sum = sum_lanes(sums[h]);
            total += 0.5f * (sum + fabsf(sum));  // ReLU with no branch, which would be mispredicted
        }
    }
    return total;
}

// Returns an integer that is ordered as the float x is.
INLINE uint32_t ordered(float x) { return bits_of(x) ^ (bits_of(x) >> 31 ? 0xffffffff : 0x80000000); }

// Writes the indices of the `top` highest of `count` values, in ascending order. Ties go to the lower index.
// The lowest value that is chosen is found first, a byte at a time from the highest byte.
static void choose_highest(const uint32_t *values, long count, long top, int32_t *chosen) {
    uint32_t lowest = 0, known = 0;
    long ties = top;  // how many are chosen among the values whose `known` bits are those of `lowest`
    for (int shift = 24; shift >= 0; shift -= 8) {
        int32_t counts[256] = {0};
        for (long i = 0; i < count; i++) counts[values[i] >> shift & 255] += (values[i] & known) == lowest;
        uint32_t byte = 255;
        while (counts[byte] < ties) ties -= counts[byte--];
        lowest |= byte << shift;
        known |= 255u << shift;
    }
    for (long i = 0; i < count; i++)
        if (values[i] > lowest || (values[i] == lowest && ties-- > 0)) *chosen++ = i;
}

static void select_row(const void *job, long row, struct thread *thread) {
    const struct select_groups *s = job;
    const struct index *x = &s->index;
    long groups = (s->batch.positions[row] + 1) / x->every, per_page = x->page_size / x->every;
    int32_t *chosen = s->chosen + row * x->top;
    if (groups <= x->top) {
        for (long i = 0; i < x->top; i++) chosen[i] = i;
        return;
    }
    float *packed = thread->scratch;
    uint32_t *scores = (uint32_t *)(packed + query_floats(x));
    const int32_t *page_table = page_table_of(&s->batch, row);
    pack_queries(x, row_of(s->q, row), packed);
    for (long first = 0; first < groups; first += per_page) {
        const bf16 *key = key_of(x, page_table, first);
        const bf16 *ahead = key_of(x, page_table, least(first + PAGES_AHEAD * per_page, groups - 1));
        for (long group = first; group < least(first + per_page, groups); group++) {
            prefetch_bytes(ahead, x->head_dim * sizeof(bf16));
            scores[group] = ordered(score(x, packed, key));
            key += x->head_dim, ahead += x->head_dim;
        }
    }
    choose_highest(scores, groups, x->top, chosen);
}

// A thread holds the scores of one row at a time, so their memory does not grow with the batch.
EXPORT void select_groups(struct pool *pool, const struct select_groups *s) {
    long max_groups = s->batch.table_stride * s->index.page_size / s->index.every;
    pool->run(pool, select_row, s, s->batch.rows, (query_floats(&s->index) + max_groups) * sizeof(float));
}
