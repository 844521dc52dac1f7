// Attention in both directions among one image's patches.
//
// `pack_patches` first rounds the keys and values to bf16, and packs them as the columns that tile.h
// multiplies. A work item of `patch_attention` is then a span of one head's queries, which folds each block
// of keys into a running softmax. The blocks lie at fixed places, so neither the threads nor the range of
// queries changes a result.
#include "patches.h"
#include "softmax.h"

enum {
    KEY_BLOCK = 512,  // a multiple of every PANEL
    SPAN = 96,        // the queries of a work item; a multiple of every TILE_ROWS
};

struct pack_patches {
    struct patches patches;
    // Room for the packed keys and values, with the patches and head_dim padded to whole panels. Each KV head
    // has keys [patches / PANEL][head_dim / 2][PANEL], and then values [head_dim / PANEL][patches /
    // 2][PANEL].
    pair *packed;
};
EXPORT_SIZE(pack_patches);

struct patch_attention {
    struct pack_patches input;
    long first, count;  // the patches whose queries attend
    double scale;
    float *out;  // [count][heads][head_dim]
};
EXPORT_SIZE(patch_attention);

INLINE long padded_count(const struct patches *p) { return round_up(p->count, PANEL); }
INLINE long padded_dim(const struct patches *p) { return round_up(p->head_dim, PANEL); }

// Returns the panel of keys that starts at the patch `first`.
INLINE pair *key_panel(const struct pack_patches *a, long kv_head, long first) {
    return a->packed + (kv_head * padded_count(&a->patches) + first / 2) * padded_dim(&a->patches);
}

// Returns the panel of values that starts at `column`, from the even patch `first` on.
INLINE pair *value_panel(const struct pack_patches *a, long kv_head, long first, long column) {
    long count = padded_count(&a->patches);
    return key_panel(a, kv_head, count) + column * count / 2 + first / 2 * PANEL;
}

INLINE pair pair_of(float low, float high) { return narrow(low) | (pair)narrow(high) << 16; }

// Packs the keys and values of PANEL patches, with zeros for the padding.
static void pack_panel(const void *job, long item, struct thread *thread) {
    const struct pack_patches *a = job;
    const struct patches *p = &a->patches;
    long first = item * PANEL, count = least(PANEL, p->count - first), dim = p->head_dim;
    for (long kv_head = 0; kv_head < p->kv_heads; kv_head++) {
        pair *keys = key_panel(a, kv_head, first);
        if (count < PANEL) memset(keys, 0, dim / 2 * PAIR_BYTES);
        for (long t = 0; t < count; t++) {
            const float *key = head_of(p, first + t, p->heads + kv_head);
            for (long i = 0; i < dim / 2; i++) keys[i * PANEL + t] = pair_of(key[2 * i], key[2 * i + 1]);
        }
        for (long column = 0; column < dim; column += PANEL) {
            pair *values = value_panel(a, kv_head, first, column);
            memset(values, 0, PANEL / 2 * PAIR_BYTES);
            for (long t = 0; t < count; t++) {
                const float *value = head_of(p, first + t, p->heads + p->kv_heads + kv_head) + column;
                for (long i = 0; i < least(PANEL, dim - column); i++)
                    values[t / 2 * PANEL + i] |= (pair)narrow(value[i]) << t % 2 * 16;
            }
        }
    }
}

// Adds the product of a tile of operands, whose rows are `stride` apart, and `depth` inputs of a panel.
INLINE void add_panel(tile sums, const operand *a, long stride, const pair *panel, long depth) {
#pragma GCC unroll 1
    for (long i = 0; i < depth; i += 2, panel += PANEL) {
        const pair *columns[VECTORS];
        UNROLL for (int j = 0; j < VECTORS; j++) columns[j] = panel + j * LANES;
        add_pair(TILE_ROWS, sums, a + i, stride, columns);
    }
}

// Writes a tile of packed queries times a panel of keys into scores [TILE_ROWS][KEY_BLOCK].
INLINE void score(float *scores, const operand *q, const pair *keys, long dim) {
    tile sums;
    clear_tile(TILE_ROWS, sums);
    for (long chunk = 0; chunk < dim; chunk += CHUNK)
        add_panel(sums, q + chunk * TILE_ROWS, CHUNK, keys + chunk / 2 * PANEL, least(CHUNK, dim - chunk));
    store_tile(TILE_ROWS, sums, scores, KEY_BLOCK);
}

// Shrinks out [TILE_ROWS][width], and adds weights [TILE_ROWS][KEY_BLOCK] times a panel of values.
INLINE void add_values(float *out, long width, const float *shrinks, const operand *weights,
                       const pair *values, long keys) {
    tile sums;
    load_shrunk(TILE_ROWS, sums, out, width, shrinks);
    add_panel(sums, weights, KEY_BLOCK, values, keys);
    store_tile(TILE_ROWS, sums, out, width);
}

INLINE long span_width(const struct patches *p) { return round_up(padded_dim(p), CHUNK); }

static void attend_span(const void *job, long item, struct thread *thread) {
    const struct patch_attention *a = job;
    const struct patches *p = &a->input.patches;
    long spans = ceil_div(a->count, SPAN), head = item / spans, kv_head = head / (p->heads / p->kv_heads);
    long first = item % spans * SPAN, rows = least(SPAN, a->count - first);
    long dim = p->head_dim, width = span_width(p);
    float *out = memset(thread->scratch, 0, SPAN * width * sizeof(float));  // [SPAN][width]
    operand *q = (operand *)(out + SPAN * width);  // packed tiles, `width` operands a row
    struct softmax running[SPAN];
    for (long r = 0; r < round_up(rows, TILE_ROWS); r++) {
        // The last query is repeated to fill its tile.
        const float *query = head_of(p, a->first + first + least(r, rows - 1), head);
        pack_row(q + (r - r % TILE_ROWS) * width, TILE_ROWS, r % TILE_ROWS, query, dim, a->scale * LOG2_E);
        running[r] = empty_softmax();
    }

    _Alignas(CACHE_LINE) float scores[TILE_ROWS * KEY_BLOCK];
    // Where operands are floats, the weights overwrite the scores, which leaves more of the L1 cache.
    _Alignas(CACHE_LINE) operand narrowed[TILE_ROWS * KEY_BLOCK];
    operand *weights = sizeof(operand) == sizeof(float) ? (operand *)scores : narrowed;
    for (long start = 0; start < p->count; start += KEY_BLOCK) {
        long keys = least(KEY_BLOCK, p->count - start), padded = round_up(keys, LANES);
        for (long top = 0; top < rows; top += TILE_ROWS) {
            for (long key = 0; key < keys; key += PANEL)
                score(scores + key, q + top * width, key_panel(&a->input, kv_head, start + key), dim);
            for (long r = 0; r < TILE_ROWS; r++) mask_scores(scores + r * KEY_BLOCK, padded, 0, keys);
            float shrinks[TILE_ROWS];
            fold_scores(TILE_ROWS, running + top, scores, weights, KEY_BLOCK, padded, shrinks);
            for (long column = 0; column < dim; column += PANEL)
                add_values(out + top * width + column, width, shrinks, weights,
                           value_panel(&a->input, kv_head, start, column), keys);
        }
    }

    for (long r = 0; r < rows; r++) {
        float scale = 1 / sum_lanes(running[r].total), *to = a->out + ((first + r) * p->heads + head) * dim;
        for (long i = 0; i < dim; i += LANES) store_part(to + i, load(out + r * width + i) * scale, dim - i);
    }
}

EXPORT void pack_patches(struct pool *pool, const struct pack_patches *a) {
    pool->run(pool, pack_panel, a, ceil_div(a->patches.count, PANEL), 0);
}

EXPORT void patch_attention(struct pool *pool, const struct patch_attention *a) {
    const struct patches *p = &a->input.patches;
    pool->run(pool, attend_span, a, p->heads * ceil_div(a->count, SPAN),
              2 * SPAN * span_width(p) * sizeof(float));
}
