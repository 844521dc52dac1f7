// Copies a list of byte ranges in one call, so that a pull takes the GIL once and not once a range.
#include <stdint.h>
#include <string.h>

typedef struct {
    const char *source;
    char *destination;
    size_t nbytes;
} Move;
__attribute__((visibility("default"))) const size_t sizeof_move = sizeof(Move);

#ifdef __x86_64__
#include <immintrin.h>

enum { LINE = 64, PAGE = 4096, WAYS = 4, RUN = 8 * LINE, STREAMING_BYTES = 4 << 20 };

__attribute__((target("avx2"))) static inline void stream_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from),
            high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

// Copies with non-temporal stores, which bypass the CPU's cache. memcpy uses them only for one huge range,
// never for many small ones. The hardware prefetcher stops at the end of each 4 KiB page, so up to WAYS pages
// are read side by side, RUN bytes at a time. With shorter runs, some AMD processors write three times
// slower.
__attribute__((target("avx2"))) static void stream(char *to, const char *from, size_t nbytes) {
    size_t at = -(uintptr_t)to % LINE;
    if (at > nbytes) at = nbytes;
    memcpy(to, from, at);
    while (nbytes - at >= PAGE) {
        size_t ways = (nbytes - at) / PAGE < WAYS ? (nbytes - at) / PAGE : WAYS;
        for (size_t line = at; line < at + PAGE; line += RUN)
            for (size_t run = line; run < line + ways * PAGE; run += PAGE)
                for (size_t i = run; i < run + RUN; i += LINE) {
                    __builtin_prefetch(from + i + RUN);
                    stream_line(to + i, from + i);
                }
        at += ways * PAGE;
    }
    memcpy(to + at, from + at, nbytes - at);
}
#endif

__attribute__((visibility("default"))) void copy_blocks(const Move *moves, size_t count) {
#ifdef __x86_64__
    size_t total = 0;
    for (size_t i = 0; i < count; i++) total += moves[i].nbytes;
    if (total >= STREAMING_BYTES && __builtin_cpu_supports("avx2")) {
        for (size_t i = 0; i < count; i++) stream(moves[i].destination, moves[i].source, moves[i].nbytes);
        _mm_sfence();
        return;
    }
#endif
    for (size_t i = 0; i < count; i++) memcpy(moves[i].destination, moves[i].source, moves[i].nbytes);
}
