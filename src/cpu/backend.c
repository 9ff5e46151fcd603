/* The CPU backend's tactics. Each is batch-invariant, so that mode needs only a choice that ignores
 * m. */
#include <stdlib.h>

#include "cpu/formats/format.h"
#include "cpu/formats/pack.h"
#include "cpu/machine.h"
#include "cpu/reference.h"
#include "cpu/threads/threads.h"
#include "cpu/walks/multiply.h"
#include "error/fail.h"

typedef struct tactic_row {
    const char *name;
    const tmm_kernels *kernels; /* NULL for the reference loop. */
    tmm_level level;
    tmm_walk walk;
    tmm_dtype only_dtype; /* Of x; TMM_DTYPE_NONE for either. */
} tactic_row;

/* The best level last, and each level's row kernel first. */
static const tactic_row tactics[] = {
    {"reference", NULL, TMM_LEVEL_GENERIC, TMM_WALK_ROWS, TMM_DTYPE_NONE},
#if defined(__x86_64__)
    {"avx2_rows", &tmm_avx2_kernels, TMM_LEVEL_AVX2, TMM_WALK_ROWS, TMM_DTYPE_NONE},
    {"avx2_outer", &tmm_avx2_kernels, TMM_LEVEL_AVX2, TMM_WALK_OUTER, TMM_DTYPE_NONE},
    {"avx2_columns", &tmm_avx2_kernels, TMM_LEVEL_AVX2, TMM_WALK_COLUMNS, TMM_DTYPE_NONE},
    {"avx2_bands", &tmm_avx2_kernels, TMM_LEVEL_AVX2, TMM_WALK_BANDS, TMM_DTYPE_NONE},
    {"avx2_digits", &tmm_avx2_kernels, TMM_LEVEL_AVX2, TMM_WALK_DIGITS, TMM_DTYPE_NONE},
    {"avx512_rows", &tmm_avx512_kernels, TMM_LEVEL_AVX512, TMM_WALK_ROWS, TMM_DTYPE_NONE},
    {"avx512_columns", &tmm_avx512_kernels, TMM_LEVEL_AVX512, TMM_WALK_COLUMNS, TMM_DTYPE_NONE},
    {"avx512_bands", &tmm_avx512_kernels, TMM_LEVEL_AVX512, TMM_WALK_BANDS, TMM_DTYPE_NONE},
    {"avx512_digits", &tmm_avx512_kernels, TMM_LEVEL_AVX512, TMM_WALK_DIGITS, TMM_DTYPE_NONE},
    {"avx512_bf16_rows", &tmm_avx512_bf16_kernels, TMM_LEVEL_AVX512_BF16, TMM_WALK_ROWS, TMM_BF16},
    {"avx512_bf16_outer", &tmm_avx512_bf16_kernels, TMM_LEVEL_AVX512_BF16, TMM_WALK_OUTER,
     TMM_BF16},
    {"avx512_bf16_columns", &tmm_avx512_bf16_kernels, TMM_LEVEL_AVX512_BF16, TMM_WALK_COLUMNS,
     TMM_BF16},
    {"avx512_bf16_bands", &tmm_avx512_bf16_kernels, TMM_LEVEL_AVX512_BF16, TMM_WALK_BANDS,
     TMM_BF16},
    {"avx512_bf16_digits", &tmm_avx512_bf16_kernels, TMM_LEVEL_AVX512_BF16, TMM_WALK_DIGITS,
     TMM_BF16},
#elif defined(__aarch64__)
    {"neon_rows", &tmm_neon_kernels, TMM_LEVEL_NEON, TMM_WALK_ROWS, TMM_DTYPE_NONE},
    {"neon_columns", &tmm_neon_kernels, TMM_LEVEL_NEON, TMM_WALK_COLUMNS, TMM_DTYPE_NONE},
    {"neon_bands", &tmm_neon_kernels, TMM_LEVEL_NEON, TMM_WALK_BANDS, TMM_DTYPE_NONE},
#endif
};

#define TACTIC_COUNT ((int32_t)(sizeof tactics / sizeof tactics[0]))

static int32_t device_count(void) { return 1; }

static tmm_status describe(tmm_device_info *info, int32_t index, tmm_error *err) {
    TMM_TRY(tmm_describe_machine(info, err));
    info->device = (tmm_device){TMM_CPU, index};
    info->cores = tmm_thread_count();
    return TMM_OK;
}

static const char *tactic_name(int32_t tactic) { return tactics[tactic].name; }

static bool reads_weight(const tactic_row *row, const tmm_problem *problem) {
    if (!row->kernels) return true;
    if (row->walk == TMM_WALK_COLUMNS) return problem->packed.format == TMM_FORMAT_PLAIN;
    if (row->walk == TMM_WALK_DIGITS) return problem->packed.format == TMM_FORMAT_INT4;
    return (row->walk == TMM_WALK_BANDS) ==
           (cpu_format_of(&problem->packed)->encoding == TMM_AS_BANDS);
}

static bool tactic_fits(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info) {
    const tactic_row *const row = &tactics[tactic];
    return (int32_t)row->level <= info->capability &&
           (row->only_dtype == TMM_DTYPE_NONE || row->only_dtype == problem->x.dtype) &&
           reads_weight(row, problem);
}

static bool is_transposed(const tmm_problem *problem) {
    const tmm_operand *const weight = &problem->weight;
    return problem->packed.format == TMM_FORMAT_PLAIN && problem->n > TMM_TILE &&
           llabs(weight->row_stride) < llabs(weight->column_stride) && weight->column_stride != 1;
}

/* The outer kernel pays for interleaving x, and for the idle lanes of its last group. Without a dot
 * product it also stores the widened weight, which takes a second group to repay. */
static bool outer_is_faster(const tmm_problem *problem, const tmm_kernels *kernels) {
    const int64_t m = problem->m;
    const bool widens = kernels->term_bytes == sizeof(float);
    if (widens && (m <= TMM_OUTER_GROUP || problem->n <= 128)) return false;
    const bool fills_groups = m > 2 * TMM_OUTER_GROUP || 8 * m >= 7 * round_up(m, TMM_OUTER_GROUP);
    return fills_groups && problem->n >= 128;
}

/* The digit kernel shares no work between rows of x, and splitting x must be repaid. */
static bool digits_are_faster(const tmm_problem *problem, const tmm_kernels *kernels) {
    return problem->m <= (kernels->term_bytes == sizeof(float) ? 4 : 1) && problem->n >= 256;
}

static bool suits(const tactic_row *row, const tmm_problem *problem) {
    if (row->walk == TMM_WALK_ROWS || row->walk == TMM_WALK_BANDS) return true;
    if (is_transposed(problem)) return row->walk == TMM_WALK_COLUMNS;
    if (problem->flags & TMM_BATCH_INVARIANT) return false;
    if (row->walk == TMM_WALK_DIGITS) return digits_are_faster(problem, row->kernels);
    return row->walk == TMM_WALK_OUTER && outer_is_faster(problem, row->kernels);
}

/* The best level's kernel for such a problem, or else its row kernel. */
static int32_t choose_tactic(const tmm_problem *problem, const tmm_device_info *info) {
    int32_t tactic = TACTIC_COUNT - 1;
    while (!tactic_fits(tactic, problem, info) || !suits(&tactics[tactic], problem)) tactic--;
    return tactic;
}

/* With a single output, five rows of each tile would be idle, so x takes the weight's place. The
 * row kernel sums both operands alike, so the bits are the same. */
static tmm_problem with_operands_swapped(const tmm_problem *problem) {
    tmm_problem swapped = *problem;
    swapped.m = 1;
    swapped.n = problem->m;
    swapped.x = problem->weight;
    swapped.weight = problem->x;
    swapped.out.column_stride = problem->out.row_stride;
    swapped.residual.column_stride = problem->residual.row_stride;
    swapped.bias.column_stride = 0;
    return swapped;
}

static tmm_status multiply(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info,
                           void *stream, tmm_error *err) {
    (void)stream;
    const tactic_row *const row = &tactics[tactic];
    if (!row->kernels) {
        tmm_multiply_reference(problem, info->cores);
        return TMM_OK;
    }
    if (problem->n == 1 && problem->packed.format == TMM_FORMAT_PLAIN &&
        row->walk == TMM_WALK_ROWS && !problem->norm.weight.dtype) {
        const tmm_problem swapped = with_operands_swapped(problem);
        return tmm_multiply_panels(&swapped, row->kernels, row->walk, info->cores, err);
    }
    return tmm_multiply_panels(problem, row->kernels, row->walk, info->cores, err);
}

static int64_t workspace_bytes(const tmm_problem *problem) {
    (void)problem;
    return 0;
}

static tmm_status read_bytes(void *host, const void *memory, int64_t bytes, tmm_device device,
                             void *stream, tmm_error *err) {
    (void)device, (void)stream, (void)err;
    memcpy(host, memory, (size_t)bytes);
    return TMM_OK;
}

const tmm_backend *tmm_cpu_backend(void) {
    static const tmm_backend backend = {
        .device_count = device_count,
        .describe = describe,
        .tactic_count = TACTIC_COUNT,
        .tactic_name = tactic_name,
        .tactic_fits = tactic_fits,
        .choose_tactic = choose_tactic,
        .workspace_bytes = workspace_bytes,
        .multiply = multiply,
        .packed_min_bytes = tmm_cpu_packed_min_bytes,
        .pack_plan = tmm_cpu_pack_plan,
        .pack = tmm_cpu_pack,
        .unpack = tmm_cpu_unpack,
        .unpack_part = tmm_cpu_unpack_part,
        .read_bytes = read_bytes,
    };
    return &backend;
}
