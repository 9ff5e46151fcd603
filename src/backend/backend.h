/* The contract between validation (src/gemm, src/pack) and the kernels (src/cpu, src/cuda).
 *
 * A backend sees only valid work: dtypes agree, extents do not overflow, pointers are aligned to
 * their element, and the output overlaps neither itself nor an input, except an identical residual.
 * It must be right for every stride, zero and negative included.
 */
#ifndef TMM_BACKEND_H
#define TMM_BACKEND_H

#include <stdbool.h>

#include "thinmm/thinmm.h"

TMM_BEGIN_DECLS

/* The limit on each of m, n and k, so that kernels can index one dimension with 32 bits. */
#define TMM_MAX_EXTENT (INT64_C(1) << 30)

/* Element (b, i, j) is data[b * batch_stride + i * row_stride + j * column_stride]. */
typedef struct tmm_operand {
    void *data;
    tmm_dtype dtype; /* TMM_DTYPE_NONE marks an absent operand. */
    int64_t batch_stride, row_stride, column_stride;
} tmm_operand;

/* An RMS norm of x's rows, as in tmm_gemm_options. */
typedef struct tmm_norm {
    tmm_operand weight; /* [1, k]; absent for no norm. */
    float eps, offset;
} tmm_norm;

/* Rows of x, and the same rows of out, that one expert multiplies. */
typedef struct tmm_row_group {
    int32_t expert, first_row;
    int32_t rows; /* From 0 to the problem's m. */
    int32_t unused;
} tmm_row_group;

/* On a GPU, the batches of a problem may be groups that the kernel before has worked out. The
 * weight is then a stack, the bias's batch stride steps over experts, and that of x and out is 0.
 */
typedef struct tmm_row_groups {
    const tmm_row_group *table; /* [batch], in device memory, aligned to 16 bytes; or NULL. */
    int64_t experts, rows;      /* All that the weight and x have. */
    /* If set, row i is row listed_rows[i] of x. Those must be in aligned pieces of 16 bytes, and
     * from 0 to 4 GB apart. */
    const int32_t *listed_rows;
} tmm_row_groups;

/* batch, m and n are at least 1; k may be 0. */
typedef struct tmm_problem {
    tmm_device device;
    int64_t batch, m, n, k;
    tmm_operand x;        /* [m, k] */
    tmm_operand weight;   /* [n, k]; absent when packed.format is not TMM_FORMAT_PLAIN. */
    tmm_weight packed;    /* A single matrix, unless there are groups. */
    tmm_operand bias;     /* [1, n], the same for every batch. */
    tmm_operand residual; /* As out. */
    tmm_operand out;      /* [m, n], or [m, n / 2] with a gate. */
    tmm_activation activation;
    float activation_constants[2]; /* With the defaults filled in. */
    tmm_gate gate;
    tmm_norm norm;
    tmm_row_groups groups;
    void *workspace; /* tmm_backend.workspace_bytes of device memory, aligned to 16 bytes. */
    uint32_t flags;  /* Includes TMM_STATIC_WEIGHT for a packed weight. */
} tmm_problem;

/* The values to pack: one matrix, with n and k possibly 0. The front end takes a stack apart;
 * expert e is a weight of its own at data + e * (nbytes / experts), and that stride is a multiple
 * of 128.
 *
 * A 16-bit weight for a lossy format is to be quantised, and comes with no parts. The rule is in
 * the format's own file or, for those with groups, in format/rounding.h. */
typedef struct tmm_pack_source {
    tmm_operand weight; /* [n, k], or [n, ceil(k / 2)] bytes of 4-bit codes. */
    /* The parts, as in tmm_part. With groups, the scale has packed->scale_dtype. Without, it may
     * have any float dtype, and is kept as fp32. */
    tmm_operand scale;
    tmm_operand zero;      /* Or the offsets: packed->zero tells which. */
    tmm_operand row_scale; /* Absent for 1. A single value has a row stride of 0. */
    /* With TMM_HAS_GROUP_INDEX: in host memory, the k columns sorted by their group. Place p of
     * the packed weight holds column order[p], and belongs to group p / group_size. */
    const int32_t *order;
    bool replaces; /* Earlier values may be in use, and must stay if the new ones do not fit. */
    bool
        only_checks; /* For a format whose size varies: refuse what would not fit; write nothing. */
    bool more_follow; /* Another expert comes next, so there is no need to wait for the stream. */
    void *workspace;
    void *stream;
} tmm_pack_source;

/* An `out` of packed->dtype gets the codes or the 16-bit values, in their original columns. For a
 * lossy format, bf16, fp16 or fp32 gets the values: worked out in fp32, by one fused multiply-add
 * for an offset and as (code * scale) * row_scale for NVFP4, and then rounded. */
typedef struct tmm_unpack_target {
    tmm_operand out; /* [count, k], or [count, ceil(k / 2)] for 4-bit codes; a spare nibble is 0. */
    tmm_operand rows; /* [1, count], int32 or int64; absent for all n rows. Checked on the CPU. */
    int64_t count;    /* count and k are at least 1. */
    void *stream;
} tmm_unpack_target;

/* A tactic is an index into the backend's constant table. tactic_fits and choose_tactic are pure:
 * they read no tensor memory and need no device. */
typedef struct tmm_backend {
    int32_t (*device_count)(void);
    /* Cheap enough for every call. */
    tmm_status (*describe)(tmm_device_info *info, int32_t index, tmm_error *err);

    int32_t tactic_count;
    const char *(*tactic_name)(int32_t tactic);
    bool (*tactic_fits)(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info);
    /* Always finds one, and honours TMM_BATCH_INVARIANT. */
    int32_t (*choose_tactic)(const tmm_problem *problem, const tmm_device_info *info);
    int64_t (*workspace_bytes)(const tmm_problem *problem); /* The same for every tactic. */
    tmm_status (*multiply)(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info,
                           void *stream, tmm_error *err);

    /* The fewest bytes that hold this format, scaling, n and k: a smaller nbytes is refused. */
    int64_t (*packed_min_bytes)(const tmm_weight *packed);
    /* Sets nbytes, and may turn TMM_FORMAT_LOSSLESS (always bf16 here) into TMM_FORMAT_TILED. */
    tmm_status (*pack_plan)(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
    tmm_status (*pack)(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
    tmm_status (*unpack)(const tmm_weight *packed, const tmm_unpack_target *target, tmm_error *err);
    /* A part that the weight has, in that part's dtype. The group index is a column, [k, 1]. */
    tmm_status (*unpack_part)(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                              void *stream, tmm_error *err);
    /* Copies to the host and waits, so that the front end can check zero points and groups. */
    tmm_status (*read_bytes)(void *host, const void *memory, int64_t bytes, tmm_device device,
                             void *stream, tmm_error *err);
} tmm_backend;

const tmm_backend *tmm_cpu_backend(void);
/* Defined only where TMM_WITH_CUDA is. */
const tmm_backend *tmm_cuda_backend(void);

TMM_END_DECLS

#endif
