// How sparse attention reads the tokens that a row has chosen. It copies them, a key block at a time, into
// pages of its own, where they follow each other as a short sequence's tokens do. A token's index in that
// short sequence is its place. Latents need no such pages: latent_block.h gathers them by their places.
#pragma once

#include "key_block.h"

enum {
    COPY_PAGE = 16,  // the tokens in a page of the copy; a multiple of every LANES
    COPY_PAGES = KEY_BLOCK / COPY_PAGE,
};

static const int32_t COPY_TABLE[COPY_PAGES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The groups of tokens that each row attends to, beside the tokens after its last complete group.
struct choice {
    const int32_t *groups;  // [rows][top], ascending; NULL for dense attention
    long top, every;
};

// One row's chosen tokens, for one KV head.
struct chosen {
    const struct pages *pages;
    const int32_t *page_table, *groups;
    long kv_head, top, every;
    long open;    // the position of the first token after the row's last complete group
    long length;  // the number of places
};

// Returns the max tokens that a row attends to. A row at a lower position attends to all tokens so far.
INLINE long reach(const struct choice *c) { return c->groups ? (c->top + 1) * c->every - 1 : INT32_MAX; }

INLINE struct chosen chosen_by(const struct choice *c, const struct pages *p, const struct batch *batch,
                               long row, long kv_head) {
    long tokens = batch->positions[row] + 1;
    return (struct chosen){.pages = p,
                           .page_table = page_table_of(batch, row),
                           .groups = c->groups + row * c->top,
                           .kv_head = kv_head,
                           .top = c->top,
                           .every = c->every,
                           .open = tokens - tokens % c->every,
                           .length = c->top * c->every + tokens % c->every};
}

INLINE uint32_t position_of(const struct chosen *c, uint32_t place) {
    uint32_t every = c->every, group = place / every;
    return (group < c->top ? c->groups[group] * every : c->open) + place % every;
}

// Returns the layout of a copy at `scratch`, which takes `copy_bytes`.
INLINE struct pages pages_of_copy(struct pages p, char *scratch) {
    p.cache = scratch, p.page_size = COPY_PAGE, p.head_stride = 0;
    p.page_stride = 2 * COPY_PAGE * p.head_dim * p.item_bytes;
    return p;
}
INLINE long copy_bytes(const struct pages *p) { return COPY_PAGES * pages_of_copy(*p, NULL).page_stride; }

// Where a token lies: the keys of its page, and its index in that page.
struct spot {
    const char *keys;
    long token;
};

INLINE struct spot spot_of(const struct chosen *c, uint32_t place) {
    uint32_t page_size = c->pages->page_size, position = position_of(c, place);
    return (struct spot){keys_of(c->pages, c->page_table[position / page_size], c->kv_head),
                         position % page_size};
}

// Returns the values of a token and its neighbour, which lie in pairs.
INLINE const char *values_by(const struct pages *p, struct spot at) {
    return at.keys + (p->page_size + at.token / 2 * 2) * p->head_dim * p->item_bytes;
}

// Copies `bytes` from each row of a page's keys. With a constant `bytes`, a row is one move.
INLINE void copy_key_rows(const struct pages *p, char *to, const char *from, long bytes) {
    long rows = p->head_dim / 2, unit = 2 * p->item_bytes, stride = p->page_size * unit;
    for (long i = 0; i < rows; i++) memcpy(to + i * COPY_PAGE * unit, from + i * stride, bytes);
}

// Copies `count` neighbouring tokens of one page to the page of a copy whose keys are at `keys`.
INLINE void copy_run(const struct pages *p, char *keys, long token, struct spot from, long count) {
    long item = p->item_bytes, dim = p->head_dim, bytes = 2 * item * count;
    char *first = keys + 2 * item * token, *values = keys + COPY_PAGE * dim * item;
    if (bytes == 16)
        copy_key_rows(p, first, from.keys + 2 * item * from.token, 16);
    else if (bytes == 8)
        copy_key_rows(p, first, from.keys + 2 * item * from.token, 8);
    else
        copy_key_rows(p, first, from.keys + 2 * item * from.token, bytes);
    if (token % 2 == 0 && from.token % 2 == 0) {  // whole pairs; attention masks a last half that is too many
        memcpy(values + token * dim * item, values_by(p, from), round_up(count, 2) * dim * item);
        return;
    }
    for (long end = token + count; token < end; token++, from.token++) {
        char *to = values + (token / 2 * 2 * dim + token % 2) * item;
        const char *value = values_by(p, from) + from.token % 2 * item;
        for (long i = 0; i < dim; i++) memcpy(to + 2 * i * item, value + 2 * i * item, item);
    }
}

// Copies the key block at the place `start` to the pages of `copy`.
static void copy_chosen(const struct chosen *c, long start, const struct pages *copy) {
    const struct pages *p = c->pages;
    for (long place = start, count; place < least(block_end(start), c->length); place += count) {
        count = least(least(c->every - place % c->every, COPY_PAGE - place % COPY_PAGE), c->length - place);
        char *keys = keys_of(copy, (place - start) / COPY_PAGE, 0);
        copy_run(p, keys, place % COPY_PAGE, spot_of(c, place), count);
    }
}
