/* How many threads a call may use. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "cpu/common/numbers.h"
#include "cpu/threads/threads.h"
#include "error/fail.h"

static _Atomic int32_t chosen_count;
static _Atomic int32_t default_count; /* 0 until it is read. */

static int64_t allowed_processors(void) {
    /* Under OMP_PROC_BIND the runtime has pinned this thread, and alone knows the earlier mask. */
    const int32_t known_to_openmp = tmm_openmp_processors();
    if (known_to_openmp > 0) return known_to_openmp;
#ifdef __linux__
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
#endif
    return max64(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

static int32_t read_default(void) {
    const char *variable = getenv("OMP_NUM_THREADS");
    const int64_t asked = variable ? strtoll(variable, NULL, 10) : 0;
    if (asked > 0) return (int32_t)min64(asked, TMM_MAX_THREADS);
    return (int32_t)min64(allowed_processors(), tmm_quota_processors(""));
}

/* Worker processes often narrow their affinity just after the fork. */
static void forget_default(void) { default_count = 0; }

static void watch_forks(void) { (void)pthread_atfork(NULL, NULL, forget_default); }

int32_t tmm_thread_count(void) {
    int32_t count = chosen_count;
    if (count > 0) return count;
    count = default_count;
    if (count == 0) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        (void)pthread_once(&once, watch_forks);
        default_count = count = read_default();
    }
    /* libgomp ends and restarts threads whenever the team's size changes, so match its other user.
     */
    const int32_t openmp_count = tmm_openmp_threads();
    return openmp_count > 0 && openmp_count < count ? openmp_count : count;
}

tmm_status tmm_set_threads(int32_t count, tmm_error *err) {
    if (count < 0 || count > TMM_MAX_THREADS) {
        return TMM_FAIL(err, THREAD_COUNT, (int64_t)count, (int64_t)TMM_MAX_THREADS);
    }
    chosen_count = count;
    forget_default();
    return TMM_OK;
}
