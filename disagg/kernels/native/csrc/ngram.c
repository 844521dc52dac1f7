// N-gram embeddings: the lookup, the gate and the dilated convolution, which kernels/ngram.py describes.
#include "fp8.h"
#include "norm.h"
#include "pool.h"

enum { BLOCK_COLUMNS = 1024 };

// A batch's sequences, and the latest rows of earlier steps that each keeps in its slot.
struct history {
    long count;
    const int32_t *starts, *slots, *fresh, *trial;  // as in `Batch`; `trial` may be NULL
    void *data;                                     // [slots][length][width], in bf16 or fp32
    long slot_stride, length, width, is_bf16;
};

// A batch's rows.
struct places {
    long count;
    const int32_t *positions, *sequences;
};

INLINE long entry_of(const struct history *h, long sequence, long entry) {
    return h->slots[sequence] * h->slot_stride + entry * h->width;
}

INLINE float remembered(const struct history *h, long at) {
    return h->is_bf16 ? widen(((const bf16 *)h->data)[at]) : ((const float *)h->data)[at];
}

struct ngram_embed {
    struct history history;
    struct places rows;
    const int32_t *tokens;
    const uint8_t *const *shards;
    const uint64_t *multipliers;      // [longest]
    const uint64_t *sizes, *offsets;  // [heads]
    long longest, heads, end_of_text, shard_rows, width, item_bytes;
    double scale;
    float *out;  // [rows][heads][width]
};
EXPORT_SIZE(ngram_embed);

// Returns the token that lies `distance` before a row's. The row's position must be at least that.
static uint64_t earlier_token(const struct ngram_embed *e, long row, long distance) {
    const struct history *h = &e->history;
    long sequence = e->rows.sequences[row], source = row - distance - h->starts[sequence];
    if (source >= 0) return e->tokens[row - distance];
    return (int32_t)remembered(h, entry_of(h, sequence, h->length + source));
}

// An item is one head of one row, so that threads wait side by side for rows that are not in memory.
static void embed_head(const void *job, long item, struct thread *thread) {
    const struct ngram_embed *e = job;
    long row = item / e->heads, head = item % e->heads, looks_back = 1 + head * (e->longest - 1) / e->heads;
    uint64_t hash = e->tokens[row] * e->multipliers[0];
    bool ended = false;
    for (long distance = 1; distance <= looks_back; distance++) {
        ended |= e->rows.positions[row] < distance;
        uint64_t token = ended ? e->end_of_text : earlier_token(e, row, distance);
        ended |= token == e->end_of_text;
        hash ^= token * e->multipliers[distance];
    }
    long id = e->offsets[head] + hash % e->sizes[head], row_bytes = e->width * e->item_bytes;
    const uint8_t *found = e->shards[id / e->shard_rows] + id % e->shard_rows * row_bytes;
    float *out = e->out + item * e->width, scale = e->scale;
    bf16 *halves = thread->scratch;
    if (e->item_bytes == 1)
        widen_fp8(halves, found, e->width);
    else
        memcpy(e->item_bytes == 2 ? (void *)halves : out, found, row_bytes);
    for (long i = 0; i < e->width; i++) out[i] = scale * (e->item_bytes == 4 ? out[i] : widen(halves[i]));
}

EXPORT void ngram_embed(struct pool *pool, const struct ngram_embed *e) {
    pool->run(pool, embed_head, e, e->rows.count * e->heads, e->width * sizeof(bf16));
}

struct ngram_gate {
    long rows, count, hidden;
    float *streams;  // [rows][count][hidden]
    struct rows projected;
    const float *query_norm, *key_norm, *output_norm;  // [count][hidden]
    float *out;                                        // like `streams`
    double eps, min_gate;
};
EXPORT_SIZE(ngram_gate);

// An item is one stream of one row.
static void gate_stream(const void *job, long item, struct thread *thread) {
    const struct ngram_gate g = *(const struct ngram_gate *)job;
    long own = item % g.count * g.hidden;
    const float *projected = row_of(g.projected, item / g.count), *value = projected + g.count * g.hidden;
    float *stream = g.streams + item * g.hidden, *out = g.out + item * g.hidden;
    float *query = thread->scratch, *key = query + g.hidden;
    normalize(query, stream, g.query_norm + own, g.hidden, g.eps);
    normalize(key, projected + own, g.key_norm + own, g.hidden, g.eps);
    vec sum = {0};
    for (long i = 0; i < g.hidden; i += LANES)
        sum = fmadd(load_part(query + i, g.hidden - i), load_part(key + i, g.hidden - i), sum);
    float product = sum_lanes(sum) / sqrtf(g.hidden), sign = (product > 0) - (product < 0);
    float gate = sigmoid(splat(sign * sqrtf(fmaxf(fabsf(product), g.min_gate))))[0];
    for (long i = 0; i < g.hidden; i++) {
        out[i] = gate * value[i];
        stream[i] += out[i];
    }
    normalize(out, out, g.output_norm + own, g.hidden, g.eps);
}

EXPORT void ngram_gate(struct pool *pool, const struct ngram_gate *g) {
    pool->run(pool, gate_stream, g, g->rows * g->count, 2 * g->hidden * sizeof(float));
}

struct ngram_convolve {
    struct history history;
    struct places rows;
    float *streams;     // [rows][channels]
    const float *x;     // [rows][channels]
    const float *taps;  // [width][channels]
    long width;
};
EXPORT_SIZE(ngram_convolve);

// An item is up to BLOCK_COLUMNS channels of one row.
static void convolve_block(const void *job, long item, struct thread *thread) {
    const struct ngram_convolve c = *(const struct ngram_convolve *)job;
    const struct history *h = &c.history;
    long blocks = ceil_div(h->width, BLOCK_COLUMNS), row = item / blocks, sequence = c.rows.sequences[row];
    long first = item % blocks * BLOCK_COLUMNS, count = least(BLOCK_COLUMNS, h->width - first);
    float sums[BLOCK_COLUMNS] = {0};
    for (long tap = 0; tap < c.width; tap++) {
        long distance = h->length - tap * h->length / (c.width - 1);
        long source = row - distance - h->starts[sequence];
        const float *weights = c.taps + tap * h->width + first;
        if (source >= 0) {
            const float *x = c.x + (row - distance) * h->width + first;
            for (long i = 0; i < count; i++)
                sums[i] += weights[i] * (h->is_bf16 ? widen(narrow(x[i])) : x[i]);
        } else if (distance <= c.rows.positions[row]) {
            long at = entry_of(h, sequence, h->length + source) + first;
            for (long i = 0; i < count; i++) sums[i] += weights[i] * remembered(h, at + i);
        }
    }
    float *streams = c.streams + row * h->width + first;
    for (long i = 0; i < count; i += LANES)
        store_part(streams + i, load_part(streams + i, count - i) + silu(load(sums + i)), count - i);
}

EXPORT void ngram_convolve(struct pool *pool, const struct ngram_convolve *c) {
    pool->run(pool, convolve_block, c, c->rows.count * ceil_div(c->history.width, BLOCK_COLUMNS), 0);
}

struct ngram_advance {
    struct history history;
    const void *x;  // [rows][width], of floats or tokens
    long is_tokens;
};
EXPORT_SIZE(ngram_advance);

static void advance_sequence(const void *job, long sequence, struct thread *thread) {
    const struct ngram_advance a = *(const struct ngram_advance *)job;
    const struct history *h = &a.history;
    long end = h->starts[sequence + 1], added = end - h->starts[sequence];
    if (!added || (h->trial && h->trial[sequence])) return;
    long kept = h->length - least(added, h->length), size = h->is_bf16 ? sizeof(bf16) : sizeof(float);
    char *slot = (char *)h->data + entry_of(h, sequence, 0) * size;
    if (h->fresh[sequence])
        memset(slot, 0, kept * h->width * size);
    else
        memmove(slot, slot + (h->length - kept) * h->width * size, kept * h->width * size);
    for (long i = kept * h->width, shift = (end - h->length) * h->width; i < h->length * h->width; i++) {
        float value = a.is_tokens ? ((const int32_t *)a.x)[shift + i] : ((const float *)a.x)[shift + i];
        if (h->is_bf16)
            ((bf16 *)slot)[i] = narrow(value);
        else
            ((float *)slot)[i] = value;
    }
}

EXPORT void ngram_advance(struct pool *pool, const struct ngram_advance *a) {
    pool->run(pool, advance_sequence, a, a->history.count, 0);
}
