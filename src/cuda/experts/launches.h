/* The kernels of routed experts. Each function queues one on the current device. */
#ifndef TMM_CUDA_EXPERTS_LAUNCHES_H
#define TMM_CUDA_EXPERTS_LAUNCHES_H

#include "cuda/experts/plan.h"
#include "cuda/plan/schedule.h"
#include "cuda/runtime/runtime.h"

TMM_BEGIN_DECLS

/* Rows of 16-bit values, in whole and aligned pieces of 16 bytes. */
typedef struct tmm_rows {
    char *data;
    uint32_t row_bytes;
    bool by_pair; /* Or else by token. */
} tmm_rows;

/* Whether an operand's rows of k values are such rows. */
static inline bool tmm_has_whole_pieces(const tmm_operand *operand, int64_t k) {
    return operand->column_stride == 1 && (uintptr_t)operand->data % 16 == 0 && k % 8 == 0 &&
           operand->row_stride % 8 == 0 && operand->batch_stride % 8 == 0;
}

/* Each pair's sums in fp32, two columns side by side: c * step, and `distance` further on. */
typedef struct tmm_slot_sums {
    float *data;
    int32_t row_floats, step, distance;
    /* If set, each pair's row or -1, and the sums still lack their routing weight. */
    const int32_t *rows;
} tmm_slot_sums;

/* One layer of all the experts. Up fills `hidden`; down fills `sums`, unless it adds the slots. */
typedef struct tmm_streamed_layer {
    const tmm_stacked_layer *layer;
    tmm_cuda_layout layout;
    tmm_access access;
    tmm_stream_plan plan;
    tmm_rows x, hidden;
    tmm_slot_sums sums;
} tmm_streamed_layer;

tmm_status tmm_cuda_launch_stream(const tmm_experts_problem *problem,
                                  const tmm_streamed_layer *streamed, const tmm_device_info *info,
                                  tmm_error *err);

/* Copies a row of `k` values for each pair, and fills up its last piece with zeros. */
typedef struct tmm_gathering {
    tmm_operand source;
    bool source_by_pair, weighted;
    int32_t k;
    tmm_rows target;
    const int32_t *rows;  /* Each pair's row of the target, or -1; NULL for the pair's number. */
    const char *places;   /* For expert 0, each column's place in the target as int32; or NULL. */
    int64_t expert_bytes; /* From there to the next expert's. */
} tmm_gathering;

tmm_status tmm_cuda_launch_gather(const tmm_experts_problem *problem,
                                  const tmm_gathering *gathering, const tmm_device_info *info,
                                  tmm_error *err);

/* Gives each pair a row, so that an expert's are together, and lists them in groups. */
typedef struct tmm_sorting {
    int32_t *rows, *tokens; /* Each pair's row, and each row's token if that is wanted. */
    tmm_row_group *groups;  /* Those that are left over get no rows. */
    int32_t group_count, group_rows;
} tmm_sorting;

tmm_status tmm_cuda_launch_sort(const tmm_experts_problem *problem, const tmm_sorting *sorting,
                                const tmm_device_info *info, tmm_error *err);

/* Adds up each token's slots and its residual. */
tmm_status tmm_cuda_launch_combine(const tmm_experts_problem *problem, const tmm_slot_sums *sums,
                                   const tmm_device_info *info, tmm_error *err);

tmm_status tmm_cuda_launch_route(const tmm_route_problem *problem, const tmm_device_info *info,
                                 tmm_error *err);

static inline tmm_cuda_launch tmm_simple_launch(int64_t blocks, int32_t threads,
                                                int32_t shared_bytes, uint32_t flags,
                                                void *stream) {
    const tmm_cuda_launch launch = {
        NULL,         {(uint32_t)blocks, 1, 1}, {0, 0}, (uint32_t)threads,
        shared_bytes, !(flags & TMM_NO_PDL),    stream};
    return launch;
}

TMM_END_DECLS

#endif
