// The adapters' share of a product and of an embedding. lora.h has the layouts.
#include "gemm.h"

enum {
    // `shrink` sums each output in this many parts, so that one row has enough sums to hide an FMA's latency.
    PARTS = 4,
    SHRINK_ROWS = TILE_ROWS * VECTORS / PARTS,
};

// Returns the slot of one of a product's rows. An expert's products have only some of the batch's rows.
INLINE long slot_of(const struct gemm *g, long row) {
    return slot_at(&g->lora, g->x_rows ? g->x_rows[row] : g->out_rows ? g->out_rows[row] : row);
}

INLINE operand *shrunk_of(const struct lora *l, long row, long section) {
    return l->shrunk + (row * l->sections + section) * l->width;
}

// Returns `sum` plus the products of the two operands at `x` with the two halves of each of `columns`.
INLINE vec add_products(vec sum, const operand *x, words columns) {
#ifdef __AVX512BF16__
    pair both;
    memcpy(&both, x, sizeof both);
    return _mm512_dpbf16_ps(sum, (__m512bh)columns, (__m512bh)_mm512_set1_epi32(both));
#else
    return fmadd(splat(x[1]), (vec)(columns & 0xffff0000), fmadd(splat(x[0]), (vec)(columns << 16), sum));
#endif
}

// How `shrink` is divided. A work item is one tile of rows that share a slot, times one block of one section.
struct shrinking {
    const struct gemm *g;
    const int32_t *order;   // the adapted rows, sorted by slot
    const int32_t *starts;  // [tiles + 1] where each tile starts in `order`
    long tiles, blocks;     // blocks: the max of any section of these slots
};

// Multiplies a tile of operands by one block of A, and writes row r's result to out[r].
INLINE void shrink_tile(int rows, operand *const *out, const operand *x, const pair *a, long depth,
                        long width) {
    if (rows > SHRINK_ROWS) return;
    vec sums[TILE_ROWS][PARTS];
    UNROLL for (int r = 0; r < rows; r++) { UNROLL for (int p = 0; p < PARTS; p++) sums[r][p] = splat(0); }
    for (long chunk = 0; chunk < depth; chunk += CHUNK, x += rows * CHUNK) {
#pragma GCC unroll 1
        for (int i = 0; i < CHUNK; i += 2 * PARTS) {
            prefetch_bytes((const char *)a + STREAM_AHEAD, PARTS * sizeof(words));
            UNROLL for (int p = 0; p < PARTS; p++, a += width) {
                words columns = load_pairs(a);
                UNROLL for (int r = 0; r < rows; r++) sums[r][p] =
                    add_products(sums[r][p], x + r * CHUNK + i + 2 * p, columns);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        store_operands(out[r], (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]));
}

static void shrink_item(const void *job, long item, struct thread *thread) {
    const struct shrinking *s = job;
    const struct gemm *g = s->g;
    const struct lora *l = &g->lora;
    long block = item % s->blocks, section = item / s->blocks % l->sections;
    long packing = item / s->blocks / l->sections, head = packing / s->tiles, tile = packing % s->tiles;
    const int32_t *members = s->order + s->starts[tile];
    const struct factors *f = factors_of(l, slot_of(g, members[0]), section);
    if (block * LANES >= f->rank) return;

    long rows = s->starts[tile + 1] - s->starts[tile], inputs = g->matrix.inputs;
    operand *out[SHRINK_ROWS];
    for (long r = 0; r < rows; r++) {
        if (thread->memo != packing)
            pack_row(thread->scratch, rows, r, source(g, members[r]) + head * inputs, inputs, 1);
        out[r] = shrunk_of(l, head * g->rows + members[r], section) + block * LANES;
    }
    thread->memo = packing;
    const pair *a = f->a + (l->number + head) * f->a_pairs + block * block_pairs(f, inputs);
    WITH_ROWS(rows, shrink_tile, out, thread->scratch, a, round_up(inputs, CHUNK), block_width(f));
}

// Returns how many blocks of A the widest section of a slot has.
static long max_blocks(const struct lora *l, long slot) {
    long rank = 0;
    for (long section = 0; section < l->sections; section++)
        if (factors_of(l, slot, section)->rank > rank) rank = factors_of(l, slot, section)->rank;
    return ceil_div(rank, LANES);
}

void shrink(struct pool *pool, const struct gemm *g, long heads) {
    const struct lora *l = &g->lora;
    if (!l->table) return;
    int32_t *order = l->indices, *starts = order + g->rows;
    struct shrinking s = {g, order, starts};

    // This is a counting sort: `places` first counts each slot's rows, and then says where its next row goes.
    int32_t places[l->slots];
    memset(places, 0, sizeof places);
    for (long row = 0; row < g->rows; row++) places[slot_of(g, row)]++;
    long sorted = 0;
    for (long slot = 0; slot < l->slots; slot++) {
        long count = places[slot], blocks = count ? max_blocks(l, slot) : 0;
        places[slot] = blocks ? sorted : -1;
        if (!blocks) continue;
        if (blocks > s.blocks) s.blocks = blocks;
        for (long first = 0; first < count; first += SHRINK_ROWS) starts[s.tiles++] = sorted + first;
        sorted += count;
    }
    starts[s.tiles] = sorted;
    for (long row = 0; row < g->rows; row++)
        if (places[slot_of(g, row)] >= 0) order[places[slot_of(g, row)]++] = row;

    pool->run(pool, shrink_item, &s, heads * s.tiles * l->sections * s.blocks,
              SHRINK_ROWS * round_up(g->matrix.inputs, CHUNK) * sizeof(operand));
}

// Adds the products of `shrunk` rows with `count` vectors of B to their sums, whose rows are PANEL apart.
INLINE void expand_tile(int rows, int count, float *sums, const operand *shrunk, long stride, const pair *b,
                        const struct factors *f) {
    long pairs = f->rank / 2 * LANES;
    tile terms;
    clear_tile(rows, terms);
    for (const pair *end = b + pairs; b < end; b += LANES, shrunk += 2) {
        UNROLL for (int j = 0; j < count; j++) {
            prefetch(b + (j + count) * pairs);  // for the next panel

            words columns = load_pairs(b + j * pairs);
            UNROLL for (int r = 0; r < rows; r++) terms[r][j] =
                add_products(terms[r][j], shrunk + r * stride, columns);
        }
    }
    vec scale = splat(f->scale);
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int j = 0; j < count; j++) {
            float *sum = sums + r * PANEL + j * LANES;
            store(sum, fmadd(scale, terms[r][j], load(sum)));
        }
    }
}

INLINE const pair *b_of(const struct lora *l, const struct factors *f, const struct strip *strip) {
    return f->b + l->number * f->b_pairs + strip->index * (f->rank / 2 * LANES);
}

// Adds one slot's term to the sums [rows][PANEL] of consecutive rows, the first of which is `row`.
INLINE void expand_rows(int rows, float *sums, const struct lora *l, long slot, long row, long panel) {
    for (long i = l->first_strips[panel]; i < l->first_strips[panel + 1]; i++) {
        const struct strip *strip = l->strips + i;
        const struct factors *f = factors_of(l, slot, strip->section);
        if (!f->rank) continue;
        UNROLL for (int count = 1; count <= VECTORS; count++) {
            if (count == strip->count)
                expand_tile(rows, count, sums + strip->first * LANES, shrunk_of(l, row, strip->section),
                            l->sections * l->width, b_of(l, f, strip), f);
        }
    }
}

void expand(const struct gemm *g, float *sums, long row, long rows, long panel) {
    const struct lora l = g->lora;
    for (long done = 0, run; done < rows; done += run) {
        long slot = slot_of(g, row + done);
        for (run = 1; done + run < rows && slot_of(g, row + done + run) == slot;) run++;
        if (slot) WITH_ROWS(run, expand_rows, sums + done * PANEL, &l, slot, row + done, panel);
    }
}

// Returns the first or the second bf16 of a pair, as `index` is even or odd.
INLINE float half_of(pair both, long index) { return widen(both >> index % 2 * 16); }

void adapt_embedding(float *out, const struct lora *l, long row, long token, long inputs) {
    for (long s = l->first_strips[token / PANEL]; s < l->first_strips[token / PANEL + 1]; s++) {
        const struct strip *strip = l->strips + s;
        const struct factors *f = factors_of(l, slot_at(l, row), strip->section);
        long vector = token % PANEL / LANES - strip->first;
        if (vector < 0 || vector >= strip->count) continue;
        for (long k = 0, width = block_width(f); k < f->rank; k++) {
            pair both = b_of(l, f, strip)[(vector * f->rank + k) / 2 * LANES + token % LANES];
            float b = f->scale * half_of(both, k);
            const pair *a = f->a + k / LANES * block_pairs(f, inputs) + k % LANES;
            for (long i = 0; i < inputs; i++) out[i] += b * half_of(a[i / 2 * width], i);
        }
    }
}
