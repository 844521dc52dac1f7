// The online softmax of attention, which folds one block of keys at a time into a tile of rows.
//
// Scores are in base 2: a query's scale includes LOG2_E, and a key's weight is 2^(score - max). That takes
// fewer instructions than a power of e.
#pragma once

#include <float.h>

#include "tile.h"

#define LOG2_E 1.4426950408889634

// The vectors of scores that are weighed side by side. One vector's instructions each wait for the last.
enum { ABREAST = VECTORS };

// The running state of one row's softmax.
struct softmax {
    vec total;  // the sum of the weights, in each lane
    float max;
};

// The max starts finite, so that a block in which the row sees no key gives it no NaN.
INLINE struct softmax empty_softmax(void) { return (struct softmax){.max = -FLT_MAX}; }

// Replaces `count` vectors of x <= 0 by 2^x, which is exactly 1 at 0, and exactly 0 from -127 down. The
// relative error is below 2e-7, or if `rough` below 3e-6, which is a thousandth of bf16's rounding.
INLINE void powers_of_two(int count, vec *x, bool rough) {
    // Minimax polynomials for 2^x from -1/2 to 1/2, with the highest power first.
    static const float FINE[] = {1.32647366e-3f, 9.67151672e-3f, 0.0555073358f,
                                 0.240222424f,   0.693147004f,   1};
    static const float ROUGH[] = {9.58286226e-3f, 0.0559064634f, 0.240240991f, 0.693124175f, 1};
    const float *terms = rough ? ROUGH : FINE;
    int length = (rough ? sizeof ROUGH : sizeof FINE) / sizeof *terms;
    const float shift = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
    vec shifted[ABREAST], series[ABREAST];
    UNROLL for (int j = 0; j < count; j++) x[j] = larger(splat(-127), x[j]);
    UNROLL for (int j = 0; j < count; j++) shifted[j] = x[j] + shift;
    UNROLL for (int j = 0; j < count; j++) x[j] -= shifted[j] - shift, series[j] = splat(terms[0]);
    UNROLL for (int i = 1; i < length; i++) {
        UNROLL for (int j = 0; j < count; j++) series[j] = fmadd(series[j], x[j], splat(terms[i]));
    }
    UNROLL for (int j = 0; j < count; j++) x[j] = series[j] * (vec)((words)shifted[j] << 23);
}

// Hides all of a row's `keys` scores but those from `first` to `end - 1`. `keys` is a multiple of LANES.
INLINE void mask_scores(float *scores, long keys, long first, long end) {
    static const float LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (long i = 0; i < least(first, keys); i++) scores[i] = -INFINITY;
    for (long i = end > 0 ? end / LANES * LANES : 0; i < keys; i += LANES) {
        words seen = (words)(load(LANE_NUMBERS) < splat(end - i));
        store(scores + i, choose(seen, load(scores + i), splat(-INFINITY)));
    }
}

// Turns `count` vectors of scores into weights, and returns `total` plus those weights.
INLINE vec weigh(int count, const float *scores, float max, operand *weights, vec total) {
    vec x[ABREAST];
    UNROLL for (int j = 0; j < count; j++) x[j] = load(scores + j * LANES) - max;
    powers_of_two(count, x, sizeof(operand) == sizeof(bf16));
    UNROLL for (int j = 0; j < count; j++) total += x[j], store_operands(weights + j * LANES, x[j]);
    return total;
}

// Turns `keys` scores of each of a tile's rows into weights. Rows of both are `stride` apart, and `keys` is a
// multiple of LANES. `shrinks` gets the factor for each row's earlier sums, which is below 1 if its max grew.
//
// If this were inlined, GCC would keep its constants in registers that a full tile needs for its sums.
__attribute__((noinline)) static void fold_scores(long rows, struct softmax *running, const float *scores,
                                                  operand *weights, long stride, long keys, float *shrinks) {
    long whole = keys - keys % (ABREAST * LANES);
    // All maxima come first, so that no row's weights wait for its reduction across lanes.
    for (long r = 0; r < rows; r++) {
        const float *row = scores + r * stride;
        vec highest = splat(running[r].max);
        for (long i = 0; i < whole; i += ABREAST * LANES) {
            vec part = load(row + i);
            UNROLL for (int j = 1; j < ABREAST; j++) part = larger(part, load(row + i + j * LANES));
            highest = larger(highest, part);
        }
        for (long i = whole; i < keys; i += LANES) highest = larger(highest, load(row + i));
        float max = max_lanes(highest);
        shrinks[r] = running[r].max - max;
        running[r].max = max;
    }
    for (long r = 0; r < rows; r++, scores += stride, weights += stride) {
        vec shrink = splat(shrinks[r]);
        powers_of_two(1, &shrink, false);
        shrinks[r] = shrink[0];
        vec total = running[r].total * shrink;
        float max = running[r].max;
        for (long i = 0; i < whole; i += ABREAST * LANES)
            total = weigh(ABREAST, scores + i, max, weights + i, total);
        for (long i = whole; i < keys; i += LANES) total = weigh(1, scores + i, max, weights + i, total);
        running[r].total = total;
    }
}

// Loads a tile of earlier sums, each row times its factor from `fold_scores`.
INLINE void load_shrunk(int rows, tile sums, const float *from, long stride, const float *shrinks) {
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int j = 0; j < VECTORS; j++) sums[r][j] =
            load(from + r * stride + j * LANES) * shrinks[r];
    }
}
