// Causal attention over pages of K and V, or of latents. A work item is a slice of one KV head's query heads,
// for a span of one sequence's tokens. The item has a row for each of those tokens and heads.
//
// The softmax is updated once for each block of keys. Key blocks lie at fixed positions, and a masked key
// adds exactly zero, so a row's result does not depend on the rows beside it.
//
// In sparse attention, each token beyond the `reach` takes a pass of its own, over the tokens that it chose.
#include <float.h>

#include "chosen.h"
#include "key_block.h"
#include "latent_block.h"

enum {
    MAX_LATENT_ROWS = 128,  // of one pass over latents, so that their queries and sums stay in the L2 cache
    ITEMS_PER_THREAD = 4,   // enough to even out sequences of different lengths
};

struct attention {
    struct pages pages;
    double scale;
    struct batch batch;
    const int32_t *spans;  // [num_spans + 1] the first row of each span
    long num_spans, longest_span;
    struct rows q;         // [rows][heads][value_dim]
    struct rows q_rotary;  // with a latent cache, the rest of each query: [rows][heads][head_dim - rank]
    struct rows gate;      // [rows][heads][value_dim]; its data may be NULL
    float *out;            // [rows][heads][value_dim]
    struct choice choice;
    const float *sinks;           // [heads] a score that joins each softmax's total, or NULL
    const int32_t *last_visible;  // [rows] the last position that each row attends to, or NULL for its own
};
EXPORT_SIZE(attention);

// Returns how many tokens after its own a row attends to.
INLINE long sees_ahead(const struct attention *a, long row) {
    return a->last_visible ? a->last_visible[row] - a->batch.positions[row] : 0;
}

// How a call is divided into work items, which are numbered as [kv_heads][slices][num_spans].
struct division {
    const struct attention *attention;
    long slices;    // of each KV head's query heads; 1 unless the cache is a latent one
    long max_rows;  // of one pass over the keys
};

INLINE long num_items(const struct division *d) {
    return d->attention->pages.kv_heads * d->slices * d->attention->num_spans;
}
INLINE long kv_head_of(const struct division *d, long index) {
    return index / (d->slices * d->attention->num_spans);
}

// The running state of one row's online softmax.
struct softmax_state {
    vec total;  // the sum of the weights, in each lane
    float max;
};

// The pages of the next key block, which are prefetched during this one. A burst of prefetches would wait for
// memory while nothing computes, so each pass of an inner loop prefetches as many bytes as it reads.
struct ahead {
    const char *pages[KEY_BLOCK];  // in sparse attention over latents, each is a single entry
    long count, page_bytes;
    long page, offset;  // where the next prefetch starts
};

// Fills `ahead` with the pages of the key block after the one at `start`: this item's next block, or else the
// next item's first.
static void look_ahead(const struct division *d, long index, long start, struct ahead *ahead) {
    const struct attention *a = d->attention;
    const struct pages *p = &a->pages;
    ahead->count = ahead->page = ahead->offset = 0;
    ahead->page_bytes = 2 * page_pairs(p) * p->item_bytes;
    for (start = block_end(start); index < num_items(d); index++, start = 0) {
        long span = index % a->num_spans, row = a->spans[span + 1] - 1, length = a->batch.positions[row] + 1;
        start = greatest(start, oldest_visible(p, a->batch.positions[a->spans[span]]));
        if (start >= length) continue;
        for (long at = start - start % p->page_size; at < least(block_end(start), length); at += p->page_size)
            ahead->pages[ahead->count++] =
                keys_of(p, page_table_of(&a->batch, row)[at / p->page_size], kv_head_of(d, index));
        // Each KV page lies in a different page of virtual memory. Touching them all now lets the TLB misses
        // overlap.
        for (long i = 0; i < ahead->count; i++) prefetch(ahead->pages[i]);
        return;
    }
}

// Fills `ahead` with the keys of the pages that a row has chosen, for the key block after the one at `start`.
static void look_ahead_of_chosen(const struct chosen *c, long start, struct ahead *ahead) {
    ahead->count = ahead->page = ahead->offset = 0;
    ahead->page_bytes = page_pairs(c->pages) * c->pages->item_bytes;
    long end = least(block_end(start) + KEY_BLOCK, c->length);
    for (long place = block_end(start); place < end && ahead->count < KEY_BLOCK / 2; place += c->every) {
        const char *keys = spot_of(c, place).keys;
        if (!ahead->count || keys != ahead->pages[ahead->count - 1]) ahead->pages[ahead->count++] = keys;
    }
}

// Fills `ahead` with the latents that a row has chosen, for the key block after the one at `start`.
static void look_ahead_of_latents(const struct item *it, const struct chosen *c, long start,
                                  struct ahead *ahead) {
    ahead->count = ahead->page = ahead->offset = 0;
    ahead->page_bytes = it->pages->head_dim * it->pages->item_bytes;
    for (long place = block_end(start); place < least(block_end(start) + KEY_BLOCK, c->length); place++)
        ahead->pages[ahead->count++] = entry_at(it, c, place);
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

// Turns a row's scores into weights, and rescales its output if its maximum has grown. The row attends to the
// keys from `expired` to `visible - 1`.
//
// If this were inlined, GCC would keep its constants in registers that a full tile needs for its sums.
__attribute__((noinline)) static void online_softmax(struct softmax_state *row, float *scores,
                                                     operand *weights, long expired, long visible,
                                                     long groups, float *out, long width) {
    static const float LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (long i = 0; i < least(expired, groups * LANES); i++) scores[i] = -INFINITY;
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

// Packs one head's query as a row of a tile. A latent query's two parts are first joined in `joined`.
INLINE void pack_query(const struct attention *a, long row, long head, float *joined, operand *packed,
                       long height, long tile_row) {
    long dim = a->pages.head_dim, own = value_dim(&a->pages);
    const float *query = row_of(a->q, row) + head * own;
    if (a->pages.rank) {
        memcpy(joined + own, row_of(a->q_rotary, row) + head * (dim - own), (dim - own) * sizeof(float));
        query = memcpy(joined, query, own * sizeof(float));
    }
    pack_row(packed, height, tile_row, query, dim, a->scale);
}

// Computes `heads` query heads from `first_head` on, for `tokens` tokens of work item `index` from the
// batch's row `first` on. A token beyond the reach must come alone.
static void attend(const struct division *d, long index, long first, long tokens, long first_head, long heads,
                   pair *scratch) {
    const struct attention *a = d->attention;
    const struct pages *p = &a->pages;
    long rows = tokens * heads, position = a->batch.positions[first];
    long dim = p->head_dim, out_dim = value_dim(p), width = padded_width(p);
    bool sparse = position >= reach(&a->choice), copied = sparse && !p->rank;
    struct chosen chosen = {0};
    const struct pages copy = pages_of_copy(*p, (char *)scratch);
    if (sparse) {
        chosen = chosen_by(&a->choice, p, &a->batch, first, kv_head_of(d, index));
        position = chosen.length - 1;
    }
    bf16 *gathered = (bf16 *)scratch;
    scratch += (copied ? copy_bytes(p) : gathering_bytes(p)) / sizeof(pair);
    struct item it = {.pages = copied ? &copy : p,
                      .page_table = page_table_of(&a->batch, first),
                      .kv_head = kv_head_of(d, index),
                      .oldest = oldest_visible(p, position),
                      .length = position + tokens + sees_ahead(a, first + tokens - 1),
                      .width = width,
                      .copies = scratch + widened_pairs(copied ? &copy : p),
                      .widened = scratch};
    float *out = (float *)(it.copies + KEY_BLOCK * width);  // [rows][width]
    operand *q = (operand *)(out + rows * width);           // packed tiles, `width` operands a row
    struct softmax_state *running = (struct softmax_state *)(q + rows * width);

    for (long r = 0; r < rows; r++) {
        long top = r - r % TILE_ROWS;
        pack_query(a, first + r / heads, first_head + r % heads, out, q + top * width,
                   least(TILE_ROWS, rows - top), r - top);
        // The max starts finite, so that a key block wholly before the row's window gives it no NaN.
        running[r] = (struct softmax_state){.max = -FLT_MAX};
    }
    memset(out, 0, rows * width * sizeof(float));

    _Alignas(CACHE_LINE) float scores[TILE_ROWS * KEY_BLOCK];
    _Alignas(CACHE_LINE) operand weights[TILE_ROWS * KEY_BLOCK];
    for (long start = first_block_start(it.oldest); start < it.length; start = block_end(start)) {
        struct block block;
        struct ahead ahead;
        if (copied) {
            copy_chosen(&chosen, start, &copy);
            it.page_table = COPY_TABLE - start / COPY_PAGE;  // the copy holds only this key block
        }
        if (p->rank) {
            gather_latents(&it, sparse ? &chosen : NULL, start, gathered, &block);
        } else {
            if (p->item_bytes == 1) widen_pages(&it, start);
            locate(&it, start, &block);
        }
        if (copied)
            look_ahead_of_chosen(&chosen, start, &ahead);
        else if (sparse)
            look_ahead_of_latents(&it, &chosen, start, &ahead);
        else
            look_ahead(d, index, start, &ahead);
        for (long top = 0; top < rows; top += TILE_ROWS) {
            // `visible` counts the keys from `start` up to the span's first token.
            long height = least(TILE_ROWS, rows - top), visible = position + 1 - start;
            long last = (top + height - 1) / heads, seen = visible + last + sees_ahead(a, first + last);
            long groups = ceil_div(least(block_end(start) - start, seen), LANES);
            if (groups <= 0) continue;
            for (long g = 0; g < groups; g += VECTORS)
                WITH_ROWS(height, score, scores, q + top * width, &block, g, groups, dim, &ahead);
            for (long r = 0; r < height; r++) {
                long token = (top + r) / heads, expired = oldest_visible(p, position + token) - start;
                online_softmax(running + top + r, scores + r * KEY_BLOCK, weights + r * KEY_BLOCK, expired,
                               visible + token + sees_ahead(a, first + token), groups,
                               out + (top + r) * width, width);
            }
            for (long column = 0; column < out_dim; column += PANEL)
                WITH_ROWS(height, add_values, out + top * width, width, weights, &block, groups, column,
                          &ahead);
        }
    }

    for (long r = 0; r < rows; r++) {
        long row = first + r / heads, column = (first_head + r % heads) * out_dim;
        float total = sum_lanes(running[r].total);
        if (a->sinks) total += expf(a->sinks[first_head + r % heads] - running[r].max);
        float scale = 1 / total;
        for (long i = 0; i < out_dim; i += LANES) {
            vec y = load(out + r * width + i) * scale;
            if (a->gate.data) y *= sigmoid(load_part(row_of(a->gate, row) + column + i, out_dim - i));
            store_part(a->out + row * p->heads * out_dim + column + i, y, out_dim - i);
        }
    }
}

// Computes one work item, in as many passes over the keys as its rows need.
static void attend_item(const void *job, long index, struct thread *thread) {
    const struct division *d = job;
    const struct attention *a = d->attention;
    long span = index % a->num_spans, slice = index / a->num_spans, slices = a->pages.kv_heads * d->slices;
    long first = a->spans[span], tokens = a->spans[span + 1] - first;
    long dense = least(tokens, greatest(0, reach(&a->choice) - a->batch.positions[first]));
    long end = a->pages.heads * (slice + 1) / slices;
    for (long done = 0, together; done < tokens; done += together) {
        together = done < dense ? dense : 1;
        long step = d->max_rows / together;
        for (long head = a->pages.heads * slice / slices; head < end; head += step)
            attend(d, index, first + done, together, head, least(step, end - head), thread->scratch);
    }
}

EXPORT void attention(struct pool *pool, const struct attention *a) {
    const struct pages *p = &a->pages;
    struct division d = {a, .slices = 1, .max_rows = a->longest_span * (p->heads / p->kv_heads)};
    if (p->rank && a->num_spans) {
        // Each slice gathers the latents again, so there are no more slices than keep the threads busy.
        long wanted = least(pool->threads, ceil_div(ITEMS_PER_THREAD * pool->threads, a->num_spans));
        d.slices = least(wanted, ceil_div(p->heads, TILE_ROWS));
        d.max_rows = least(d.max_rows, greatest(MAX_LATENT_ROWS, a->longest_span));
    }
    size_t scratch = (KEY_BLOCK + 2 * d.max_rows) * padded_width(p) * sizeof(float);
    scratch += d.max_rows * sizeof(struct softmax_state) + widened_pairs(p) * sizeof(pair);
    scratch += gathering_bytes(p);
    if (a->choice.groups && !p->rank) {
        const struct pages copy = pages_of_copy(*p, NULL);
        scratch += copy_bytes(p) + widened_pairs(&copy) * sizeof(pair);
    }
    pool->run(pool, attend_item, &d, num_items(&d), scratch);
}
