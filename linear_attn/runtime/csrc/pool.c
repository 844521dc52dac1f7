// The thread pool, and which instruction sets this processor has.
//
// Each member (a thread) starts a job with an equal range of the job's items, and then takes items from the
// other members' ranges. So the caller, member 0, waits only for items that a helper has begun, however late
// a helper wakes.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

enum {
    MAX_THREADS = 128,
    HUGE_PAGE = 2 << 20,
    SPIN_NS = 300000,  // how long an idle helper spins: longer than Python takes between two kernels
};

struct member {
    _Alignas(128) _Atomic uint64_t range;  // unclaimed items: the end in the high half, the next in the low
    atomic_bool asleep;
    _Alignas(128) struct thread thread;
    size_t scratch_bytes;
    long job_number;
    struct team *team;
    sem_t wake;
    pthread_t id;
};

struct team {
    struct pool pool;
    task *task;  // a helper may read this field and the next three only while it holds an item
    const void *job;
    size_t scratch_bytes;
    long job_number;
    atomic_int size;
    atomic_bool stopping;
    int started;  // how many members have a thread
    int cores[MAX_THREADS];
    _Alignas(128) atomic_long unfinished;
    struct member members[MAX_THREADS];
};

#ifdef __x86_64__
// Decayed state becomes denormal, which x86 computes a hundred times slower.
enum { FLUSH_DENORMALS = 0x9fc0 };
static unsigned swap_float_mode(unsigned mode) {
    unsigned old = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return old;
}
#else
enum { FLUSH_DENORMALS };
static unsigned swap_float_mode(unsigned mode) { return mode; }
#endif

static long nanoseconds(clockid_t clock) {
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static bool is_empty(uint64_t range) { return (uint32_t)range == range >> 32; }

// Takes the next item of `owner`'s range, or returns -1 if the range is empty.
static long claim(struct member *owner) {
    uint64_t range = owner->range;
    while (!is_empty(range))
        if (atomic_compare_exchange_weak(&owner->range, &range, range + 1)) return (uint32_t)range;
    return -1;
}

static void run_item(struct team *team, struct member *self, long item) {
    if (self->job_number != team->job_number) {
        self->job_number = team->job_number;
        self->thread.memo = -1;
    }
    if (self->scratch_bytes < team->scratch_bytes) {
        free(self->thread.scratch);
        self->scratch_bytes = (team->scratch_bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
        if (!(self->thread.scratch = aligned_alloc(HUGE_PAGE, self->scratch_bytes))) {
            perror("native kernels");
            abort();
        }
        madvise(self->thread.scratch, self->scratch_bytes, MADV_HUGEPAGE);
    }
    team->task(team->job, item, &self->thread);
}

static void work(struct team *team, struct member *self) {
    for (int i = 0, size = team->size; i < size; i++) {
        struct member *owner = &team->members[(self - team->members + i) % size];
        long done = 0;
        for (long item; (item = claim(owner)) >= 0; done++) run_item(team, self, item);
        if (done) team->unfinished -= done;
    }
}

static void *help(void *member) {
    struct member *self = member;
    swap_float_mode(FLUSH_DENORMALS);
    for (long idle_since = 0; !self->team->stopping;) {
        if (!is_empty(self->range)) {
            work(self->team, self);
        } else if (nanoseconds(CLOCK_MONOTONIC) - idle_since < SPIN_NS) {
            sched_yield();  // the best moment for another process to run here: this thread holds no item
            continue;
        } else {
            self->asleep = true;
            if (is_empty(self->range)) sem_wait(&self->wake);
            self->asleep = false;
        }
        idle_since = nanoseconds(CLOCK_MONOTONIC);
    }
    return NULL;
}

static void pin(struct team *team, int member, int core) {
    if (team->cores[member] == core) return;
    team->cores[member] = core;
    if (member == 0) return;  // the caller is never pinned, since its children would inherit the affinity
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(core, &set);
    pthread_setaffinity_np(team->members[member].id, sizeof set, &set);
}

// If the caller is on a helper's core, that helper takes the core that was meant for the caller.
static void make_room(struct team *team) {
    int here = sched_getcpu();
    for (int i = 1; i < team->size && here != team->cores[0]; i++)
        if (team->cores[i] == here) {
            pin(team, i, team->cores[0]);
            pin(team, 0, here);
        }
}

static void share(struct team *team, long items, long size) {
    make_room(team);
    team->unfinished = items;
    for (long i = 0; i < size; i++) {
        struct member *member = &team->members[i];
        member->range = (uint64_t)(items * (i + 1) / size) << 32 | items * i / size;
        if (member->asleep && atomic_exchange(&member->asleep, false)) sem_post(&member->wake);
    }
    work(team, team->members);
    while (team->unfinished) {
    }
}

static void run(struct pool *pool, task *task, const void *job, long items, size_t scratch_bytes) {
    struct team *team = (struct team *)pool;
    team->task = task;
    team->job = job;
    team->scratch_bytes = scratch_bytes;
    team->job_number++;
    unsigned mode = swap_float_mode(FLUSH_DENORMALS);
    long size = items < team->size ? items : team->size;
    if (size > 1)
        share(team, items, size);
    else
        for (long item = 0; item < items; item++) run_item(team, team->members, item);
    swap_float_mode(mode);
}

EXPORT struct team *pool_create(void) {
    struct team *team = aligned_alloc(_Alignof(struct team), sizeof *team);
    if (!team) return NULL;
    memset(team, 0, sizeof *team);
    memset(team->cores, -1, sizeof team->cores);
    team->pool.run = run;
    team->pool.threads = team->size = team->started = 1;
    return team;
}

// Sizes the pool to `count` members, and pins each helper to its core. If a thread cannot be started, the
// pool stays smaller.
EXPORT void pool_use_cores(struct team *team, const int *cores, int count) {
    for (; team->started < count && team->started < MAX_THREADS; team->started++) {
        struct member *member = &team->members[team->started];
        member->team = team;
        sem_init(&member->wake, 0, 0);
        if (pthread_create(&member->id, NULL, help, member)) break;
        pthread_setname_np(member->id, "kernel-helper");
    }
    team->pool.threads = team->size = count < team->started ? count : team->started;
    for (int i = 0; i < team->size; i++) pin(team, i, cores[i]);
}

struct call {
    void (*kernel)(struct pool *, const void *);
    const void *fields;
};

EXPORT void pool_replay(struct pool *pool, const struct call *calls, long count) {
    for (long i = 0; i < count; i++) calls[i].kernel(pool, calls[i].fields);
}

EXPORT void pool_destroy(struct team *team) {
    team->stopping = true;
    for (int i = 1; i < team->started; i++) {
        sem_post(&team->members[i].wake);
        pthread_join(team->members[i].id, NULL);
    }
    for (int i = 0; i < team->started; i++) free(team->members[i].thread.scratch);
    free(team);
}

#ifdef __x86_64__
// Returns whether the processor has AMX for bf16 and int8. Compilers before GCC 11 cannot ask by name.
static bool has_amx(void) {
    const unsigned wanted = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & wanted) == wanted;
}
#endif

// Returns how many of portable, avx2, avx512, avx512_vnni, avx512_bf16 and amx_bf16, in that order, the
// processor has. A kernel that uses AMX also needs Linux's permission.
EXPORT int instruction_sets(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return 2;
    if (!__builtin_cpu_supports("avx512vnni")) return 3;
    return !__builtin_cpu_supports("avx512bf16") ? 4 : has_amx() ? 6 : 5;
#else
    return 1;
#endif
}

// Returns whether bf16 dot products are slower than fp32 FMAs. Intel's cores start one vdpbf16ps in the time
// of four FMAs, which do twice its work.
EXPORT int bf16_is_slow(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("intel");
#else
    return 0;
#endif
}
