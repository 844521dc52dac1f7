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

INLINE float *terms_of(const struct lora *l, long row, const struct factors *f) {
    return l->terms + (row * l->vectors + f->first_vector) * LANES;
}

// Returns where one of B's vectors starts.
INLINE const pair *b_of(const struct lora *l, const struct factors *f, long vector) {
    return f->b + (l->number * f->vectors + vector) * (f->rank / 2 * LANES);
}

// Returns `sum` plus the products of the two operands at `x` with the two halves of each of `columns`.
INLINE vec add_products(vec sum, const operand *x, words columns) {
#ifdef BF16_OPERANDS
    pair both;
    memcpy(&both, x, sizeof both);
    return _mm512_dpbf16_ps(sum, (__m512bh)columns, (__m512bh)_mm512_set1_epi32(both));
#else
    return fmadd(splat(x[1]), (vec)(columns & 0xffff0000), fmadd(splat(x[0]), (vec)(columns << 16), sum));
#endif
}

// Multiplies a tile of operands by one block of A, and writes row r's result to out[r] + at.
INLINE void shrink_tile(int rows, operand *const *out, long at, const operand *x, const pair *a, long depth,
                        long width) {
    if (rows > SHRINK_ROWS) return;  // WITH_ROWS has cases that no tile here reaches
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
        store_operands(out[r] + at, (sums[r][0] + sums[r][1]) + (sums[r][2] + sums[r][3]));
}

// Sets `terms` to the products of the rows `shrunk` with `count` vectors of B, and prefetches `ahead` pairs
// beyond those.
INLINE void expand_tile(int rows, int count, tile terms, operand *const *shrunk, const pair *b, long rank,
                        long ahead) {
    clear_tile(rows, terms);
    for (long k = 0; k < rank; k += 2, b += LANES, ahead += (count - 1) * LANES) {
        prefetch_bytes(b + ahead, count * sizeof(words));
        UNROLL for (int j = 0; j < count; j++) {
            words columns = load_pairs(b + j * rank / 2 * LANES);
            UNROLL for (int r = 0; r < rows; r++) terms[r][j] =
                add_products(terms[r][j], shrunk[r] + k, columns);
        }
    }
}

// Multiplies the rows `shrunk`, whose numbers are `members`, by all of a section's B, into `l->terms`.
INLINE void expand_section(int rows, const struct lora *l, const struct factors *f, operand *const *shrunk,
                           const int32_t *members) {
    if (rows > SHRINK_ROWS) return;
    float *out[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) out[r] = terms_of(l, members[r], f);
    const pair *b = b_of(l, f, 0);
    for (long vector = 0, end = f->vectors, rank = f->rank; vector < end; vector += VECTORS) {
        tile terms;
        expand_tile(rows, VECTORS, terms, shrunk, b + vector * rank / 2 * LANES, rank,
                    STREAM_AHEAD / sizeof(pair));
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int j = 0; j < VECTORS; j++) store(out[r] + (vector + j) * LANES, terms[r][j]);
        }
    }
}

// How `shrink` is divided. A work item is one tile of rows that share a slot, times some blocks of one
// section's A.
struct shrinking {
    const struct gemm *g;
    const int32_t *order;   // the adapted rows, sorted by slot
    const int32_t *starts;  // [tiles + 1] where each tile starts in `order`
    long tiles, splits;     // splits: the items for each tile and section
};

static void shrink_item(const void *job, long item, struct thread *thread) {
    const struct shrinking *s = job;
    const struct gemm *g = s->g;
    const struct lora *l = &g->lora;
    long split = item % s->splits, section = item / s->splits % l->sections;
    long packing = item / s->splits / l->sections, head = packing / s->tiles, tile = packing % s->tiles;
    const int32_t *members = s->order + s->starts[tile];
    const struct factors *f = factors_of(l, slot_of(g, members[0]), section);
    if (split * LANES >= f->rank) return;

    long rows = s->starts[tile + 1] - s->starts[tile], inputs = g->matrix.inputs;
    const pair *a = f->a + (l->number + head) * ceil_div(f->rank, LANES) * block_pairs(f, inputs);
    operand *shrunk[SHRINK_ROWS];
    _Alignas(CACHE_LINE) float normed[input_scratch(g)];
    for (long r = 0; r < rows; r++) {
        if (thread->memo != packing)
            pack_row(thread->scratch, rows, r, input_row(g, members[r], normed) + head * inputs, inputs, 1);
        shrunk[r] = shrunk_of(l, head * g->rows + members[r], section);
    }
    thread->memo = packing;
    for (long block = split; block * LANES < f->rank; block += s->splits)
        WITH_ROWS(rows, shrink_tile, shrunk, block * LANES, thread->scratch,
                  a + block * block_pairs(f, inputs), round_up(inputs, CHUNK), block_width(f));
    if (l->terms) WITH_ROWS(rows, expand_section, l, f, shrunk, members);
}

// Returns how many blocks of A the widest section of a slot has.
static long max_blocks(const struct lora *l, long slot) {
    long rank = 0;
    for (long section = 0; section < l->sections; section++)
        if (factors_of(l, slot, section)->rank > rank) rank = factors_of(l, slot, section)->rank;
    return ceil_div(rank, LANES);
}

void shrink(struct pool *pool, struct gemm *g, long heads) {
    struct lora *l = &g->lora;
    if (!l->table) return;
    int32_t *order = l->indices, *starts = order + g->rows;
    struct shrinking s = {g, order, starts};

    // This is a counting sort: `places` first counts each slot's rows, and then says where its next row goes.
    int32_t places[l->slots];
    memset(places, 0, sizeof places);
    for (long row = 0; row < g->rows; row++) places[slot_of(g, row)]++;
    long sorted = 0, adapters = 0;
    for (long slot = 0; slot < l->slots; slot++) {
        long count = places[slot], blocks = count ? max_blocks(l, slot) : 0;
        places[slot] = blocks ? sorted : -1;
        if (!blocks) continue;
        if (blocks > s.splits) s.splits = blocks;
        for (long first = 0; first < count; first += SHRINK_ROWS) starts[s.tiles++] = sorted + first;
        sorted += count;
        adapters++;
    }
    starts[s.tiles] = sorted;
    for (long row = 0; row < g->rows; row++)
        if (places[slot_of(g, row)] >= 0) order[places[slot_of(g, row)]++] = row;

    if (!adapters) l->table = NULL;
    // Storing the terms pays if the factors are hardly reused, and if it leaves no thread without an item.
    if (heads > 1 || s.tiles > 2 * adapters || s.tiles * l->sections < pool->threads) l->terms = NULL;
    if (l->terms) s.splits = 1;
    pool->run(pool, shrink_item, &s, heads * s.tiles * l->sections * s.splits,
              SHRINK_ROWS * round_up(g->matrix.inputs, CHUNK) * sizeof(operand));
}

INLINE void add_term(float *sum, const struct factors *f, vec term) {
    store(sum, fmadd(splat(f->scale), term, load(sum)));
}

// Computes one strip's terms for consecutive rows from `row` on, and adds them to their sums [rows][PANEL].
INLINE void expand_strip(int rows, float *sums, const struct lora *l, const struct factors *f,
                         const struct strip *strip, long row) {
    operand *shrunk[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) shrunk[r] = shrunk_of(l, row + r, strip->section);
    UNROLL for (int count = 1; count <= VECTORS; count++) {
        if (count != strip->count) continue;
        tile terms;
        expand_tile(rows, count, terms, shrunk, b_of(l, f, strip->index), f->rank,
                    count * f->rank / 2 * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int j = 0; j < count; j++) add_term(sums + r * PANEL + j * LANES, f, terms[r][j]);
        }
    }
}

// Adds the terms that `shrink` has left to one panel's sums [rows][PANEL].
INLINE void add_stored_terms(const struct gemm *g, float *sums, long row, long rows, long panel) {
    const struct lora l = g->lora;
    long slots[TILE_ROWS];
    for (long r = 0; r < rows; r++) slots[r] = slot_of(g, row + r);
    for (long i = l.first_strips[panel]; i < l.first_strips[panel + 1]; i++) {
        const struct strip strip = l.strips[i];
        UNROLL for (int count = 1; count <= VECTORS; count++) {
            for (long r = 0; count == strip.count && r < rows; r++) {
                const struct factors f = *factors_of(&l, slots[r], strip.section);
                if (!f.rank) continue;
                const float *terms = terms_of(&l, row + r, &f) + strip.index * LANES;
                prefetch_bytes(terms + count * LANES, count * sizeof(vec));  // for the next panel
                UNROLL for (int j = 0; j < count; j++)
                    add_term(sums + r * PANEL + (strip.first + j) * LANES, &f, load(terms + j * LANES));
            }
        }
    }
}

// Computes one panel's terms for each run of rows that share a slot, and adds them to the sums [rows][PANEL].
INLINE void add_new_terms(const struct gemm *g, float *sums, long row, long rows, long panel) {
    const struct lora l = g->lora;
    for (long done = 0, run; done < rows; done += run) {
        long slot = slot_of(g, row + done);
        for (run = 1; done + run < rows && slot_of(g, row + done + run) == slot;) run++;
        for (long i = l.first_strips[panel]; i < l.first_strips[panel + 1]; i++) {
            const struct strip *strip = l.strips + i;
            const struct factors *f = factors_of(&l, slot, strip->section);
            float *first = sums + done * PANEL + strip->first * LANES;
            if (f->rank) WITH_ROWS(run, expand_strip, first, &l, f, strip, row + done);
        }
    }
}

void expand(const struct gemm *g, float *sums, long row, long rows, long panel) {
    for (long done = 0; done < rows; done += TILE_ROWS) {  // AMX's tiles have more rows than TILE_ROWS
        long count = least(rows - done, TILE_ROWS);
        if (g->lora.terms)
            add_stored_terms(g, sums + done * PANEL, row + done, count, panel);
        else
            add_new_terms(g, sums + done * PANEL, row + done, count, panel);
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
            float b = f->scale * half_of(b_of(l, f, strip->index + vector)[k / 2 * LANES + token % LANES], k);
            const pair *a = f->a + k / LANES * block_pairs(f, inputs) + k % LANES;
            for (long i = 0; i < inputs; i++) out[i] += b * half_of(a[i / 2 * width], i);
        }
    }
}
