// How attention prefetches the pages that it will read next.
//
// A burst of prefetches would wait for memory while nothing computes, so each pass of an inner loop
// prefetches as many bytes as it reads. The passes go round several pages: one head's share of
// a page is too short for the processor's own prefetcher to reach full speed in it.
#pragma once

#include "key_block.h"

enum {
    STREAMS = 8,             // the pages that are prefetched side by side
    RUN = 256 / PAIR_BYTES,  // the consecutive pieces that are taken from one of those pages
    MAX_PIECES = 8192,       // enough for a key block of heads of 512, with any PAIR_BYTES
    MAX_PASSES = CHUNK / 2,  // of an inner loop
};

// The pages to prefetch during one key block.
struct upcoming {
    const char *pages[KEY_BLOCK];  // in sparse attention over latents, each is a single entry
    long count, page_bytes;
};

// The addresses to prefetch, one for each pass of an inner loop. Each starts a piece of PAIR_BYTES.
struct ahead {
    const char **next, **end;  // MAX_PASSES addresses from `end` on are already in the CPU's cache
};

// Lists the pieces of the upcoming pages in `pieces` [MAX_PIECES + MAX_PASSES].
static struct ahead plan_ahead(const struct upcoming *u, const char **restrict pieces) {
    const char **to = pieces;
    for (long first = 0; first < u->count; first += STREAMS) {
        long streams = least(STREAMS, u->count - first);
        for (long at = 0; at < u->page_bytes && to - pieces <= MAX_PIECES - STREAMS * RUN;
             at += RUN * PAIR_BYTES)
            for (long i = 0; i < streams; i++) {
                UNROLL for (int j = 0; j < RUN; j++) *to++ = u->pages[first + i] + at + j * PAIR_BYTES;
            }
    }
    for (long i = 0; i < MAX_PASSES; i++) to[i] = (const char *)to;
    return (struct ahead){pieces, to};
}

// Returns the addresses for the next `passes` passes.
INLINE const char *const *take_ahead(struct ahead *ahead, long passes) {
    const char **taken = ahead->next;
    ahead->next += least(passes, ahead->end - taken);
    return taken;
}
