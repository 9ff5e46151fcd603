/* The GPU's plan, on descriptions of GPUs that need not be present. */
#include <math.h>

#include "check.h"
#include "cuda/plan/cost.h"
#include "cuda/plan/plan.h"
#include "cuda/plan/rates.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define GPU(multiprocessors, level, kilobytes, megabytes, gigabytes_a_second)               \
    {                                                                                       \
        .cores = (multiprocessors), .capability = (level),                                  \
        .shared_bytes_per_block = (kilobytes)*1024,                                         \
        .shared_bytes_per_core = (kilobytes)*1024 + 1024, .cache_bytes = (megabytes) << 20, \
        .reserved = {                                                                       \
            [TMM_INFO_PEAK_BYTES_A_MICROSECOND] = (gigabytes_a_second)*INT64_C(1000)        \
        }                                                                                   \
    }

enum { H100, SEVENTH_OF_H100, A100, L4, RTX_4090, B200, RTX_5090 };
static const tmm_device_info gpus[] = {
    [H100] = GPU(132, 90, 227, 50, 3352),    [SEVENTH_OF_H100] = GPU(16, 90, 227, 6, 0),
    [A100] = GPU(108, 80, 163, 40, 2039),    [L4] = GPU(58, 89, 99, 48, 300),
    [RTX_4090] = GPU(128, 89, 99, 72, 1008), [B200] = GPU(148, 100, 227, 126, 8000),
    [RTX_5090] = GPU(170, 120, 99, 96, 1792)};

typedef enum storage {
    ROWS,
    COLUMNS,
    SCATTERED,
    TILED,
    LOSSLESS,
    FP8,
    FP8_BLOCKS,
    INT4,
    INT4_BY_32,
    INT8_AT_ITS_LARGEST,
    MXFP4,
    NVFP4,
    STORAGES
} storage;

#define IN_GROUPS(kind, size, scales) \
    .format = (kind), .scaling = TMM_SCALE_PER_GROUP, .group_size = (size), .scale_dtype = (scales)

static const tmm_weight packed[STORAGES] = {
    [TILED] = {.format = TMM_FORMAT_TILED},
    [LOSSLESS] = {.format = TMM_FORMAT_LOSSLESS},
    [FP8] = {.format = TMM_FORMAT_FP8, .scaling = TMM_SCALE_PER_CHANNEL},
    [FP8_BLOCKS] = {.format = TMM_FORMAT_FP8, .scaling = TMM_SCALE_PER_BLOCK},
    [INT4] = {IN_GROUPS(TMM_FORMAT_INT4, 128, TMM_BF16)},
    [INT4_BY_32] = {IN_GROUPS(TMM_FORMAT_INT4, 32, TMM_F16), .zero = TMM_ZERO_INTEGER},
    [INT8_AT_ITS_LARGEST] = {IN_GROUPS(TMM_FORMAT_INT8, 32, TMM_F32), .zero = TMM_ZERO_OFFSET},
    [MXFP4] = {IN_GROUPS(TMM_FORMAT_MXFP4, 32, TMM_F8_E8M0FNU)},
    [NVFP4] = {IN_GROUPS(TMM_FORMAT_NVFP4, 16, TMM_F8_E4M3FN)}};

static tmm_problem problem(int64_t m, int64_t n, int64_t k, storage stored) {
    tmm_problem p = {.batch = 1, .m = m, .n = n, .k = k, .x = {NULL, TMM_BF16, 0, k, 1}};
    if (stored < TILED) {
        p.weight = (tmm_operand){NULL, TMM_BF16, 0, stored == COLUMNS ? 1 : 3 * k,
                                 stored == COLUMNS ? n
                                 : stored == ROWS  ? 1
                                                   : 3};
        return p;
    }
    p.packed = packed[stored];
    p.packed.n = n, p.packed.k = k;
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
    if (s->family == TMM_FAMILY_WGMMA) {
        CHECK(gpu->capability == TMM_HOPPER && s->slices <= 4 &&
              (s->sharers & (s->sharers - 1)) == 0);
    } else {
        CHECK(s->sharers == 1 && (s->family == TMM_FAMILY_ASYNC || gpu->capability >= TMM_HOPPER));
    }
    CHECK(s->tokens <= tmm_most_tokens(s->family, layout.encoding));
    CHECK(tmm_cuda_block_layout(s, &layout, p->m).warps <= 32);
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
        /* Choosing is slow under the sanitizers, so the kinds of weight share the cases out. */
        if (i % 6 != (size_t)stored % 6) continue;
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
    const tmm_cuda_schedule for_head = chosen(&head, &gpus[H100]);
    /* A block for an eighth of so short a panel takes longer to start than to read it. */
    CHECK(for_head.panels > 1 || for_head.splits * for_head.slices < 64);
    CHECK(chosen(&router, &gpus[H100]).splits >= 4);
    CHECK(chosen(&wide, &gpus[H100]).family == TMM_FAMILY_WGMMA &&
          chosen(&wide, &gpus[H100]).tokens >= 64);
    CHECK(chosen(&transposed, &gpus[H100]).family == TMM_FAMILY_WGMMA);
}

/* Many tokens need the kernel that shares x across a block, in the form that each GPU has. */
static void check_each_gpu_gets_its_kernel(void) {
    for (size_t g = 0; g < COUNT(gpus); g++) {
        const tmm_problem p = problem(128, 16384, 4096, INT4);
        const int32_t capability = gpus[g].capability;
        const tmm_cuda_family family = chosen(&p, &gpus[g]).family;
        CHECK(family != TMM_FAMILY_MMA &&
              (family == TMM_FAMILY_WGMMA) == (capability == TMM_HOPPER));
    }
}

static void check_groups_get_instances_that_read_the_table(void) {
    static const tmm_row_group table[1];
    for (size_t g = 0; g < COUNT(gpus); g++) {
        for (int stored = ROWS; stored < STORAGES; stored++) {
            tmm_problem p = problem(3, 200, 64, (storage)stored);
            p.groups = (tmm_row_groups){table, 8, 24, NULL};
            const tmm_cuda_schedule s = chosen(&p, &gpus[g]);
            CHECK(s.tokens >= TMM_WIDE_TOKENS || !tmm_cuda_weight_is_aligned(&p));
        }
    }
}

static void check_listed_rows_get_the_producer_that_follows_the_list(void) {
    static const tmm_row_group table[1];
    static const int32_t list[1];
    for (int stored = ROWS; stored < STORAGES; stored++) {
        for (int64_t k = 8; k <= 8192; k *= 4) {
            tmm_problem p = problem(128, 200, k, (storage)stored);
            p.groups = (tmm_row_groups){table, 8, 1000, list};
            if (tmm_cuda_weight_access(&p) != TMM_ACCESS_ROWS) continue;
            const tmm_cuda_schedule s = chosen(&p, &gpus[H100]);
            CHECK(s.family == TMM_FAMILY_WGMMA && s.tokens >= TMM_WIDE_TOKENS && s.sharers == 1);
            const tmm_cuda_layout layout = tmm_cuda_weight_layout(&p);
            const tmm_block_layout block = tmm_cuda_block_layout(&s, &layout, p.m);
            CHECK(s.lists_x && block.mailboxes >= block.ring_barriers + 3 * 8 * s.stages);
        }
    }
}

static void check_a_norm_is_fused_for_few_tokens(void) {
    tmm_problem p = problem(1, 6144, 4096, INT4);
    p.norm.weight = p.x;
    p.flags = TMM_AFTER_ANOTHER_LAYER;
    CHECK(chosen(&p, &gpus[H100]).fuses_norm);
    p.flags = TMM_BATCH_INVARIANT;
    CHECK(!chosen(&p, &gpus[H100]).fuses_norm);
    p.flags = 0, p.m = 16;
    CHECK(!chosen(&p, &gpus[H100]).fuses_norm);
}

/* With few large clusters on offer, a narrow weight is split another way. */
static void check_the_drivers_clusters_count(void) {
    tmm_device_info cramped = gpus[H100];
    for (int32_t size = 3; size <= TMM_LARGEST_CLUSTER; size++)
        tmm_cuda_note_clusters(&cramped, size, 1);
    tmm_cuda_note_clusters(&cramped, 2, 66);
    CHECK(tmm_cuda_cluster_reach(&cramped, 2) == 132 && tmm_cuda_cluster_reach(&cramped, 8) == 8);
    tmm_problem p = problem(16, 1280, 8192, LOSSLESS);
    CHECK(chosen(&p, &gpus[H100]).splits > 2 && chosen(&p, &cramped).splits <= 2);
    p.flags = TMM_BATCH_INVARIANT;
    CHECK(chosen(&p, &gpus[H100]).splits == chosen(&p, &cramped).splits);
}

/* The codes and scales that were given, and at most 3% more. */
static void check_sizes(void) {
    static const int64_t group_sizes[] = {32, 64, 96, 128, 192, 384, 3072};
    for (size_t i = 0; i < 4 * COUNT(group_sizes); i++) {
        tmm_weight w = problem(1, 1024, 3072, INT4).packed;
        w.group_size = group_sizes[i / 4];
        w.scale_dtype = i % 2 ? TMM_F32 : TMM_BF16;
        w.zero = i / 2 % 2 ? TMM_ZERO_INTEGER : TMM_ZERO_FIXED;
        const int64_t entry = (i % 2 ? 4 : 2) + (w.zero == TMM_ZERO_INTEGER);
        const int64_t given = w.n * (w.k / 2 + w.k / w.group_size * entry);
        const int64_t bytes = tmm_cuda_packed_layout(&w, TMM_BF16).min_bytes;
        CHECK(bytes >= given && 100 * bytes <= 103 * given);
    }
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
    check_each_gpu_gets_its_kernel();
    check_groups_get_instances_that_read_the_table();
    check_listed_rows_get_the_producer_that_follows_the_list();
    check_a_norm_is_fused_for_few_tokens();
    check_the_drivers_clusters_count();
    check_sizes();
    return 0;
}
