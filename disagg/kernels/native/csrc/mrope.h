// M-RoPE: a token has a rotary position for each of three axes, and each frequency follows one of them.
// kernels/images.py describes the offsets and the sections.
#pragma once

#include "simd.h"

enum { AXES = 3, ANCHOR = AXES, OF_ANCHOR, OFFSET_WIDTH = OF_ANCHOR + AXES };

struct mrope {
    const int32_t *offsets;   // [rows][OFFSET_WIDTH], or NULL for ordinary RoPE
    long sections[AXES - 1];  // of the height and the width
};

// Returns a row's own offsets, or NULL.
INLINE const int32_t *own_offsets(const struct mrope *m, long row) {
    return m->offsets ? m->offsets + row * OFFSET_WIDTH : NULL;
}

// Returns the offsets of the token at position `first`, which starts the group that `row` completes, or NULL.
INLINE const int32_t *group_offsets(const struct mrope *m, long row, long first) {
    const int32_t *own = own_offsets(m, row);
    return own && own[ANCHOR] == first ? own + OF_ANCHOR : own;
}

// Returns a token's angles [cos, sin][half]: a row of `rotary`, or if its axes differ, a mixture of three
// rows that is written to `scratch`.
INLINE const float *angles_at(const struct mrope *m, const float *rotary, long half, long position,
                              const int32_t *offsets, float *scratch) {
    if (!offsets) return rotary + position * 2 * half;
    if (offsets[0] == offsets[1] && offsets[0] == offsets[2])
        return rotary + (position + offsets[0]) * 2 * half;
    for (long i = 0; i < half; i++) {
        long axis = i % AXES && i / AXES < m->sections[i % AXES - 1] ? i % AXES : 0;
        const float *angles = rotary + (position + offsets[axis]) * 2 * half;
        scratch[i] = angles[i];
        scratch[half + i] = angles[half + i];
    }
    return scratch;
}
