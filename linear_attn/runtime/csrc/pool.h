// What a kernel sees of the thread pool. Each kernel is `void name(struct pool *, const struct name *)`,
// and Python packs that struct field by field.
#pragma once

#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))
// Each kernel states its struct's size, which `Runtime.bind` compares with what Python packs.
#define EXPORT_SIZE(name) EXPORT const size_t sizeof_##name = sizeof(struct name)

struct thread {
    void *scratch;  // aligned to a page
    long memo;      // the task's own note of what the scratch holds; -1 when a job starts
};

typedef void task(const void *job, long item, struct thread *thread);

struct pool {
    // Calls `task` once for each item, and returns when all are done. A thread mostly gets consecutive items,
    // so a task may prefetch for the next item. `run` is a function pointer so that no kernel library has to
    // link to the pool's library.
    void (*run)(struct pool *pool, task *task, const void *job, long items, size_t scratch_bytes);
    long threads;  // the number of threads, by which a kernel may size its items. No result may depend on it.
};
