/* The CPU back end on a small stack, and on a weight that is half rewritten. */
#define _GNU_SOURCE
#include <pthread.h>

#include "cpu_grouped_weight.h"
#include "format/format.h"

/* Wide enough for the loops that threads share. */
enum { N = 300, K = 1100, MOST_ROWS = 20 };

static tmm_weight any_weight(tmm_format format, const matrix *values) {
    if (format == TMM_FORMAT_FP8) return new_packed(format, values, NULL, TMM_SCALE_PER_CHANNEL);
    if (format < TMM_FORMAT_INT4) return new_packed(format, values, NULL, TMM_SCALE_NONE);
    tmm_weight form = any_form(format, N, K);
    if (has_integers(&form)) form.flags = TMM_HAS_GROUP_INDEX;
    grouped_weight grouped = new_grouped_weight(form);
    pack_grouped_weight(&grouped);
    const tmm_weight packed = grouped.packed;
    grouped.packed.data = NULL;
    release_grouped_weight(&grouped);
    return packed;
}

/* Multiplies by a plain weight or, if it has a format, by the packed one, and unpacks that. */
static void use_in_every_way(const matrix *plain, const tmm_weight *packed) {
    const matrix x = filled(new_matrix(TMM_BF16, 1, MOST_ROWS, K, DENSE), weight_like);
    const matrix out = new_matrix(TMM_F32, 1, N, K, DENSE);
    tmm_problem problem = problem_of(&out, &x, plain);
    if (packed->format) problem = with_packed(problem, packed);
    problem.norm = (tmm_norm){x.view, 1e-6F, 0.0F};
    problem.bias = x.view, problem.activation = TMM_GELU, problem.gate = TMM_GATE_HALVES;
    EACH_TACTIC {
        problem.m = 1, (void)run_tactic(tactic, &problem, 2);
        problem.m = MOST_ROWS, (void)(tactic > 0 && run_tactic(tactic, &problem, 1));
    }
    const tmm_unpack_target target = {.out = out.view, .count = N};
    const matrix codes = new_matrix(packed->format ? packed->dtype : TMM_U8, 1, N, K, DENSE);
    if (packed->format) {
        CHECK(tmm_cpu_backend()->unpack(packed, &(tmm_unpack_target){.out = codes.view, .count = N},
                                        NULL) == TMM_OK);
        CHECK(!packed->scaling || tmm_cpu_backend()->unpack(packed, &target, NULL) == TMM_OK);
    }
    release(&x), release(&out), release(&codes);
}

/* Returns where its stack starts. */
static void *use_every_format(void *unused) {
    (void)unused;
    const matrix values = filled(new_matrix(TMM_BF16, 1, N, K, TRANSPOSED), weight_like);
    for (int format = TMM_FORMAT_PLAIN; format < TMM_FORMAT_COUNT; format++) {
        const tmm_weight packed =
            format ? any_weight((tmm_format)format, &values) : (tmm_weight){0};
        use_in_every_way(&values, &packed);
        free(packed.data);
    }
    release(&values);
    return __builtin_frame_address(0);
}

/* Some systems allow no stack as small as 64 KB, so this sees how much of a large one was written.
 * Half of the 64 KB is left for the caller. */
static void test_a_call_fits_a_thread_with_a_small_stack(void) {
    enum { STACK_BYTES = 4 << 20, ALLOWED_BYTES = 32 << 10 };
    uint8_t *const stack = aligned_alloc(1 << 16, STACK_BYTES);
    CHECK(stack);
    memset(stack, POISON, STACK_BYTES);
    pthread_attr_t attributes;
    pthread_t thread;
    void *start = NULL;
    CHECK(pthread_attr_init(&attributes) == 0);
    CHECK(pthread_attr_setstack(&attributes, stack, STACK_BYTES) == 0);
    CHECK(pthread_create(&thread, &attributes, use_every_format, NULL) == 0);
    CHECK(pthread_join(thread, &start) == 0 && pthread_attr_destroy(&attributes) == 0);
    const uint8_t *deepest = stack;
    while (*deepest == POISON) deepest++;
    CHECK((uintptr_t)start - (uintptr_t)deepest <= ALLOWED_BYTES);
    free(stack);
}

/* No lock keeps another process from repacking a weight in shared memory. A read outside the weight
 * or x ends this test with a fault. */
static void test_any_bytes_in_a_weight_are_safe_to_read(void) {
    const matrix values = filled(new_matrix(TMM_BF16, 1, N, K, DENSE), weight_like);
    for (int format = TMM_FORMAT_LOSSLESS; format < TMM_FORMAT_COUNT; format++) {
        const tmm_weight packed = any_weight((tmm_format)format, &values);
        for (int64_t i = 0; i < packed.nbytes; i++) {
            /* Some words stay small, to make lists and columns that are nearly right. */
            ((uint8_t *)packed.data)[i] =
                (uint8_t)(i % 4 == 0 || random_below(4) == 0 ? random_below(256) : 0);
        }
        use_in_every_way(&values, &packed);
        free(packed.data);
    }
    release(&values);
}

int main(void) {
    test_a_call_fits_a_thread_with_a_small_stack();
    test_any_bytes_in_a_weight_are_safe_to_read();
    return 0;
}
