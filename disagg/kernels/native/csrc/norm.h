// RMSNorm of one run of floats.
#pragma once

#include "simd.h"

// Writes x / sqrt(mean(x^2) + eps) * weight to `out`, which may be `x` itself.
INLINE void normalize(float *out, const float *x, const float *weight, long count, float eps) {
    float scale = 1 / sqrtf(sum_squares(x, count) / count + eps);
    for (long i = 0; i < count; i += LANES)
        store_part(out + i, load_part(x + i, count - i) * scale * load_part(weight + i, count - i),
                   count - i);
}
