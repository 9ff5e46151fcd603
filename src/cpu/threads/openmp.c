/* Borrows the OpenMP runtime that the process has already loaded, as PyTorch does load one.
 *
 * A second pool would spin on the cores that the first one needs. Linking a runtime would not
 * prevent that, since wheels rename their copies, and would add a library that may be missing. So
 * the entry point is looked up by name: GCC's, LLVM's and Intel's runtimes all export it.
 */
#include "cpu/threads/threads.h"

#ifdef TMM_WITH_OPENMP
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/common/text_file.h"

typedef void parallel_function(tmm_task *task, void *argument, unsigned threads, unsigned flags);
typedef int count_function(void);

static parallel_function *_Atomic run_parallel; /* Set last. */
static count_function *_Atomic max_threads;
static count_function *_Atomic processors;

/* In a forked child, libgomp waits forever for threads that only the parent has. */
static atomic_bool maybe_forked;

/* The fork may have come before this library was loaded, so ask the kernel. */
static bool is_surely_not_forked(void) {
    enum { FIELDS_FROM_NAME_TO_FLAGS = 7, PF_FORKNOEXEC = 0x40 };
    char text[512];
    const char *field =
        tmm_read_text(text, sizeof text, "/proc/self/stat") ? strrchr(text, ')') : NULL;
    for (int i = 0; field && i < FIELDS_FROM_NAME_TO_FLAGS; i++) field = strchr(field + 1, ' ');
    const unsigned long flags = field ? strtoul(field, NULL, 10) : 0;
    return flags != 0 && !(flags & PF_FORKNOEXEC); /* Some sandboxes report no flags at all. */
}

static void look_for_runtime(void) {
    void *const entry = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    if (!entry) return;
    max_threads = (count_function *)dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    processors = (count_function *)dlsym(RTLD_DEFAULT, "omp_get_num_procs");
    if (max_threads && processors) run_parallel = (parallel_function *)entry;
}

static void note_fork(void) { maybe_forked = true; }

static void start(void) {
    maybe_forked = pthread_atfork(NULL, NULL, note_fork) != 0 || !is_surely_not_forked();
    look_for_runtime();
}

static bool is_usable(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, start);
    return !maybe_forked && run_parallel;
}

bool tmm_openmp_run(int32_t threads, tmm_task *task, void *argument) {
    /* The runtime may be loaded later, but a failed search costs microseconds. */
    enum { CALLS_PER_SEARCH = 32 };
    static atomic_uint calls;
    if (!is_usable() && !maybe_forked && calls++ % CALLS_PER_SEARCH == 0) look_for_runtime();
    if (!is_usable()) return false;
    run_parallel(task, argument, (unsigned)threads, 0);
    return true;
}

int32_t tmm_openmp_threads(void) { return is_usable() ? max_threads() : 0; }

int32_t tmm_openmp_processors(void) { return is_usable() ? processors() : 0; }

#else

bool tmm_openmp_run(int32_t threads, tmm_task *task, void *argument) {
    (void)threads, (void)task, (void)argument;
    return false;
}

int32_t tmm_openmp_threads(void) { return 0; }

int32_t tmm_openmp_processors(void) { return 0; }

#endif
