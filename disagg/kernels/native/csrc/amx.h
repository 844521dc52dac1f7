// Intel's AMX: eight tile registers of up to 16 rows by 64 bytes, and instructions that multiply two of them
// into a third. In these kernels a "tile" is some rows of a product, so the registers are called registers.
//
//                                    6: a panel's left half    7: its right half
//     4: a tile's first 16 rows      0: their sums             1
//     5: its next 16 rows            2                         3
//
// A register always has 16 rows, so a product's shape never depends on its batch. Where a tile has fewer, the
// register's other rows hold whatever follows them in the scratch. Each row of sums depends on its own row of
// operands alone, and AMX raises no floating-point exception, so those rows are harmless.
#pragma once

#include "tile.h"

enum {
    REGISTER_ROWS = 16,
    REGISTER_ROW_BYTES = 64,
    REGISTER_BYTES = REGISTER_ROWS * REGISTER_ROW_BYTES,
    AMX_ROWS = 2 * REGISTER_ROWS,  // the max rows of a tile
};
_Static_assert(PAIR_BYTES == 2 * REGISTER_ROW_BYTES, "a panel is two registers wide");
_Static_assert(CHUNK * sizeof(bf16) == REGISTER_ROW_BYTES, "a chunk of bf16 is a register's row");

// The operand of ldtilecfg.
struct register_shapes {
    _Alignas(CACHE_LINE) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

// Tells the compiler that `memory` may be read and written here. GCC's AMX intrinsics do not say which memory
// they touch, so it would drop or move the loads and stores around them.
INLINE void fence(const void *memory) { __asm__("" : : "r"(memory) : "memory"); }

// Shapes this thread's registers for instructions that each take `bytes` of a row's operands. Every work item
// must call it, since another library may have reshaped or released them: torch's oneDNN does both. Reading
// the shapes is much quicker than setting them.
INLINE void shape_registers(int bytes) {
    enum { R = REGISTER_ROWS, B = REGISTER_ROW_BYTES };
    struct register_shapes found, wanted = {.palette = 1,
                                            .row_bytes = {B, B, B, B, bytes, bytes, B, B},
                                            .rows = {R, R, R, R, R, R, bytes / 4, bytes / 4}};
    _tile_storeconfig(&found);
    fence(&found);
    fence(&wanted);
    if (memcmp(&found, &wanted, sizeof wanted)) _tile_loadconfig(&wanted);
    fence(&wanted);
}

INLINE void clear_registers(long rows) {
    _tile_zero(0);
    _tile_zero(1);
    if (rows <= REGISTER_ROWS) return;
    _tile_zero(2);
    _tile_zero(3);
}

// Stores the sums, which are floats or 32-bit integers, as out [AMX_ROWS][PANEL].
INLINE void store_registers(long rows, void *out) {
    char *upper = out, *lower = upper + REGISTER_ROWS * PAIR_BYTES;
    fence(out);
    _tile_stored(0, upper, PAIR_BYTES);
    _tile_stored(1, upper + REGISTER_ROW_BYTES, PAIR_BYTES);
    if (rows > REGISTER_ROWS) {
        _tile_stored(2, lower, PAIR_BYTES);
        _tile_stored(3, lower + REGISTER_ROW_BYTES, PAIR_BYTES);
    }
    fence(out);
}

// Adds the products of a tile's operands at `a`, whose rows are `stride` bytes apart, with the panel at `w`.
// `instruction` multiplies two registers. Each register is loaded just before its first use, which leaves the
// most time for the instruction that last read it. The operands' loads are marked as streaming, so that a
// small panel stays in the L1 cache for the next tile.
#define ADD_TO_REGISTERS(instruction, rows, a, stride, w)                                \
    do {                                                                                 \
        fence(a);                                                                        \
        fence(w);                                                                        \
        _tile_stream_loadd(4, a, stride);                                                \
        _tile_loadd(6, w, PAIR_BYTES);                                                   \
        instruction(0, 4, 6);                                                            \
        _tile_loadd(7, (const char *)(w) + REGISTER_ROW_BYTES, PAIR_BYTES);              \
        instruction(1, 4, 7);                                                            \
        if ((rows) > REGISTER_ROWS) {                                                    \
            _tile_stream_loadd(5, (const char *)(a) + REGISTER_ROWS * (stride), stride); \
            instruction(2, 5, 6);                                                        \
            instruction(3, 5, 7);                                                        \
        }                                                                                \
    } while (0)

// Multiplies `depth` inputs of a tile of operands `a` by the panel `w`, into out [AMX_ROWS][PANEL]. It may
// read REGISTER_BYTES beyond the operands. Meanwhile it prefetches from `ahead` on, `step` bytes for each
// chunk.
INLINE void multiply_in_registers(long rows, float *out, const bf16 *a, const pair *w, long depth,
                                  const char *ahead, long step) {
    clear_registers(rows);
    for (long at = 0; at < depth; at += CHUNK, a += rows * CHUNK, w += CHUNK / 2 * PANEL, ahead += step) {
        ADD_TO_REGISTERS(_tile_dpbf16ps, rows, a, REGISTER_ROW_BYTES, w);
        prefetch_bytes(ahead, step);
    }
    store_registers(rows, out);
}
