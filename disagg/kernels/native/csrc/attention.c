// Causal attention over pages of K and V, or of latents. A work item is a slice of one KV head's query heads,
// for a span of one sequence's tokens. The item has a row for each of those tokens and heads.
//
// The softmax is updated once for each block of keys. Key blocks lie at fixed positions, and a masked key
// adds exactly zero, so a row's result does not depend on the rows beside it.
//
// In sparse attention, each token beyond the `reach` takes a pass of its own, over the tokens that it chose.
#include "ahead.h"
#include "chosen.h"
#include "key_block.h"
#include "latent_block.h"
#include "softmax.h"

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

// A prompt's later spans take longer. They come first, so that the threads finish on short items, together.
INLINE long span_of(const struct division *d, long index) {
    return d->attention->num_spans - 1 - index % d->attention->num_spans;
}

// Lists as many pages as the key block at `start` has, from those that the thread reads one whole key block
// later. They may belong to the next items, so that a short last block does not leave the next item waiting.
static void look_ahead(const struct division *d, long index, long start, const struct item *it,
                       struct upcoming *ahead) {
    const struct attention *a = d->attention;
    const struct pages *p = &a->pages;
    long end_page = ceil_div(it->length, p->page_size);
    long wanted = ceil_div(least(block_end(start), it->length), p->page_size) - start / p->page_size;
    long skipped = least(ceil_div(KEY_BLOCK, p->page_size), end_page - it->oldest / p->page_size);
    ahead->count = 0;
    ahead->page_bytes = 2 * page_pairs(p) * p->item_bytes;
    for (; index < num_items(d) && ahead->count < wanted; index++, start = 0) {
        const int32_t *rows = a->spans + span_of(d, index), *table = page_table_of(&a->batch, rows[0]);
        long page = greatest(start, oldest_visible(p, a->batch.positions[rows[0]])) / p->page_size + skipped;
        long end = a->batch.positions[rows[1] - 1] / p->page_size + 1, kv_head = kv_head_of(d, index);
        skipped = greatest(0, page - end);
        for (; page < end && ahead->count < wanted; page++)
            ahead->pages[ahead->count++] = keys_of(p, table[page], kv_head);
    }
}

// Fills `ahead` with the keys of the pages that a row has chosen, for the key block after the one at `start`.
static void look_ahead_of_chosen(const struct chosen *c, long start, struct upcoming *ahead) {
    ahead->count = 0;
    ahead->page_bytes = page_pairs(c->pages) * c->pages->item_bytes;
    long end = least(block_end(start) + KEY_BLOCK, c->length);
    for (long place = block_end(start); place < end && ahead->count < KEY_BLOCK / 2; place += c->every) {
        const char *keys = spot_of(c, place).keys;
        if (!ahead->count || keys != ahead->pages[ahead->count - 1]) ahead->pages[ahead->count++] = keys;
    }
}

// Fills `ahead` with the latents that a row has chosen, for the key block after the one at `start`.
static void look_ahead_of_latents(const struct item *it, const struct chosen *c, long start,
                                  struct upcoming *ahead) {
    ahead->count = 0;
    ahead->page_bytes = it->pages->head_dim * it->pages->item_bytes;
    for (long place = block_end(start); place < least(block_end(start) + KEY_BLOCK, c->length); place++)
        ahead->pages[ahead->count++] = entry_at(it, c, place);
}

// Writes q . k into scores [rows][KEY_BLOCK], for `vectors` groups from `group` on. A vector that would lie
// past the last group repeats that group. The compiler drops the sums that are not stored.
INLINE void score(int rows, int vectors, float *scores, const operand *q, const struct block *b, long group,
                  long groups, long dim, struct ahead *ahead) {
    const pair *keys[VECTORS];
    UNROLL for (int j = 0; j < VECTORS; j++) keys[j] = b->keys[least(group + j, groups - 1)];
    tile sums;
    clear_tile(rows, sums);
    for (long chunk = 0, at = 0; chunk < dim; chunk += CHUNK, q += rows * CHUNK) {
        const char *const *wanted = take_ahead(ahead, least(CHUNK, dim - chunk) / 2);
#pragma GCC unroll 1
        for (long i = 0; i < least(CHUNK, dim - chunk); i += 2, at += b->key_stride) {
            const pair *columns[VECTORS];
            UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = keys[j] + at;
            prefetch_bytes(*wanted++, PAIR_BYTES);
            add_pair(rows, sums, q + i, CHUNK, columns);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int j = 0; j < vectors; j++)
            store(scores + r * KEY_BLOCK + (group + j) * LANES, sums[r][j]);
    }
}

// Shrinks out [rows][width] and adds the weighted values, for `panels` panels from `column` on.
INLINE void add_panels(int rows, int panels, float *out, long width, const float *shrinks,
                       const operand *weights, const struct block *b, long groups, long column,
                       struct ahead *ahead) {
    long columns_at[2 * VECTORS];
    UNROLL for (int j = 0; j < panels * VECTORS; j++) columns_at[j] =
        panels > 1 ? column + j * LANES : least(column + j * LANES, b->value_stride - LANES);
    tile sums;  // [panels][rows][VECTORS]
    UNROLL for (int k = 0; k < panels; k++)
        load_shrunk(rows, sums + k * rows, out + column + k * PANEL, width, shrinks);
    for (long g = 0; g < groups; g++, weights += LANES) {
        const pair *values = b->values[g];
        const char *const *wanted = take_ahead(ahead, LANES / 2 * panels);
#pragma GCC unroll 1
        for (long i = 0; i < LANES; i += 2, values += b->value_stride) {
            UNROLL for (int k = 0; k < panels; k++) {
                const pair *columns[VECTORS];
                UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = values + columns_at[k * VECTORS + j];
                prefetch_bytes(*wanted++, PAIR_BYTES);
                add_pair(rows, sums + k * rows, weights + i, KEY_BLOCK, columns);
            }
        }
    }
    UNROLL for (int k = 0; k < panels; k++)
        store_tile(rows, sums + k * rows, out + column + k * PANEL, width);
}

// Shrinks out [rows][width] and adds the weighted values. A tile that is at most half full, as in a decode
// step, takes two narrow panels at a time, so that it reads a page in fewer and longer pieces.
INLINE void add_values(int rows, float *out, long width, const float *shrinks, const operand *weights,
                       const struct block *b, long groups, long dim, struct ahead *ahead) {
    long column = 0;
    if (VECTORS == 2 && 2 * rows <= TILE_ROWS)
        for (; column + 2 * PANEL <= dim; column += 2 * PANEL)
            add_panels(rows, 2, out, width, shrinks, weights, b, groups, column, ahead);
    for (; column < dim; column += PANEL)
        add_panels(rows, 1, out, width, shrinks, weights, b, groups, column, ahead);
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
    pack_row(packed, height, tile_row, query, dim, a->scale * LOG2_E);
}

// Divides one head's `sums` by its softmax's total, and writes them through the gate to the output.
INLINE void write_output(const struct attention *a, long row, long head, const float *sums,
                         const struct softmax *softmax) {
    long dim = value_dim(&a->pages);
    float total = sum_lanes(softmax->total), *to = a->out + (row * a->pages.heads + head) * dim;
    if (a->sinks) total += exp2f(a->sinks[head] * LOG2_E - softmax->max);
    float scale = 1 / total;
    for (long i = 0; i < dim; i += LANES) {
        vec y = load(sums + i) * scale;
        if (a->gate.data) y *= sigmoid(load_part(row_of(a->gate, row) + head * dim + i, dim - i));
        store_part(to + i, y, dim - i);
    }
}

// Prefetches the queries and outputs of work item `index`, for its tokens from `token` to `end - 1`.
//
// This must be inlined, because GCC deletes the calls of a function that only prefetches.
INLINE void prefetch_rows(const struct division *d, long index, long token, long end) {
    const struct attention *a = d->attention;
    const struct pages *p = &a->pages;
    if (index >= num_items(d) || p->rank) return;
    const int32_t *rows = a->spans + span_of(d, index);
    long floats = p->heads / p->kv_heads * p->head_dim, column = kv_head_of(d, index) * floats;
    for (long row = rows[0] + token; row < least(rows[0] + end, rows[1]); row++) {
        prefetch_bytes(row_of(a->q, row) + column, floats * sizeof(float));
        prefetch_bytes(a->out + row * p->heads * p->head_dim + column, floats * sizeof(float));
    }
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
    struct softmax *running = (struct softmax *)(q + rows * width);

    for (long row = first, r = 0; row < first + tokens; row++)
        for (long head = first_head; head < first_head + heads; head++, r++) {
            long top = r - r % TILE_ROWS;
            pack_query(a, row, head, out, q + top * width, least(TILE_ROWS, rows - top), r - top);
            running[r] = empty_softmax();
        }
    memset(out, 0, rows * width * sizeof(float));

    _Alignas(CACHE_LINE) float scores[TILE_ROWS * KEY_BLOCK];
    _Alignas(CACHE_LINE) operand weights[TILE_ROWS * KEY_BLOCK];
    const char *pieces[MAX_PIECES + MAX_PASSES];
    for (long start = first_block_start(it.oldest); start < it.length; start = block_end(start)) {
        struct block block;
        struct upcoming upcoming;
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
            look_ahead_of_chosen(&chosen, start, &upcoming);
        else if (sparse)
            look_ahead_of_latents(&it, &chosen, start, &upcoming);
        else
            look_ahead(d, index, start, &it, &upcoming);
        struct ahead ahead = plan_ahead(&upcoming, pieces);
        for (long top = 0; top < rows; top += TILE_ROWS) {
            // `visible` counts the keys from `start` up to the span's first token.
            long height = least(TILE_ROWS, rows - top), visible = position + 1 - start;
            long last = (top + height - 1) / heads, seen = visible + last + sees_ahead(a, first + last);
            long groups = ceil_div(least(block_end(start) - start, seen), LANES);
            if (groups <= 0) continue;
            if (block_end(start) >= it.length) prefetch_rows(d, index + 1, ceil_div(top, heads), last + 1);
            for (long g = 0; g < groups; g += VECTORS) {
                if (VECTORS > 2 && height == TILE_ROWS && groups - g <= 2)  // on a prompt's diagonal
                    score(TILE_ROWS, 2, scores, q + top * width, &block, g, groups, dim, &ahead);
                else
                    WITH_ROWS(height, score, VECTORS, scores, q + top * width, &block, g, groups, dim,
                              &ahead);
            }
            // Most key blocks lie wholly between the oldest key of the last row and the first row's own.
            if (visible < groups * LANES || oldest_visible(p, position + last) > start)
                for (long r = 0; r < height; r++) {
                    long token = (top + r) / heads;
                    mask_scores(scores + r * KEY_BLOCK, groups * LANES,
                                oldest_visible(p, position + token) - start,
                                visible + token + sees_ahead(a, first + token));
                }
            float shrinks[TILE_ROWS];
            fold_scores(height, running + top, scores, weights, KEY_BLOCK, groups * LANES, shrinks);
            WITH_ROWS(height, add_values, out + top * width, width, shrinks, weights, &block, groups, out_dim,
                      &ahead);
        }
    }

    for (long row = first, r = 0; row < first + tokens; row++)
        for (long head = first_head; head < first_head + heads; head++, r++)
            write_output(a, row, head, out + r * width, running + r);
}

// Computes one work item, in as many passes over the keys as its rows need.
static void attend_item(const void *job, long index, struct thread *thread) {
    const struct division *d = job;
    const struct attention *a = d->attention;
    long span = span_of(d, index), slice = index / a->num_spans, slices = a->pages.kv_heads * d->slices;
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
    scratch += d.max_rows * sizeof(struct softmax) + widened_pairs(p) * sizeof(pair);
    scratch += gathering_bytes(p);
    if (a->choice.groups && !p->rank) {
        const struct pages copy = pages_of_copy(*p, NULL);
        scratch += copy_bytes(p) + widened_pairs(&copy) * sizeof(pair);
    }
    pool->run(pool, attend_item, &d, num_items(&d), scratch);
}
