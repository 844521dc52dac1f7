// The AMX intrinsics that the kernels use, in plain C after the pseudocode in Intel's manual. An instruction
// raises SIGILL wherever a processor would fault: without permission, or with registers of the wrong shapes.
#pragma once
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TILES_SHARED __attribute__((weak, visibility("default")))  // one for all the library's files
#define TILES_FUNCTION static __attribute__((noinline, unused))

// A test sets `tiles_defect` to break the machine. A positive value is the errno with which Linux refuses.
enum { TILES_ILLEGAL = -1, TILES_WRONG_BF16 = -2, TILES_WRONG_LAST_ROW = -3, TILES_WRONG_INTEGERS = -4 };
TILES_SHARED int tiles_defect, tiles_permitted;
TILES_SHARED _Atomic long tiles_products;  // how many pairs of numbers have been multiplied

typedef float tile_floats __attribute__((vector_size(64)));
typedef uint32_t tile_words __attribute__((vector_size(64)));
typedef int32_t tile_ints __attribute__((vector_size(64)));

struct tile_config {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
};
TILES_SHARED _Thread_local struct tile_config tiles_config;
TILES_SHARED _Thread_local tile_words tiles_data[8][16];

TILES_FUNCTION void tiles_require(bool condition) {
    if (!condition || tiles_defect == TILES_ILLEGAL) raise(SIGILL);
}

TILES_FUNCTION long tiles_syscall(long number, long request, long feature) {
    errno = number != SYS_arch_prctl || request != 0x1023 || feature != 18 ? EINVAL : tiles_defect;
    tiles_permitted = errno <= 0;
    return tiles_permitted ? 0 : -1;
}
#define syscall tiles_syscall

TILES_SHARED void tiles_load_config(const void *from) {
    struct tile_config config;
    memcpy(&config, from, sizeof config);
    tiles_require(config.palette <= 1);
    if (!config.palette) config = (struct tile_config){0};
    for (int i = 0; i < 14; i++) tiles_require(!config.reserved[i]);
    for (int i = 0; i < 16; i++) {
        tiles_require(config.bytes[i] <= (i < 8 ? 64 : 0));
        tiles_require(config.rows[i] <= (i < 8 ? 16 : 0));
        tiles_require(!config.bytes[i] == !config.rows[i]);
    }
    tiles_config = config;
    memset(tiles_data, 0, sizeof tiles_data);
}

TILES_FUNCTION void tiles_use(int tile) {
    tiles_require(tiles_permitted && tile < 8 && tiles_config.rows[tile] &&
                  tiles_config.bytes[tile] % 4 == 0);
}

TILES_FUNCTION void tiles_zero(int tile) {
    tiles_use(tile);
    memset(tiles_data[tile], 0, sizeof tiles_data[tile]);
}

TILES_FUNCTION void tiles_load(int tile, const void *from, long stride) {
    tiles_zero(tile);
    for (int row = 0; row < tiles_config.rows[tile]; row++)
        memcpy(&tiles_data[tile][row], (const char *)from + row * stride, tiles_config.bytes[tile]);
}

TILES_FUNCTION void tiles_store(int tile, void *to, long stride) {
    tiles_use(tile);
    for (int row = 0; row < tiles_config.rows[tile]; row++)
        memcpy((char *)to + row * stride, &tiles_data[tile][row], tiles_config.bytes[tile]);
}

// Checks the registers of a product whose words each hold `per_word` numbers, and counts its multiplications.
TILES_FUNCTION void tiles_begin_product(int sums, int a, int b, int per_word) {
    const struct tile_config *c = &tiles_config;
    tiles_use(sums), tiles_use(a), tiles_use(b);
    tiles_require(sums != a && sums != b && a != b);
    tiles_require(c->rows[sums] == c->rows[a]);
    tiles_require(c->bytes[sums] == c->bytes[b]);
    tiles_require(c->bytes[a] / 4 == c->rows[b]);
    tiles_products += c->rows[a] * c->rows[b] * c->bytes[b] / 4 * per_word;
}

// Even and odd inputs are summed apart, from zero, and then the two are added to the register. Products of
// bf16 are exact in fp32, so this rounds as FMAs do. The instruction flushes denormals, as the pool's threads
// do.
TILES_SHARED void tiles_multiply_bf16(int sums, int a, int b) {
    tiles_begin_product(sums, a, b, 2);
    for (int row = 0; row < tiles_config.rows[a]; row++) {
        tile_floats even = {0}, odd = {0};
        for (int k = 0; k < tiles_config.rows[b]; k++) {
            tile_words x = (tile_words){0} + tiles_data[a][row][k], w = tiles_data[b][k];
            even += (tile_floats)(x << 16) * (tile_floats)(w << 16);
            odd += (tile_floats)(x & 0xffff0000) * (tile_floats)(w & 0xffff0000);
        }
        if (tiles_defect == TILES_WRONG_BF16) odd *= 1.001f;
        if (tiles_defect == TILES_WRONG_LAST_ROW && row == 15) odd *= 1.000001f;
        tiles_data[sums][row] = (tile_words)((tile_floats)tiles_data[sums][row] + (even + odd));
    }
}

// The bytes of `a` are signed, and those of `b` unsigned.
TILES_FUNCTION void tiles_multiply_bytes(int sums, int a, int b) {
    tiles_begin_product(sums, a, b, 4);
    for (int row = 0; row < tiles_config.rows[a]; row++) {
        tile_ints sum = (tile_ints)tiles_data[sums][row] + (tiles_defect == TILES_WRONG_INTEGERS);
        for (int k = 0; k < tiles_config.rows[b]; k++)
            for (int shift = 0; shift < 32; shift += 8)
                sum +=
                    (int8_t)(tiles_data[a][row][k] >> shift) * (tile_ints)(tiles_data[b][k] >> shift & 255);
        tiles_data[sums][row] = (tile_words)sum;
    }
}

#define _tile_loadconfig tiles_load_config
#define _tile_storeconfig(to) memcpy(to, &tiles_config, sizeof tiles_config)
#define _tile_zero tiles_zero
#define _tile_loadd tiles_load
#define _tile_stream_loadd tiles_load
#define _tile_stored tiles_store
#define _tile_dpbf16ps tiles_multiply_bf16
#define _tile_dpbsud tiles_multiply_bytes
