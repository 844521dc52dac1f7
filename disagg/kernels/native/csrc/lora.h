// Low-rank adapters (LoRA). An adapted product has two more parts. First `shrink` multiplies each row by its
// adapter's A. Then, in the epilogue of each tile, `expand` multiplies that result by B and adds it to the
// tile's sums. So every format of weights takes adapters, and the output is still written once.
//
// Where each adapter has few rows, as in a decode step, the time goes into reading the factors. One long
// stream is read faster than a piece for each panel. So `shrink` then goes on through B, and leaves the terms
// for `expand` to add. The bits are the same either way.
#pragma once

#include "tile.h"

// One adapter's factors for one section of a matrix, in bf16. With several experts or heads, each one's A
// follows the last one's, and so does its B.
struct factors {
    // A in blocks of LANES ranks, or in one narrower block: [blocks][inputs / 2][least(rank, LANES)].
    // Zeros pad the inputs to whole chunks. A vector may be loaded from any of its pairs.
    const pair *a;
    const pair *b;      // [vectors][rank / 2][LANES]
    long vectors;       // those of the section's strips, and zeros up to a multiple of VECTORS
    long first_vector;  // the sum of the earlier sections' `vectors`
    long rank;          // even; 0 if the section is not adapted
    double scale;
};

// Adjacent vectors of one panel in which a section has outputs. B is zero in their other lanes.
struct strip {
    int32_t section;
    int32_t first, count;  // which of the panel's vectors they are
    int32_t index;         // the first one's number among the vectors of B
};

// The adapters of one product. All of it is zero for a plain product.
struct lora {
    const struct factors *table;  // [slots][sections]
    const struct strip *strips;   // in the order of their panels
    const int32_t *first_strips;  // [panels + 1] where each panel's strips start
    long slots, sections;         // `slots` counts slot 0, which is empty
    long width;                   // the max rank, rounded up to whole vectors
    long vectors;                 // the sum of all sections' `vectors`
    const int32_t *row_slots;     // the slot of each row of the batch
    operand *shrunk;              // room for x @ A.T: [heads][rows][sections][width]
    float *terms;                 // room for shrunk @ B.T: [rows][vectors][LANES], or NULL
    int32_t *indices;             // room for 2 * rows + 1 indices
    long number;                  // which expert or head the product is for
};

// Returns a row's slot. A replay's slots have not passed Python's check, so an unknown one counts as empty.
INLINE long slot_at(const struct lora *l, long row) {
    uint32_t slot = l->row_slots[row];
    return slot < l->slots ? slot : 0;
}

INLINE const struct factors *factors_of(const struct lora *l, long slot, long section) {
    return l->table + slot * l->sections + section;
}

INLINE long block_width(const struct factors *f) { return least(f->rank, LANES); }
INLINE long block_pairs(const struct factors *f, long inputs) {
    return round_up(inputs, CHUNK) / 2 * block_width(f);
}
