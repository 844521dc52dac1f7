// Which rows of a flat batch belong to which sequence, and where each keeps its state.
#pragma once

#include <stdint.h>

struct sequences {
    long count;
    const int32_t *starts;  // [count + 1]
    const int32_t *slots;   // [count]
    const int32_t *fresh;   // [count] 1 where the slot's contents are to be ignored
};
