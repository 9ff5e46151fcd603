/* The GPU's plan, on descriptions of GPUs that need not be present. */
#include <math.h>

#include "check.h"
#include "cuda/plan/cost.h"
#include "cuda/plan/plan.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define GPU(multiprocessors, level, kilobytes, megabytes)                                  \
    {                                                                                      \
        .cores = (multiprocessors), .capability = (level),                                 \
        .shared_bytes_per_block = (kilobytes)*1024,                                        \
        .shared_bytes_per_core = (kilobytes)*1024 + 1024, .cache_bytes = (megabytes) << 20 \
    }

static const tmm_device_info h100 = GPU(132, 90, 227, 50);
/* H100, a seventh of one, A100, RTX 3090, B200 and RTX 5090. */
static const tmm_device_info gpus[] = {GPU(132, 90, 227, 50),   GPU(16, 90, 227, 6),
                                       GPU(108, 80, 163, 40),   GPU(82, 86, 99, 6),
                                       GPU(148, 100, 227, 126), GPU(170, 120, 99, 96)};

typedef enum storage {
    ROWS,
    COLUMNS,
    SCATTERED,
    TILED,
    LOSSLESS,
    FP8,
    FP8_BLOCKS,
    STORAGES
} storage;

static tmm_problem problem(int64_t m, int64_t n, int64_t k, storage stored) {
    tmm_problem p = {.batch = 1, .m = m, .n = n, .k = k, .x = {NULL, TMM_BF16, 0, k, 1}};
    if (stored < TILED) {
        p.weight = (tmm_operand){NULL, TMM_BF16, 0, stored == COLUMNS ? 1 : 3 * k,
                                 stored == COLUMNS ? n
                                 : stored == ROWS  ? 1
                                                   : 3};
        return p;
    }
    p.packed = (tmm_weight){.n = n, .k = k, .format = TMM_FORMAT_FP8};
    if (stored < FP8) p.packed.format = stored == TILED ? TMM_FORMAT_TILED : TMM_FORMAT_LOSSLESS;
    if (stored >= FP8)
        p.packed.scaling = stored == FP8 ? TMM_SCALE_PER_CHANNEL : TMM_SCALE_PER_BLOCK;
    return p;
}

static tmm_cuda_schedule chosen(const tmm_problem *p, const tmm_device_info *gpu) {
    tmm_cuda_schedule s;
    CHECK(tmm_cuda_make_schedule(&s, tmm_cuda_choose_tactic(p, gpu), p, gpu));
    return s;
}

/* What the kernels take for granted. */
static void check_schedule(const tmm_cuda_schedule *s, const tmm_problem *p,
                           const tmm_device_info *gpu) {
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(p);
    CHECK(tmm_cuda_resident_blocks(s, &layout, p->m, gpu) >= 1);
    CHECK(isfinite(tmm_cuda_log_time(s, p, gpu)));
    CHECK(s->stages >= 1 && s->splits * s->sharers <= (gpu->capability >= TMM_HOPPER ? 8 : 1));
    CHECK(s->splits == 1 || s->splits <= layout.chunks);
    if (s->family == TMM_FAMILY_MMA) {
        CHECK(s->slices >= s->panels * s->tokens / TMM_GROUP && s->sharers == 1);
        CHECK(s->slices == 4 || s->slices == 8 || s->slices == 16);
        CHECK(s->panels <= 2 && s->tokens <= 16 * s->panels && s->stages <= TMM_MMA_MAX_STAGES);
        return;
    }
    const int wraps = s->stages < tmm_ceil_div(layout.chunks, s->splits);
    CHECK(gpu->capability == TMM_HOPPER && s->slices <= 4 && (s->sharers & (s->sharers - 1)) == 0);
    CHECK(!wraps || (s->stages % s->slices == 0 && s->stages >= 2 * s->slices));
    CHECK(s->tokens / s->sharers >= TMM_GROUP);
}

static void check_weight(int64_t n, int64_t k, storage stored, const tmm_device_info *gpu) {
    static const int64_t ms[] = {1, 9, 17, 33, 128, TMM_MAX_EXTENT};
    tmm_problem first = problem(1, n, k, stored);
    first.flags = TMM_BATCH_INVARIANT;
    const tmm_cuda_schedule order = chosen(&first, gpu);
    CHECK(tmm_cuda_tactic_fits(0, &first, gpu));
    for (size_t i = 0; i < 2 * COUNT(ms); i++) {
        tmm_problem p = problem(ms[i / 2], n, k, stored);
        if (i % 2) p.x.column_stride = 2, p.batch = 3;
        for (int32_t t = 0; t < TMM_CUDA_TACTIC_COUNT; t++) {
            tmm_cuda_schedule s;
            const bool fits = tmm_cuda_make_schedule(&s, t, &p, gpu);
            CHECK(fits == tmm_cuda_tactic_fits(t, &first, gpu));
            if (fits) check_schedule(&s, &p, gpu);
        }
        p.flags = TMM_BATCH_INVARIANT | (i % 3 ? TMM_STATIC_WEIGHT : 0);
        const tmm_cuda_schedule s = chosen(&p, gpu);
        CHECK(s.family == order.family && s.splits == order.splits && s.slices == order.slices);
    }
}

static void check_choices_make_sense(void) {
    const tmm_problem router = problem(1, 64, 8192, ROWS);
    const tmm_problem wide = problem(128, 32768, 4096, LOSSLESS);
    const tmm_problem transposed = problem(64, 8192, 8192, COLUMNS);
    tmm_problem head = problem(1, 200000, 2880, ROWS);
    head.flags = TMM_STATIC_WEIGHT;
    const tmm_cuda_schedule for_head = chosen(&head, &h100);
    /* A block for an eighth of so short a panel takes longer to start than to read it. */
    CHECK(for_head.panels > 1 || for_head.splits * for_head.slices < 64);
    CHECK(chosen(&router, &h100).splits >= 4);
    CHECK(chosen(&wide, &h100).family == TMM_FAMILY_WGMMA && chosen(&wide, &h100).tokens >= 64);
    CHECK(chosen(&transposed, &h100).family == TMM_FAMILY_WGMMA);
}

int main(void) {
    static const int64_t shapes[][2] = {
        {1, 0}, {1, 1}, {40, 200}, {2880, 2880}, {50257, 1001}, {TMM_MAX_EXTENT, TMM_MAX_EXTENT}};
    for (size_t g = 0; g < COUNT(gpus); g++) {
        for (size_t i = 0; i < COUNT(shapes); i++) {
            for (int stored = ROWS; stored < STORAGES; stored++) {
                check_weight(shapes[i][0], shapes[i][1], (storage)stored, &gpus[g]);
            }
        }
    }
    check_choices_make_sense();
    return 0;
}
