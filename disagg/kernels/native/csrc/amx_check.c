// Asks Linux for AMX, and tries the products that use it. choice.py decides by the answer.
#define _GNU_SOURCE
#include "gemm.h"

#ifdef __AMX_BF16__
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };  // Linux's ARCH_REQ_XCOMP_PERM, and the state it grants
enum verdict { PASSED = 0, ILLEGAL = -1, INACCURATE = -2, BATCH_DEPENDENT = -3 };  // `_FAULTS` in choice.py

// The rows make two tiles, which each need both registers of operands and fill neither's last rows.
enum { ROWS = 49, INPUTS = 3 * CHUNK };

static _Alignas(CACHE_LINE) char scratch[1 << 16], weights[INPUTS * PANEL * sizeof(bf16)];
static float x[ROWS][INPUTS], together[ROWS][PANEL], alone[ROWS][PANEL];

static void run_here(struct pool *pool, task *task, const void *job, long items, size_t scratch_bytes) {
    struct thread thread = {.scratch = scratch, .memo = -1};
    if (scratch_bytes > sizeof scratch) __builtin_abort();
    for (long item = 0; item < items; item++) task(job, item, &thread);
}

// Returns the next of a fixed series of numbers between -1 and 1.
static float next_number(uint32_t *state) {
    *state = *state * 1664525 + 1013904223;
    return (int32_t)*state * 0x1p-31f;
}

// Fills `weights` with one panel, whose scales are all 1 if it has any.
static struct matrix make_matrix(enum kind kind, long group, uint32_t *state) {
    char *end = weights;
    if (kind == BF16) {
        for (long i = 0; i < INPUTS * PANEL; i++, end += sizeof(bf16))
            *(bf16 *)end = narrow(next_number(state));
    } else {
        for (long i = 0; i < PANEL; i++, end += sizeof(float)) *(float *)end = 1;
        for (long first = 0; first < INPUTS; first += group) {
            for (long i = 0; i < PANEL; i++, end += sizeof(int16_t)) *(int16_t *)end = 0x3c00;
            for (long i = 0; i < group * PANEL / (kind == INT4 ? 2 : 1); i++)
                *end++ = 127 * next_number(state);
        }
    }
    return (struct matrix){weights,      .inputs = INPUTS, .outputs = PANEL,
                           .kind = kind, .group = group,   .panel_bytes = end - weights};
}

// Multiplies all the rows into `together`, and each into `alone`. Returns whether they have the same bits.
static bool ignores_batch(struct matrix m) {
    struct pool pool = {.run = run_here, .threads = 1};
    gemm(&pool, &(struct gemm){m, ROWS, .x = {x[0], INPUTS}, .out = {together[0], PANEL}});
    for (long row = 0; row < ROWS; row++)
        gemm(&pool, &(struct gemm){m, 1, .x = {x[row], INPUTS}, .out = {alone[row], PANEL}});
    return !memcmp(together, alone, sizeof alone);
}

// Returns whether `together` is the product with bf16 `weights`, apart from the rounding of its sums.
static bool is_accurate(void) {
    for (long row = 0; row < ROWS; row++)
        for (long column = 0; column < PANEL; column++) {
            double sum = 0;
            for (long i = 0; i < INPUTS; i++)
                sum +=
                    widen(narrow(x[row][i])) * widen(((bf16 *)weights)[(i / 2 * PANEL + column) * 2 + i % 2]);
            if (!(fabs(together[row][column] - sum) < 1e-4)) return false;
        }
    return true;
}

static enum verdict try_products(void) {
    uint32_t state = 1;
    for (long row = 0; row < ROWS; row++)
        for (long i = 0; i < INPUTS; i++) x[row][i] = next_number(&state);
    if (!ignores_batch(make_matrix(BF16, CHUNK, &state))) return BATCH_DEPENDENT;
    if (!is_accurate()) return INACCURATE;
    if (!ignores_batch(make_matrix(FP8, CHUNK, &state))) return BATCH_DEPENDENT;
    // One row takes VNNI for integer weights, so these compare AMX with it, at both lengths of a run.
    if (!ignores_batch(make_matrix(INT8, 32, &state))) return INACCURATE;
    return ignores_batch(make_matrix(INT4, 16, &state)) ? PASSED : INACCURATE;
}

static sigjmp_buf escape;
static struct sigaction former;
static _Thread_local volatile bool is_trying;

static void on_illegal_instruction(int number) {
    if (is_trying) siglongjmp(escape, 1);
    sigaction(SIGILL, &former, NULL);  // another thread's instruction faults again, and meets its own handler
}

// Returns a verdict, or the errno with which Linux refused. The permission holds for all the process's
// threads and forks. Some hypervisors announce AMX and cannot run it, so an illegal instruction is caught.
// Only one thread may call this at a time.
EXPORT int amx_check(void) {
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) return errno;
    is_trying = true;
    sigaction(SIGILL, &(struct sigaction){.sa_handler = on_illegal_instruction}, &former);
    volatile enum verdict verdict = ILLEGAL;
    if (!sigsetjmp(escape, true)) verdict = try_products();
    sigaction(SIGILL, &former, NULL);
    is_trying = false;
    return verdict;
}
#endif
