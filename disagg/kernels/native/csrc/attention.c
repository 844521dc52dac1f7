// Causal attention over pages, read in place. A work item is one KV head for a span of one sequence's tokens.
// The item has a row for each of those tokens and each query head that shares the KV head.
//
// The softmax is updated once for each block of KEY_BLOCK keys. Key blocks lie at fixed positions, and a
// masked key adds exactly zero, so a row's result does not depend on the rows beside it.
#include "fp8.h"
#include "pages.h"
#include "tile.h"

enum {
    KEY_BLOCK = 256,
    GROUPS = KEY_BLOCK / LANES,  // a group is LANES consecutive tokens
};

struct attention {
    struct pages pages;
    double scale;
    struct batch batch;
    const int32_t *spans;  // [num_spans + 1] the first row of each span
    long num_spans, longest_span;
    struct rows q, gate;  // [rows][heads][head_dim]; the gate's data may be NULL
    float *out;           // [rows][heads][head_dim]
};
EXPORT_SIZE(attention);

// The addresses of a key block's keys and values. Each group is read in its page, or from a copy.
struct block {
    const pair *keys[GROUPS];    // [head_dim / 2][key_stride]
    const pair *values[GROUPS];  // [LANES / 2][value_stride]
    long key_stride, value_stride;
};

// The running state of one row's online softmax.
struct softmax_state {
    vec total;  // the sum of the weights, in each lane
    float max;
};

// The state of one work item.
struct item {
    const struct pages *pages;
    const int32_t *page_table;
    long kv_head, length;  // length: the number of tokens that the item's last row attends to
    long width;            // head_dim, padded for both chunks and panels
    pair *copies;          // [GROUPS][keys, values][LANES / 2 * width]
    pair *widened;         // for an e4m3 cache: the current key block's pages in bf16, from `first_page` on
    long first_page;
};

// The pages of the next key block, which are prefetched during this one. A burst of prefetches would wait for
// memory while nothing computes, so each pass of an inner loop prefetches as many bytes as it reads.
struct ahead {
    const char *pages[KEY_BLOCK / 2 + 1];  // enough for pages of 2 tokens, and one spare entry
    long count, page_bytes;
    long page, offset;  // where the next prefetch starts
};

INLINE long padded_width(const struct pages *p) { return round_up(round_up(p->head_dim, CHUNK), PANEL); }

// The number of pairs in one KV head's keys and values, in one page.
INLINE long page_pairs(const struct pages *p) { return p->page_size * p->head_dim; }
INLINE long widened_pairs(const struct pages *p) {
    return p->item_bytes == 1 ? round_up((KEY_BLOCK / p->page_size + 2) * page_pairs(p), CACHE_LINE) : 0;
}

// Returns the bf16 keys of the page that holds `token`, which must lie in the current key block.
INLINE const pair *keys_at(const struct item *it, long token) {
    const struct pages *p = it->pages;
    if (p->item_bytes == 1) return it->widened + (token / p->page_size - it->first_page) * page_pairs(p);
    return (const pair *)keys_of(p, it->page_table[token / p->page_size], it->kv_head);
}

INLINE const pair *values_at(const struct item *it, long token) {
    return keys_at(it, token) + page_pairs(it->pages) / 2;
}

static void widen_pages(struct item *it, long start) {
    const struct pages *p = it->pages;
    it->first_page = start / p->page_size;
    for (long page = it->first_page; page * p->page_size < least(start + KEY_BLOCK, it->length); page++)
        widen_fp8((bf16 *)keys_at(it, page * p->page_size),
                  (const uint8_t *)keys_of(p, it->page_table[page], it->kv_head), 2 * page_pairs(p));
}

static const pair *copy_keys(const struct item *it, long first, pair *to) {
    const struct pages *p = it->pages;
    for (long t = first; t < least(first + LANES, it->length); t++) {
        const pair *keys = keys_at(it, t);
        for (long i = 0; i < p->head_dim / 2; i++)
            to[i * LANES + t - first] = keys[i * p->page_size + t % p->page_size];
    }
    return to;
}

// Copies the values of the group at token `first`. Zeros replace the tokens past the sequence's end: their
// entries may be NaN, which a zero weight would not hide.
static const pair *copy_values(const struct item *it, long first, pair *to, long stride) {
    const struct pages *p = it->pages;
    long dim = p->head_dim;
    memset(to, 0, LANES / 2 * stride * sizeof(pair));
    for (long t = first; t < least(first + LANES, it->length); t += 2) {
        const pair *values = values_at(it, t);
        const pair *from = values + t % p->page_size / 2 * dim,
                   keep = t + 1 < it->length ? 0xffffffff : 0xffff;
        for (long i = 0; i < dim; i++) to[(t - first) / 2 * stride + i] = from[i] & keep;
    }
    return to;
}

// Fills `b` for the key block at token `start`, and copies the groups that cannot be read in place.
static void locate(const struct item *it, long start, struct block *b) {
    const struct pages *p = it->pages;
    bool in_place = p->page_size % LANES == 0 && p->head_dim % LANES == 0;
    b->key_stride = in_place ? p->page_size : LANES;
    b->value_stride = round_up(p->head_dim, LANES);
    for (long g = 0, first = start; g < GROUPS && first < it->length; g++, first += LANES) {
        long token = first % p->page_size;
        pair *copy = it->copies + g * LANES * it->width;
        b->keys[g] = in_place ? keys_at(it, first) + token : copy_keys(it, first, copy);
        b->values[g] = in_place && first + LANES <= it->length
                           ? values_at(it, first) + token / 2 * p->head_dim
                           : copy_values(it, first, copy + LANES / 2 * it->width, b->value_stride);
    }
}

// Fills `ahead` with the pages of the key block after the one at `start`: this item's next block, or else the
// next item's first.
static void look_ahead(const struct attention *a, long index, long start, struct ahead *ahead) {
    const struct pages *p = &a->pages;
    ahead->count = ahead->page = ahead->offset = 0;
    ahead->page_bytes = 2 * page_pairs(p) * p->item_bytes;
    for (start += KEY_BLOCK; index < a->num_spans * p->kv_heads; index++, start = 0) {
        long row = a->spans[index % a->num_spans + 1] - 1, length = a->batch.positions[row] + 1;
        if (start >= length) continue;
        for (long at = start; at < least(start + KEY_BLOCK, length); at += p->page_size)
            ahead->pages[ahead->count++] =
                keys_of(p, page_table_of(&a->batch, row)[at / p->page_size], index / a->num_spans);
        // Each KV page lies in a different page of virtual memory. Touching them all now lets the TLB misses
        // overlap.
        for (long i = 0; i < ahead->count; i++) prefetch(ahead->pages[i]);
        return;
    }
}

// Returns the address of the next `bytes` to prefetch. When none are left it returns `spare`, which is
// already in the CPU's cache.
INLINE const char *take_ahead(struct ahead *ahead, long bytes, const void *spare) {
    if (ahead->page >= ahead->count) return spare;
    const char *from = ahead->pages[ahead->page] + ahead->offset;
    if ((ahead->offset += bytes) >= ahead->page_bytes) ahead->page++, ahead->offset = 0;
    return from;
}

// Writes q . k into scores [rows][KEY_BLOCK], for VECTORS groups from `group` on. A vector that would lie
// past the last group repeats that group.
INLINE void score(int rows, float *scores, const operand *q, const struct block *b, long group, long groups,
                  long dim, struct ahead *ahead) {
    const pair *keys[VECTORS];
    UNROLL for (int j = 0; j < VECTORS; j++) keys[j] = b->keys[least(group + j, groups - 1)];
    tile sums;
    clear_tile(rows, sums);
    for (long chunk = 0, at = 0; chunk < dim; chunk += CHUNK, q += rows * CHUNK) {
        const char *wanted = take_ahead(ahead, least(CHUNK, dim - chunk) / 2 * PAIR_BYTES, q);
#pragma GCC unroll 1
        for (long i = 0; i < least(CHUNK, dim - chunk); i += 2, at += b->key_stride) {
            const pair *columns[VECTORS];
            UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = keys[j] + at;
            prefetch_bytes(wanted + i * (PAIR_BYTES / 2), PAIR_BYTES);
            add_pair(rows, sums, q + i, CHUNK, columns);
        }
    }
    store_tile(rows, sums, scores + group * LANES, KEY_BLOCK);
}

// Turns a row's scores into weights, and rescales its output if its maximum has grown.
INLINE void online_softmax(struct softmax_state *row, float *scores, operand *weights, long visible,
                           long groups, float *out, long width) {
    static const float LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (long g = visible > 0 ? visible / LANES : 0; g < groups; g++) {
        words seen = (words)(load(LANE_NUMBERS) < splat(visible - g * LANES));
        store(scores + g * LANES, choose(seen, load(scores + g * LANES), splat(-INFINITY)));
    }
    vec highest = splat(row->max);
    for (long g = 0; g < groups; g++) highest = larger(highest, load(scores + g * LANES));
    float max = max_lanes(highest);
    vec shrink = exp_negative(splat(row->max - max)), total = row->total * shrink;
    for (long i = 0; i < width; i += LANES) store(out + i, load(out + i) * shrink);
    for (long g = 0; g < groups; g++) {
        vec weight = exp_negative(load(scores + g * LANES) - max);
        total += weight;
        store_operands(weights + g * LANES, weight);
    }
    *row = (struct softmax_state){total, max};
}

// Adds the weighted values to out [rows][width], for the PANEL columns from `column` on.
INLINE void add_values(int rows, float *out, long width, const operand *weights, const struct block *b,
                       long groups, long column, struct ahead *ahead) {
    long columns_at[VECTORS];
    tile sums;
    UNROLL for (int j = 0; j < VECTORS; j++) {
        columns_at[j] = least(column + j * LANES, b->value_stride - LANES);
        UNROLL for (int r = 0; r < rows; r++) sums[r][j] = load(out + r * width + column + j * LANES);
    }
    for (long g = 0; g < groups; g++, weights += LANES) {
        const pair *values = b->values[g];
        const char *wanted = take_ahead(ahead, LANES / 2 * PAIR_BYTES, weights);
#pragma GCC unroll 1
        for (long i = 0; i < LANES; i += 2, values += b->value_stride) {
            const pair *columns[VECTORS];
            UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = values + columns_at[j];
            prefetch_bytes(wanted + i * (PAIR_BYTES / 2), PAIR_BYTES);
            add_pair(rows, sums, weights + i, KEY_BLOCK, columns);
        }
    }
    store_tile(rows, sums, out + column, width);
}

static void attend(const void *job, long index, struct thread *thread) {
    const struct attention *a = job;
    const struct pages *p = &a->pages;
    long span = index % a->num_spans, first = a->spans[span], tokens = a->spans[span + 1] - first;
    long gqa_ratio = p->heads / p->kv_heads, rows = tokens * gqa_ratio, position = a->batch.positions[first];
    long dim = p->head_dim, width = padded_width(p);
    struct item it = {p,
                      page_table_of(&a->batch, first),
                      index / a->num_spans,
                      position + tokens,
                      width,
                      (pair *)thread->scratch + widened_pairs(p),
                      thread->scratch};
    float *out = (float *)(it.copies + KEY_BLOCK * width);  // [rows][width]
    operand *q = (operand *)(out + rows * width);           // packed tiles, `width` operands a row
    struct softmax_state *running = (struct softmax_state *)(q + rows * width);

    memset(out, 0, rows * width * sizeof(float));
    for (long r = 0; r < rows; r++) {
        long top = r - r % TILE_ROWS;
        const float *query =
            row_of(a->q, first + r / gqa_ratio) + (it.kv_head * gqa_ratio + r % gqa_ratio) * dim;
        pack_row(q + top * width, least(TILE_ROWS, rows - top), r - top, query, dim, a->scale);
        running[r] = (struct softmax_state){.max = -INFINITY};
    }

    _Alignas(CACHE_LINE) float scores[TILE_ROWS * KEY_BLOCK];
    _Alignas(CACHE_LINE) operand weights[TILE_ROWS * KEY_BLOCK];
    for (long start = 0; start < it.length; start += KEY_BLOCK) {
        struct block block;
        struct ahead ahead;
        if (p->item_bytes == 1) widen_pages(&it, start);
        locate(&it, start, &block);
        look_ahead(a, index, start, &ahead);
        for (long top = 0; top < rows; top += TILE_ROWS) {
            // `visible` counts the keys from `start` on that the span's first token attends to.
            long height = least(TILE_ROWS, rows - top), visible = position + 1 - start;
            long groups = least(GROUPS, ceil_div(visible + (top + height - 1) / gqa_ratio, LANES));
            if (groups <= 0) continue;
            for (long g = 0; g < groups; g += VECTORS)
                WITH_ROWS(height, score, scores, q + top * width, &block, g, groups, dim, &ahead);
            for (long r = 0; r < height; r++)
                online_softmax(running + top + r, scores + r * KEY_BLOCK, weights + r * KEY_BLOCK,
                               visible + (top + r) / gqa_ratio, groups, out + (top + r) * width, width);
            for (long column = 0; column < dim; column += PANEL)
                WITH_ROWS(height, add_values, out + top * width, width, weights, &block, groups, column,
                          &ahead);
        }
    }

    for (long r = 0; r < rows; r++) {
        long row = first + r / gqa_ratio, column = (it.kv_head * gqa_ratio + r % gqa_ratio) * dim;
        float scale = 1 / sum_lanes(running[r].total);
        for (long i = 0; i < dim; i += LANES) {
            vec y = load(out + r * width + i) * scale;
            if (a->gate.data) y *= sigmoid(load_part(row_of(a->gate, row) + column + i, dim - i));
            store_part(a->out + row * p->heads * dim + column + i, y, dim - i);
        }
    }
}

EXPORT void attention(struct pool *pool, const struct attention *a) {
    long rows = a->longest_span * (a->pages.heads / a->pages.kv_heads), width = padded_width(&a->pages);
    size_t scratch = (KEY_BLOCK + 2 * rows) * width * sizeof(float) + rows * sizeof(struct softmax_state);
    scratch += widened_pairs(&a->pages) * sizeof(pair);
    pool->run(pool, attend, a, a->num_spans * a->pages.kv_heads, scratch);
}
