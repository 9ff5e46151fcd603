/* The private pool, the default thread count, and calls from several threads and after a fork. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cpu/threads/threads.h"
#include "cpu_fixture.h"

enum { THREADS = 4, ITEMS = 1000 };

typedef struct tally {
    atomic_int visits[ITEMS];
    atomic_int inside[THREADS];
    int64_t count, grain;
} tally;

static void count_visits(void *context, int64_t begin, int64_t end, int32_t worker) {
    tally *const seen = context;
    CHECK(worker >= 0 && worker < THREADS && seen->inside[worker]++ == 0);
    CHECK(end - begin >= seen->grain || end == seen->count);
    for (int64_t i = begin; i < end; i++) seen->visits[i]++;
    seen->inside[worker]--;
}

static void test_a_loop_visits_each_item_once(void) {
    for (int round = 0; round < 300; round++) {
        tally seen = {.count = 1 + random_below(ITEMS), .grain = PICK(1, 7, 100, ITEMS)};
        tmm_parallel_for((int32_t)PICK(1, 2, THREADS), seen.count, seen.grain, count_visits, &seen);
        for (int i = 0; i < ITEMS; i++) CHECK(seen.visits[i] == (i < seen.count));
    }
}

static void note_end(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    ((int64_t *)context)[begin] = end;
}

static void test_ranges_dealt_in_turn_give_each_thread_the_same(void) {
    for (int64_t each = 1; each <= ITEMS / THREADS; each++) {
        int64_t ends[ITEMS], dealt[THREADS] = {0};
        tmm_parallel_for(THREADS, each * THREADS, 1 + random_below(each), note_end, ends);
        for (int64_t begin = 0, turn = 0; begin < each * THREADS; begin = ends[begin], turn++)
            dealt[turn % THREADS] += ends[begin] - begin;
        for (int i = 0; i < THREADS; i++) CHECK(dealt[i] == each);
    }
}

/* Returns only once THREADS threads are inside together. */
static void meet(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)begin, (void)end, (void)worker;
    atomic_int *const arrived = context;
    ++*arrived;
    while (*arrived < THREADS) (void)sched_yield();
}

static void test_every_thread_takes_part(void) {
    for (int round = 0; round < 2; round++) {
        atomic_int arrived = 0;
        tmm_parallel_for(THREADS, THREADS, 1, meet, &arrived);
        CHECK(arrived == THREADS);
        (void)usleep(20000); /* The second round has to wake them. */
    }
}

typedef struct arithmetic {
    atomic_int arrived, rounding_up;
} arithmetic;

static void note_rounding(void *context, int64_t begin, int64_t end, int32_t worker) {
    arithmetic *const seen = context;
    meet(&seen->arrived, begin, end, worker);
    volatile float one = 1;
    seen->rounding_up += one + 0x1p-30F > one;
}

/* The first loop starts the threads, which would keep its mode. */
static void test_every_thread_follows_the_callers_floating_point_mode(void) {
    for (int round = 0; round < 3; round++) {
        const bool is_upward = round != 1;
        arithmetic seen = {0};
        CHECK(fesetround(is_upward ? FE_UPWARD : FE_TONEAREST) == 0);
        tmm_parallel_for(THREADS, THREADS, 1, note_rounding, &seen);
        CHECK(seen.rounding_up == (is_upward ? THREADS : 0));
    }
    CHECK(fesetround(FE_TONEAREST) == 0);
}

static void *multiply_repeatedly(void *seed) {
    random_state = (uintptr_t)seed;
    const matrix x = filled(new_matrix(TMM_BF16, 1, 3, 300, DENSE), weight_like);
    const matrix weight = filled(new_matrix(TMM_BF16, 1, 700, 300, DENSE), weight_like);
    const matrix expected = new_matrix(TMM_F32, 1, 3, 700, DENSE);
    const matrix out = new_matrix(TMM_F32, 1, 3, 700, DENSE);
    const tmm_problem alone = problem_of(&expected, &x, &weight);
    const tmm_problem shared = problem_of(&out, &x, &weight);
    const tmm_device_info info = cpu_info();
    const int32_t tactic = tmm_cpu_backend()->choose_tactic(&alone, &info);
    CHECK(run_tactic(tactic, &alone, 1));
    for (int round = 0; round < 10; round++) {
        memset(out.storage, POISON, (size_t)out.bytes);
        CHECK(run_tactic(tactic, &shared, THREADS) && same_bits(&out, &expected));
    }
    release(&x), release(&weight), release(&expected), release(&out);
    return NULL;
}

static void test_several_threads_may_call_at_once(void) {
    static char seeds[THREADS];
    pthread_t callers[THREADS];
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_create(&callers[i], NULL, multiply_repeatedly, &seeds[i]) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(callers[i], NULL) == 0);
}

static void in_a_child(void (*test)(void)) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        (void)alarm(120);
        test();
        _exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void fork_on_first_item(void *context, int64_t begin, int64_t end, int32_t worker) {
    (void)context, (void)end, (void)worker;
    if (begin == 0) in_a_child(test_every_thread_takes_part);
}

static void test_a_child_has_threads_even_if_forked_during_a_loop(void) {
    in_a_child(test_every_thread_takes_part);
    tmm_parallel_for(THREADS, THREADS, 1, fork_on_first_item, NULL);
}

static int32_t default_with(const char *variable) {
    CHECK((variable ? setenv("OMP_NUM_THREADS", variable, 1) : unsetenv("OMP_NUM_THREADS")) == 0);
    CHECK(tmm_set_threads(0, NULL) == TMM_OK);
    return cpu_info().cores;
}

static void test_the_setter_beats_the_variable_which_beats_the_machine(void) {
    const int32_t machine = default_with(NULL);
    CHECK(machine >= 1 && machine <= sysconf(_SC_NPROCESSORS_ONLN));
    CHECK(default_with("") == machine && default_with("0") == machine);
    CHECK(default_with("-3") == machine && default_with("many") == machine);
    CHECK(default_with("99999999999999999999") == TMM_MAX_THREADS);
    CHECK(default_with("37") == 37 && default_with(" 5,2") == 5);
    CHECK(tmm_set_threads(3, NULL) == TMM_OK && cpu_info().cores == 3);
    CHECK(tmm_set_threads(TMM_MAX_THREADS + 1, NULL) == TMM_E_THREAD_COUNT);
    CHECK(cpu_info().cores == 3 && default_with(NULL) == machine);
}

#ifdef __linux__
static void test_a_child_follows_its_own_affinity(void) {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    CHECK(sched_setaffinity(0, sizeof mask, &mask) == 0 && cpu_info().cores == 1);
}
#endif

int main(void) {
    (void)alarm(300); /* A lost wake-up shows as a hang. */
    test_the_setter_beats_the_variable_which_beats_the_machine();
#ifdef __linux__
    in_a_child(test_a_child_follows_its_own_affinity);
#endif
    test_every_thread_follows_the_callers_floating_point_mode();
    test_a_loop_visits_each_item_once();
    test_ranges_dealt_in_turn_give_each_thread_the_same();
    test_every_thread_takes_part();
    test_several_threads_may_call_at_once();
    /* qemu 7 aborts when the child of a threaded process starts a thread. */
    if (!getenv("TMM_TEST_UNDER_QEMU")) test_a_child_has_threads_even_if_forked_during_a_loop();
    return 0;
}
