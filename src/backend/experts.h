/* The contract between the validation of routed experts (src/experts) and their kernels.
 *
 * As in backend.h, a backend sees only valid work, with any strides. A pair is one of a token's
 * choices: pair p is slot p % top_k of token p / top_k.
 */
#ifndef TMM_BACKEND_EXPERTS_H
#define TMM_BACKEND_EXPERTS_H

#include "backend/backend.h"

TMM_BEGIN_DECLS

/* The limit on a layer's n and k, so that kernels can count all their tiles with 32 bits. */
#define TMM_MAX_EXPERT_EXTENT (INT64_C(1) << 20)

/* Batch strides step over experts. n and k are at least 1. */
typedef struct tmm_stacked_layer {
    int64_t n, k;
    tmm_operand weight; /* [n, k]; absent when packed.format is not TMM_FORMAT_PLAIN. */
    tmm_weight packed;
    tmm_operand bias; /* [1, n] */
} tmm_stacked_layer;

/* tokens, top_k and experts are at least 1. */
typedef struct tmm_experts_problem {
    tmm_device device;
    int64_t tokens, top_k, experts;
    tmm_stacked_layer up, down;
    tmm_operand x, residual, out; /* [tokens, down.n] */
    tmm_operand ids, weights;     /* [tokens, top_k] */
    tmm_activation activation;
    float activation_constants[2]; /* With the defaults filled in. */
    tmm_gate gate;
    uint32_t flags;
    const char *tactic; /* Or NULL. */
    void *workspace, *stream;
} tmm_experts_problem;

/* tokens and top_k are at least 1, and the groups that compete hold at least top_k experts. */
typedef struct tmm_route_problem {
    tmm_device device;
    int64_t tokens;
    int32_t experts, top_k;
    int32_t groups, top_groups;
    tmm_score score;
    tmm_group_score group_score;
    float scale;
    uint32_t flags;
    tmm_operand logits;                   /* [tokens, experts] */
    tmm_operand correction, expert_scale; /* [1, experts] */
    tmm_operand chosen, ids, weights;     /* [tokens, top_k] */
    void *stream;
} tmm_route_problem;

typedef struct tmm_experts_backend {
    /* Reads only the problem's counts and extents, and never falls as tokens rise. */
    int64_t (*workspace_bytes)(const tmm_experts_problem *problem);
    tmm_status (*run)(const tmm_experts_problem *problem, const tmm_device_info *info,
                      tmm_error *err);
    tmm_status (*route)(const tmm_route_problem *problem, const tmm_device_info *info,
                        tmm_error *err);
} tmm_experts_backend;

const tmm_experts_backend *tmm_cpu_experts(void);
/* Defined only where TMM_WITH_CUDA is. */
const tmm_experts_backend *tmm_cuda_experts(void);

/* The operand from `row` on. An absent one stays absent. */
static inline tmm_operand tmm_from_row(tmm_operand operand, int64_t row) {
    const int64_t bytes = row * operand.row_stride * (int64_t)tmm_dtype_size(operand.dtype);
    if (bytes) operand.data = (char *)operand.data + bytes;
    return operand;
}

/* The part of a problem that starts at token `first` and has at most `most` tokens. */
static inline tmm_experts_problem tmm_some_tokens(const tmm_experts_problem *whole, int64_t first,
                                                  int64_t most) {
    tmm_experts_problem part = *whole;
    part.tokens = whole->tokens - first < most ? whole->tokens - first : most;
    part.x = tmm_from_row(part.x, first);
    part.residual = tmm_from_row(part.residual, first);
    part.out = tmm_from_row(part.out, first);
    part.ids = tmm_from_row(part.ids, first);
    part.weights = tmm_from_row(part.weights, first);
    return part;
}

TMM_END_DECLS

#endif
