/* The CUDA backend: each entry makes the tensors' device current for the length of its work. */
#include "cuda/common/launch.h"
#include "cuda/formats/pack.h"
#include "cuda/plan/plan.h"
#include "cuda/runtime/on_device.h"

/* Whole 16-byte pieces, so that every kernel can read the rows. */
static int64_t prepared_row_length(const tmm_problem *problem) {
    const bool is_prepared =
        problem->norm.weight.dtype || problem->packed.flags & TMM_HAS_GROUP_INDEX;
    return is_prepared ? tmm_round_up(problem->k, 8) : 0;
}

static int64_t workspace_bytes(const tmm_problem *problem) {
    return problem->batch * problem->m * prepared_row_length(problem) * 2;
}

static tmm_status launch(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info,
                         void *stream, tmm_error *err) {
    tmm_cuda_schedule schedule;
    (void)tmm_cuda_make_schedule(&schedule, tactic, problem, info); /* The plan saw that it fits. */
    const int64_t length = prepared_row_length(problem);
    if (!length || schedule.fuses_norm)
        return tmm_cuda_launch_schedule(&schedule, problem, info, stream, err);

    tmm_problem prepared = *problem;
    prepared.x =
        (tmm_operand){problem->workspace, problem->x.dtype, problem->m * length, length, 1};
    prepared.norm = (tmm_norm){0};
    TMM_TRY(tmm_cuda_prepare_x(&prepared.x, problem, info, stream, err));
    (void)tmm_cuda_make_schedule(&schedule, tactic, &prepared, info);
    return tmm_cuda_launch_schedule(&schedule, &prepared, info, stream, err);
}

static tmm_status multiply(int32_t tactic, const tmm_problem *problem, const tmm_device_info *info,
                           void *stream, tmm_error *err) {
    RETURN_ON_DEVICE(problem->device.index, launch(tactic, problem, info, stream, err), err);
}

static int64_t packed_min_bytes(const tmm_weight *packed) {
    return tmm_cuda_packed_layout(packed, TMM_BF16).min_bytes;
}

static tmm_status pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    RETURN_ON_DEVICE(packed->device.index, tmm_cuda_pack_plan(packed, source, err), err);
}

static tmm_status pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err) {
    RETURN_ON_DEVICE(packed->device.index, tmm_cuda_pack(packed, source, err), err);
}

static tmm_status unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                         tmm_error *err) {
    RETURN_ON_DEVICE(packed->device.index, tmm_cuda_unpack(packed, target, err), err);
}

static tmm_status unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                              void *stream, tmm_error *err) {
    RETURN_ON_DEVICE(packed->device.index, tmm_cuda_unpack_part(packed, part, out, stream, err),
                     err);
}

static tmm_status read_bytes(void *host, const void *memory, int64_t bytes, tmm_device device,
                             void *stream, tmm_error *err) {
    RETURN_ON_DEVICE(device.index, tmm_cuda_read_bytes(host, memory, bytes, stream, err), err);
}

const tmm_backend *tmm_cuda_backend(void) {
    static const tmm_backend backend = {
        .device_count = tmm_cuda_device_count,
        .describe = tmm_cuda_describe,
        .tactic_count = TMM_CUDA_TACTIC_COUNT,
        .tactic_name = tmm_cuda_tactic_name,
        .tactic_fits = tmm_cuda_tactic_fits,
        .choose_tactic = tmm_cuda_choose_tactic,
        .workspace_bytes = workspace_bytes,
        .multiply = multiply,
        .packed_min_bytes = packed_min_bytes,
        .pack_plan = pack_plan,
        .pack = pack,
        .unpack = unpack,
        .unpack_part = unpack_part,
        .read_bytes = read_bytes,
    };
    return &backend;
}
