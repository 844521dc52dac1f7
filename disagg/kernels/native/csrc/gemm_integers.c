// Products with int8, int4 and e2m1 weights. Each row of x is rounded to int8, with a scale for each run of
// 32 inputs, or of 16 where the weights' groups need that. The runs' integer sums are added in order, in
// fp32.
#include "gemm.h"
#include "quads.h"
#ifdef __AMX_BF16__
#include "amx.h"
#endif

// LOW_ROWS is the max rows of an integer tile. It is low because a row takes two registers for each vector:
// one for the run's integer sum, and one for the fp32 total.
enum { LOW_ROWS = WHOLE_BYTES && VECTORS == 2 ? 6 : 4, LONG_RUN = 32, SHORT_RUN = 16 };

// One run of a row of x, rounded to int8. A tile's operands are stored as [runs][rows].
struct run {
    int8_t codes[LONG_RUN];
    float scale, sum;  // sum: scale times the sum of the codes, for the weights' zero point
};

INLINE long run_length(const struct matrix *m) {
    return m->kind == FP4 || m->group % LONG_RUN ? SHORT_RUN : LONG_RUN;
}

INLINE void round_run(int length, struct run *restrict run, const float *restrict x) {
    uint32_t largest = 0;
    for (int i = 0; i < length; i++) {
        uint32_t size = bits_of(x[i]) & 0x7fffffff;
        largest = size > largest ? size : largest;
    }
    float top;
    memcpy(&top, &largest, sizeof top);
    float inverse = top > 0x1p-100f ? 127 / top : 0;
    int sum = 0;
    for (int i = 0; i < length; i++) sum += run->codes[i] = bits_of(x[i] * inverse + 0x1.8p23f);
    run->scale = top / 127;
    run->sum = run->scale * sum;
}

INLINE void round_row(int length, struct run *runs, long rows, const float *x, const struct matrix *m) {
    for (long first = 0; first < round_up(m->inputs, m->group); first += length, runs += rows) {
        if (m->order || first + length > m->inputs) {
            float gathered[LONG_RUN] = {0};
            for (long i = first; i < least(first + length, m->inputs); i++)
                gathered[i - first] = x[m->order ? m->order[i] : i];
            round_run(length, runs, gathered);
        } else {
            round_run(length, runs, x + first);
        }
    }
}

INLINE words quad_of(const struct run *run, int quad) {
    uint32_t four;
    memcpy(&four, run->codes + 4 * quad, sizeof four);
    return (words){0} + four;
}

// Returns one vector of a quad's codes, a byte each. `w` is the codes of the quad's run. `add_run` explains
// `shift`.
INLINE words codes_of(int kind, int shift, const pair *w, int quad, int vector) {
    words codes = load_pairs(w + (kind == INT8 ? quad : quad / 2) * PANEL + vector * LANES);
    if (kind != INT8 || !WHOLE_BYTES) codes = codes >> (kind == INT8 ? shift : quad % 2 * 4) & 0x0f0f0f0f;
    return kind == FP4 ? fp4_as_integers(codes) : codes;
}

// Sets `sums` to one run's integer dot products. If int8 codes are multiplied as two nibbles, `shift` selects
// the nibble. Four-bit codes use both nibbles of a byte and ignore `shift`, as whole bytes do.
INLINE void add_run(int rows, int kind, int length, int shift, ints sums[][VECTORS], const struct run *a,
                    const pair *w) {
    UNROLL for (int r = 0; r < rows; r++) { UNROLL for (int j = 0; j < VECTORS; j++) sums[r][j] = (ints){0}; }
    UNROLL for (int quad = 0; quad < length / 4; quad++) {
        words codes[VECTORS];
        UNROLL for (int j = 0; j < VECTORS; j++) codes[j] = codes_of(kind, shift, w, quad, j);
        UNROLL for (int r = 0; r < rows; r++) {
            words operands = quad_of(a + r, quad);
            UNROLL for (int j = 0; j < VECTORS; j++) sums[r][j] = add_quads(sums[r][j], codes[j], operands);
        }
        // Without this barrier GCC loads all of a run's operands first, and only a narrow tile has the
        // registers for that.
        if (!WHOLE_BYTES || VECTORS > 2) __asm__("" ::: "memory");
    }
}

// What to prefetch: `offset` counts from the start of a panel, and `bytes` are fetched for each run. If
// `bytes` is 0, `multiply` prefetches just ahead of what it reads.
struct ahead {
    long offset, bytes;
};

// Returns one vector of a group's zero points. `scales` is where the group starts.
INLINE vec zeros_of(int kind, const int16_t *scales, bool has_zeros, int vector) {
    if (has_zeros) return load_zeros((const uint8_t *)(scales + PANEL) + vector * LANES);
    return splat(kind == INT8 ? 128 : kind == INT4 ? 8 : FP4_ZERO);
}

// Returns `total` plus the dot products `sum` of the run `a`, with zero points and scales applied.
INLINE vec plus_scaled(vec total, ints sum, const struct run *a, vec zero, vec scale) {
    vec product = __builtin_convertvector(sum, vec) * a->scale;
    return fmadd(fmadd(-zero, splat(a->sum), product), scale, total);
}

// Returns one vector of the factors by which a panel's totals are multiplied at the end.
INLINE vec final_factors(int kind, const char *panel, int vector) {
    return load((const float *)panel + vector * LANES) * (kind == FP4 ? 0.5f : 1);
}

// Adds one run's dot products to `totals`, with zero points and scales applied. `group` points to the scales
// of the run's group of weights.
INLINE void add_scaled(int rows, int kind, int length, vec totals[][VECTORS], const struct run *a,
                       const char *group, const char *codes, bool has_zeros) {
    const int16_t *scales = (const int16_t *)group;
    ints high[LOW_ROWS][VECTORS], low[LOW_ROWS][VECTORS];
    if (kind == INT8 && !WHOLE_BYTES) add_run(rows, kind, length, 4, high, a, (const pair *)codes);
    add_run(rows, kind, length, 0, low, a, (const pair *)codes);
    UNROLL for (int j = 0; j < VECTORS; j++) {
        vec scale = load_scales(scales + j * LANES);
        vec zero = zeros_of(kind, scales, has_zeros, j);
        UNROLL for (int r = 0; r < rows; r++) {
            ints sum = total_of(low[r][j], 1);
            if (kind == INT8 && !WHOLE_BYTES) sum += total_of(high[r][j], 16);
            totals[r][j] = plus_scaled(totals[r][j], sum, a + r, zero, scale);
        }
    }
}

// Multiplies a tile of runs `a` by `count` panels at once. `out` is [count][rows][PANEL].
INLINE void multiply(int rows, int count, int kind, int length, float *out, const struct run *a,
                     const char *const *w, const struct matrix *m, struct ahead ahead) {
    const int bytes = length * PANEL / (kind == INT8 ? 1 : 2);
    vec totals[LOW_ROWS][VECTORS] = {0};
    for (long first = 0, at = PANEL * sizeof(float); first < m->inputs; first += m->group) {
        long group = at;
        at += PANEL * (sizeof(int16_t) + m->has_zeros);
        for (long done = 0; done < m->group; done += length, a += rows, at += bytes) {
            UNROLL for (int n = 0; n < count; n++) {
                if (ahead.bytes)
                    prefetch_bytes(w[n] + ahead.offset, ahead.bytes);
                else
                    prefetch_bytes(w[n] + group + done / length * bytes + STREAM_AHEAD, bytes + PANEL * 3);
                add_scaled(rows, kind, length, totals + n * rows, a, w[n] + group, w[n] + at, m->has_zeros);
            }
            ahead.offset += ahead.bytes;
        }
    }
    UNROLL for (int r = 0; r < rows * count; r++) {
        UNROLL for (int j = 0; j < VECTORS; j++) {
            store(out + r * PANEL + j * LANES, totals[r][j] * final_factors(kind, w[r / rows], j));
        }
    }
}

#ifdef __AMX_BF16__
enum { MAX_ROWS = AMX_ROWS };

// Returns whether a product takes AMX. A run's integer sum is exact, and both ways scale it alike, so a row
// has the same bits either way. With few rows, storing the registers after each run costs more than AMX
// saves.
INLINE bool takes_amx(const struct gemm *g) { return g->rows >= REGISTER_ROWS; }

// Copies the codes of the panel `w` into `quads` [inputs / 4][PANEL], a byte each.
INLINE void unpack_panel(int kind, int length, words *quads, const char *w, const struct matrix *m) {
    w += PANEL * sizeof(float);
    for (long first = 0; first < m->inputs; first += m->group) {
        w += PANEL * (sizeof(int16_t) + m->has_zeros);
        for (long done = 0; done < m->group; done += length, w += length * PANEL / (kind == INT8 ? 1 : 2)) {
            UNROLL for (int quad = 0; quad < length / 4; quad++) {
                UNROLL for (int j = 0; j < VECTORS; j++) *quads++ =
                    codes_of(kind, 0, (const pair *)w, quad, j);
            }
        }
    }
}

// Sets `sums` [AMX_ROWS][PANEL] to the integer dot products of one run of a tile.
INLINE void sum_on_amx(long rows, ints sums[][VECTORS], const struct run *a, const words *quads) {
    clear_registers(rows);
    ADD_TO_REGISTERS(_tile_dpbsud, rows, a, sizeof *a, quads);
    store_registers(rows, sums);
}

// Multiplies a tile of runs `a` by the panel `w`, on AMX, into out [rows][PANEL]. `quads` holds the panel's
// codes: a call with `unpacks` fills it, and later calls reuse it. The vector units scale one run's sums
// while AMX computes the next run's.
INLINE void multiply_on_amx(long rows, int kind, int length, float *out, const struct run *a, const char *w,
                            words *quads, bool unpacks, const struct matrix *m, struct ahead ahead) {
    if (unpacks) unpack_panel(kind, length, quads, w, m);
    shape_registers(length);
    memset(out, 0, rows * PANEL * sizeof(float));
    _Alignas(CACHE_LINE) ints sums[2][AMX_ROWS][VECTORS];
    sum_on_amx(rows, sums[0], a, quads);
    long run = 0, runs = round_up(m->inputs, m->group) / length;
    long group_bytes = PANEL * (sizeof(int16_t) + m->has_zeros) + m->group * PANEL / (kind == INT8 ? 1 : 2);
    for (const char *group = w + PANEL * sizeof(float); run < runs; group += group_bytes) {
        for (long done = 0; done < m->group; done += length, run++, a += rows) {
            quads += length / 4 * VECTORS;
            if (run + 1 < runs) sum_on_amx(rows, sums[(run + 1) % 2], a + rows, quads);
            prefetch_bytes(w + ahead.offset + run * ahead.bytes, ahead.bytes);
            UNROLL for (int j = 0; j < VECTORS; j++) {
                vec scale = load_scales((const int16_t *)group + j * LANES);
                vec zero = zeros_of(kind, (const int16_t *)group, m->has_zeros, j);
                for (long r = 0; r < rows; r++) {
                    float *total = out + r * PANEL + j * LANES;
                    store(total, plus_scaled(load(total), sums[run % 2][r][j], a + r, zero, scale));
                }
            }
        }
    }
    for (long i = 0; i < rows * VECTORS; i++)
        store(out + i * LANES, load(out + i * LANES) * final_factors(kind, w, i % VECTORS));
}
#else
enum { MAX_ROWS = LOW_ROWS };
#define takes_amx(g) false
#define multiply_on_amx(...)
#endif

// Computes one work item: a row block times one or more panels. An item's panels are far apart, so that
// consecutive items read each stream of weights sequentially.
INLINE void multiply_block(int kind, int length, const struct plan *p, long item, struct thread *thread) {
    const struct matrix *m = &p->g.matrix;
    long apart = ceil_div(p->panels, p->abreast), block = item / apart, panel = item % apart;
    long first = first_tile(p, block), end = first_tile(p, block + 1), base = first_row(p, first);
    struct run *runs = thread->scratch;
    _Alignas(CACHE_LINE) float normed[input_scratch(&p->g)];
    for (long t = first; t < end && thread->memo != block; t++) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        for (long r = 0; r < rows; r++)
            round_row(length, runs + (row - base) * (p->depth / length) + r, rows,
                      input_row(&p->g, row + r, normed), m);
    }
    thread->memo = block;

    const char *w[MOST_ABREAST];
    for (long n = 0; n < p->abreast; n++) w[n] = panel_of(m, least(panel + n * apart, p->panels - 1));
    // A row block with one tile prefetches just ahead in its own panel. Several tiles share the work of
    // prefetching the next panel, and so does one tile on AMX.
    bool amx = takes_amx(&p->g);
    long tiles = end - first,
         share = tiles > 1 || amx ? ceil_div(m->panel_bytes, tiles * ceil_div(m->inputs, length)) : 0;
    for (long t = first; t < end; t++) {
        long row = first_row(p, t), rows = first_row(p, t + 1) - row;
        struct ahead ahead = {m->panel_bytes + m->panel_bytes * (t - first) / tiles, share};
        _Alignas(CACHE_LINE) float sums[MAX_ROWS * PANEL];
        const struct run *a = runs + (row - base) * (p->depth / length);
        if (amx) {
            multiply_on_amx(rows, kind, length, sums, a, w[0],
                            (words *)((char *)thread->scratch + p->block_bytes), t == first, m, ahead);
        }
        UNROLL for (int r = 1; r <= LOW_ROWS; r++) {
            UNROLL for (int n = 1; n <= MOST_ABREAST; n++) {
                if (r * n <= LOW_ROWS && (n == 1 || VECTORS == 2) && r == rows && n == p->abreast && !amx)
                    multiply(r, n, kind, length, sums, a, w, m, ahead);
            }
        }
        for (long n = 0; n < p->abreast && panel + n * apart < p->panels; n++)
            finish(&p->g, sums + n * rows * PANEL, row, rows, panel + n * apart);
    }
}

#define TASK(name, kind, length)                                          \
    static void name(const void *job, long item, struct thread *thread) { \
        multiply_block(kind, length, job, item, thread);                  \
    }
TASK(long_int8, INT8, LONG_RUN)
TASK(short_int8, INT8, SHORT_RUN)
TASK(long_int4, INT4, LONG_RUN)
TASK(short_int4, INT4, SHORT_RUN)
TASK(short_fp4, FP4, SHORT_RUN)

void multiply_integers(struct pool *pool, const struct gemm *g) {
    static task *const TASKS[][2] = {
        [INT8] = {short_int8, long_int8}, [INT4] = {short_int4, long_int4}, [FP4] = {short_fp4}};
    long length = run_length(&g->matrix);
    struct plan p = make_plan(g, takes_amx(g) ? MAX_ROWS : LOW_ROWS, CHUNK / length * sizeof(struct run));
    p.abreast = abreast(g, LOW_ROWS, pool->threads);
    pool->run(pool, TASKS[g->matrix.kind][length == LONG_RUN], &p, p.blocks * ceil_div(p.panels, p.abreast),
              p.block_bytes + (takes_amx(g) ? p.depth * PANEL : 0));
}
