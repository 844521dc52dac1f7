// The activation of Gemma's MLPs.
#pragma once

#include "simd.h"

// Returns GELU's tanh approximation, by way of (1 + tanh(u)) / 2 = sigmoid(2 u).
INLINE vec gelu(vec x) {
    const float twice_root = 1.59576912f;  // 2 sqrt(2 / pi)
    return x * sigmoid(twice_root * (x + 0.044715f * x * x * x));
}
