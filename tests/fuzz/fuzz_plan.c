/* Every valid call, of any size and layout, gets a tactic that fits: on the CPU and on any GPU. */
#include <string.h>

#include "call.h"
#include "cuda/plan/plan.h"
#include "gemm/lower.h"

static int64_t any_extent(input *in) {
    return take(in, 2) ? take_number(in) : INT64_C(8) * take(in, 256) * (1 + take(in, 32)) + 8;
}

static tmm_device_info take_gpu(input *in) {
    /* Capability, and KiB of shared memory to a multiprocessor. */
    static const int32_t models[][2] = {{90, 228},  {80, 164},  {86, 100}, {89, 100},
                                        {100, 228}, {120, 100}, {75, 64}};
    const int32_t *model = models[take(in, sizeof models / sizeof models[0])];
    return (tmm_device_info){.device = {TMM_CUDA, 0},
                             .cores = 1 + take(in, 256),
                             .capability = model[0],
                             .shared_bytes_per_block = (model[1] - 1) << 10,
                             .shared_bytes_per_core = model[1] << 10,
                             .cache_bytes = (int64_t)(1 + take(in, 256)) << 20};
}

static void check_cpu_plan(arguments *a) {
    const char *fitting[32];
    tmm_plan plan = {.fitting = fitting, .capacity = 32};
    a->options.plan_only = &plan;
    a->options.struct_size = sizeof a->options;
    a->options.tactic = NULL;
    CHECK(call(a, NULL) == TMM_OK);
    bool listed = false;
    for (int32_t i = 0; i < plan.count; i++) listed |= strcmp(fitting[i], plan.tactic) == 0;
    CHECK(listed);
}

static void check_gpu_plan(const tmm_problem *problem, const tmm_device_info *gpu) {
    const int32_t chosen = tmm_cuda_choose_tactic(problem, gpu);
    CHECK(chosen >= 0 && chosen < TMM_CUDA_TACTIC_COUNT);
    if (gpu->capability < 80) return; /* It is planned for, and then refused at the launch. */
    CHECK(tmm_cuda_tactic_fits(chosen, problem, gpu));
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(problem);
    for (int32_t tactic = 0; tactic < TMM_CUDA_TACTIC_COUNT; tactic++) {
        tmm_cuda_schedule schedule;
        if (!tmm_cuda_make_schedule(&schedule, tactic, problem, gpu)) continue;
        CHECK(schedule.panels > 0 && schedule.tokens > 0 && schedule.splits > 0 &&
              schedule.stages > 0);
        CHECK(tmm_cuda_block_layout(&schedule, &layout, problem->m).shared_bytes <=
              gpu->shared_bytes_per_block);
        CHECK(gpu->capability == 90 || schedule.family != TMM_FAMILY_WGMMA);
        CHECK(gpu->capability >= 90 || schedule.splits == 1);
    }
}

static void check_one_row_sums_alike(const tmm_problem *problem, const tmm_device_info *gpu) {
    tmm_problem one = *problem;
    one.m = 1;
    tmm_cuda_schedule a, b;
    CHECK(tmm_cuda_make_schedule(&a, tmm_cuda_choose_tactic(problem, gpu), problem, gpu));
    CHECK(tmm_cuda_make_schedule(&b, tmm_cuda_choose_tactic(&one, gpu), &one, gpu));
    CHECK(a.family == b.family && a.splits == b.splits && a.slices == b.slices);
}

static bool has_elements(const tmm_tensor *tensor) {
    bool any = true;
    for (int32_t i = 0; i < tensor->ndim; i++) any &= tensor->shape[i] > 0;
    return any;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = open_input(data, size);
    const tmm_device_info gpu = take_gpu(&in);
    arguments a;
    take_arguments(&a, &in, any_extent);
    tmm_call checked = {.x = &a.x,
                        .weight = a.entry == LINEAR_PACKED ? NULL : &a.weight,
                        .packed = a.entry == LINEAR_PACKED ? &a.packed : NULL,
                        .is_matmul = a.entry == MATMUL,
                        .options = a.options};
    if (tmm_check_inputs(&checked, NULL) == TMM_OK &&
        tmm_check_out(&checked, &a.out, NULL) == TMM_OK && has_elements(&a.out)) {
        tmm_lowered lowered;
        tmm_lower(&lowered, &checked, &a.out);
        if (lowered.problem_count < 100) check_cpu_plan(&a);
        tmm_problem last = tmm_problem_at(&lowered, lowered.problem_count - 1);
        last.device = last.packed.device = gpu.device;
        check_gpu_plan(&last, &gpu);
        if (last.flags & TMM_BATCH_INVARIANT && gpu.capability >= 80) {
            check_one_row_sums_alike(&last, &gpu);
        }
    }
    close_input(&in);
    return 0;
}
