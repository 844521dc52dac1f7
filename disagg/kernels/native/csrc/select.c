// The choice of sparse attention: it scores the indexer's keys for each row, and lists the best groups.
#include "indexer.h"
#include "pool.h"

enum {
    HEADS_AT_ONCE = 4,  // that share each load of a key
    KEYS_AT_ONCE = 4,   // that share each load of weighted queries
    HEAD_VECTORS = 2,   // of weighted queries, that share each load of a key
    PAGES_AHEAD = 4,    // how far ahead of its use a page of keys is prefetched
};

struct select_groups {
    struct index index;
    struct batch batch;
    struct rows q;        // [rows][heads][head_dim]
    struct rows weights;  // [rows][heads]; its data may be NULL
    int32_t *chosen;      // [rows][top]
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

// Writes the `ordered` scores of a row's first `groups` groups, with all heads weighted alike.
static void score_plain(const struct select_groups *s, long row, long groups, float *packed,
                        uint32_t *scores) {
    const struct index *x = &s->index;
    const int32_t *page_table = page_table_of(&s->batch, row);
    long per_page = x->page_size / x->every;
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
}

INLINE long padded_heads(const struct index *x) { return round_up(x->heads, HEAD_VECTORS * LANES); }

// The scratch of `score_weighted`: the queries, their weights, and some keys in fp32.
INLINE long weighted_floats(const struct index *x) {
    return (x->head_dim + 1) * padded_heads(x) + KEYS_AT_ONCE * x->head_dim;
}

// Adds weight * ReLU(query . key) to each key's lanes of `totals`, for HEAD_VECTORS vectors of heads.
// `queries` is [dim + 1][HEAD_VECTORS][LANES], and ends with the heads' weights. The keys at `ahead` are
// prefetched bit by bit, since a burst would wait for memory.
INLINE void add_weighted(vec totals[KEYS_AT_ONCE], const float *queries, const float *keys, long dim,
                         const bf16 *ahead) {
    vec sums[KEYS_AT_ONCE][HEAD_VECTORS] = {0};
    for (long i = 0; i < dim; i++, queries += HEAD_VECTORS * LANES) {
        prefetch(ahead + i * KEYS_AT_ONCE);
        UNROLL for (int k = 0; k < KEYS_AT_ONCE; k++) {
            UNROLL for (int j = 0; j < HEAD_VECTORS; j++) sums[k][j] =
                fmadd(splat(keys[k * dim + i]), load(queries + j * LANES), sums[k][j]);
        }
    }
    UNROLL for (int k = 0; k < KEYS_AT_ONCE; k++) {
        UNROLL for (int j = 0; j < HEAD_VECTORS; j++) totals[k] =
            fmadd(larger(sums[k][j], splat(0)), load(queries + j * LANES), totals[k]);
    }
}

// Writes the `ordered` scores of a row's first `groups` groups, with a weight for each head. Such indexers
// have dozens of heads, so each lane takes a head, and a key needs only one sum across the lanes.
static void score_weighted(const struct select_groups *s, long row, long groups, float *packed,
                           uint32_t *scores) {
    const struct index *x = &s->index;
    const int32_t *page_table = page_table_of(&s->batch, row);
    const long width = HEAD_VECTORS * LANES;
    long dim = x->head_dim, per_page = x->page_size / x->every;
    float *keys = packed + (dim + 1) * padded_heads(x);
    memset(packed, 0, weighted_floats(x) * sizeof(float));
    for (long h = 0; h < x->heads; h++) {
        float *column = packed + (h - h % width) * (dim + 1) + h % width;
        for (long i = 0; i < dim; i++) column[i * width] = row_of(s->q, row)[h * dim + i];
        column[dim * width] = row_of(s->weights, row)[h];
    }
    for (long first = 0; first < groups; first += per_page) {
        const bf16 *key = key_of(x, page_table, first);
        const bf16 *ahead = key_of(x, page_table, least(first + PAGES_AHEAD * per_page, groups - 1));
        for (long group = first, end = least(first + per_page, groups); group < end; group += KEYS_AT_ONCE) {
            long count = least(KEYS_AT_ONCE, end - group);
            for (long i = 0; i < count * dim; i++) keys[i] = widen(key[i]);
            vec totals[KEYS_AT_ONCE] = {0};
            for (long h = 0; h < x->heads; h += width)
                add_weighted(totals, packed + h * (dim + 1), keys, dim, ahead);
            for (long k = 0; k < count; k++) scores[group + k] = ordered(sum_lanes(totals[k]));
            key += count * dim, ahead += count * dim;
        }
    }
}

INLINE long scoring_floats(const struct select_groups *s) {
    return s->weights.data ? weighted_floats(&s->index) : query_floats(&s->index);
}

static void select_row(const void *job, long row, struct thread *thread) {
    const struct select_groups *s = job;
    const struct index *x = &s->index;
    long groups = (s->batch.positions[row] + 1) / x->every;
    int32_t *chosen = s->chosen + row * x->top;
    if (groups <= x->top) {
        for (long i = 0; i < x->top; i++) chosen[i] = i;
        return;
    }
    float *packed = thread->scratch;
    uint32_t *scores = (uint32_t *)(packed + scoring_floats(s));
    (s->weights.data ? score_weighted : score_plain)(s, row, groups, packed, scores);
    choose_highest(scores, groups, x->top, chosen);
}

// A thread holds the scores of one row at a time, so their memory does not grow with the batch.
EXPORT void select_groups(struct pool *pool, const struct select_groups *s) {
    long max_groups = s->batch.table_stride * s->index.page_size / s->index.every;
    pool->run(pool, select_row, s, s->batch.rows, (scoring_floats(s) + max_groups) * sizeof(float));
}
