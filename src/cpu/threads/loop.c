/* Threads claim shrinking ranges: long ones stream well, and short ones even out the finish. */
#include <stdatomic.h>

#include "cpu/common/numbers.h"
#include "cpu/threads/float_mode.h"
#include "cpu/threads/threads.h"

typedef struct loop {
    tmm_loop_body *body;
    void *context;
    int64_t count, grain;
    int32_t threads;
    tmm_float_mode mode; /* The caller's, so that no bit depends on which thread took an item. */
    _Atomic int64_t next;
    atomic_bool is_taken[TMM_MAX_THREADS];
} loop;

/* Keeps a thread's last number if it can, as that worker's memory is still in its core's cache.
 * Returns -1 if none is left. */
static int32_t take_worker_number(loop *shared) {
    static _Thread_local int32_t worker;
    for (int32_t tries = 0; tries < shared->threads; tries++, worker++) {
        worker %= shared->threads;
        if (!atomic_exchange(&shared->is_taken[worker], true)) return worker;
    }
    return -1;
}

/* Ranges come in rounds of one for each thread, so that threads of equal speed end together. A
 * round covers three quarters of what is left, or all of it if the rest would be too short. */
static int64_t range_length(const loop *shared, int64_t begin) {
    int64_t length = 0;
    for (int64_t covered = 0; covered <= begin; covered += length * shared->threads) {
        const int64_t each = ceil_div(shared->count - covered, shared->threads);
        length = each / 4 < shared->grain ? max64(each, shared->grain) : each - each / 4;
    }
    return length;
}

static void take_part(void *argument) {
    loop *const shared = argument;
    const int32_t worker = take_worker_number(shared);
    if (worker < 0) return;
    const tmm_float_mode own_mode = tmm_swap_float_mode(shared->mode);
    int64_t begin = shared->next;
    while (begin < shared->count) {
        const int64_t end = min64(begin + range_length(shared, begin), shared->count);
        if (atomic_compare_exchange_weak(&shared->next, &begin, end)) {
            shared->body(shared->context, begin, end, worker);
            begin = shared->next;
        }
    }
    (void)tmm_swap_float_mode(own_mode);
}

void tmm_parallel_for(int32_t threads, int64_t count, int64_t grain, tmm_loop_body *body,
                      void *context) {
    if (threads == 1 || count <= grain) {
        body(context, 0, count, 0);
        return;
    }
    loop shared = {body, context, count, grain, threads, tmm_get_float_mode(), 0, {false}};
    if (!tmm_openmp_run(threads, take_part, &shared)) tmm_pool_run(threads, take_part, &shared);
}
