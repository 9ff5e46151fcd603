/* Routed experts: choosing a few of a layer's experts for each token, and running those.
 *
 * Tensors are borrowed and share one device. On CUDA the work is only queued and the host never
 * reads the ids, so one captured graph serves every routing. A refused call writes nothing.
 */
#ifndef THINMM_EXPERTS_H
#define THINMM_EXPERTS_H

#include "thinmm/gemm.h"

TMM_BEGIN_DECLS

#define TMM_MAX_EXPERTS 4096
#define TMM_MAX_TOP_K 256

/** One of the two layers of all the experts. Set either `plain` or `packed`. */
typedef struct tmm_expert_layer {
    const tmm_tensor *plain;  /* [experts, n, k] of x's dtype, with any strides. */
    const tmm_weight *packed; /* A stack, in any format. */
    const tmm_tensor *bias;   /* [experts, n], of x's dtype or fp32; or NULL. */
} tmm_expert_layer;

enum {
    /* The routing weight multiplies x instead of the expert's output, as in Llama-4. */
    TMM_WEIGHT_ON_INPUT = 1 << 16
};

/** Zero is every field's default, which is no activation and no gate. */
typedef struct tmm_experts_options {
    size_t struct_size; /* Later releases append fields. */
    tmm_activation activation;
    tmm_gate gate;
    float activation_constants[2]; /* See tmm_activation; 0 stands for the default. */
    const tmm_tensor *residual;    /* Shaped as out, of x's dtype or fp32; may be out itself. */
    uint32_t flags;                /* TMM_WEIGHT_ON_INPUT, TMM_BATCH_INVARIANT, TMM_NO_PDL */
    const char *tactic;            /* CUDA: forces a plan. Names are not stable between releases. */
    void *stream;                  /* CUDA: a cudaStream_t. */
    void *workspace;               /* CUDA: device memory, aligned to 16 bytes, of any contents. */
    int64_t workspace_bytes;       /* At least what tmm_experts_workspace gives. */
} tmm_experts_options;

/**
 * For each token, with e = ids[j]:
 *
 *     hidden = activation(x * transpose(gate_up[e]) + gate_up.bias[e])    rounded to x's dtype
 *     out    = residual + sum over j of weights[j] * (hidden * transpose(down[e]) + down.bias[e])
 *
 * x and out are [..., h]; gate_up is [experts, 2 * i, h], or [experts, i, h] without a gate; down
 * is [experts, h, i]. ids (int32 or int64) and weights (fp32 or x's dtype) are [..., top_k]. An id
 * outside the stack adds nothing, and one that is repeated counts each time. The sum is taken in
 * fp32, in the order of j, and rounded once to out's dtype: x's, or fp32.
 */
TMM_API TMM_NODISCARD tmm_status tmm_experts(const tmm_tensor *out, const tmm_tensor *x,
                                             const tmm_expert_layer *gate_up,
                                             const tmm_expert_layer *down, const tmm_tensor *ids,
                                             const tmm_tensor *weights,
                                             const tmm_experts_options *options, tmm_error *err);

/**
 * Checks the inputs of such a call, and gives the workspace that it needs: none on the CPU. The
 * size depends on the shapes alone, and what is enough for some tokens is enough for fewer.
 */
TMM_API TMM_NODISCARD tmm_status tmm_experts_workspace(
    int64_t *bytes, const tmm_tensor *x, const tmm_expert_layer *gate_up,
    const tmm_expert_layer *down, const tmm_tensor *ids, const tmm_tensor *weights,
    const tmm_experts_options *options, tmm_error *err);

/** How a router's logit becomes a score. */
typedef enum tmm_score {
    TMM_SCORE_SOFTMAX = 0, /* Over all experts. Renormalised, it is the softmax of those chosen. */
    TMM_SCORE_SIGMOID,
    TMM_SCORE_SQRT_SOFTPLUS
} tmm_score;

/** What a group of experts is ranked by. */
typedef enum tmm_group_score { TMM_GROUP_MAX = 0, TMM_GROUP_TOP2_SUM } tmm_group_score;

enum {
    /* Divide the chosen scores by their sum. */
    TMM_RENORMALIZE = 1 << 17
};

/** Zero is every field's default. The tensors of numbers are bf16, fp16 or fp32. */
typedef struct tmm_route_options {
    size_t struct_size; /* Later releases append fields. */
    tmm_score score;
    uint32_t flags;               /* TMM_RENORMALIZE, TMM_NO_PDL */
    const tmm_tensor *correction; /* [experts]: added to the scores for the choice alone. */
    /* Experts come in `groups` equal runs, and only the best `top_groups` of them compete. */
    int32_t groups, top_groups;
    tmm_group_score group_score;
    float scale;                    /* Multiplies the weights last; 0 stands for 1. */
    const tmm_tensor *expert_scale; /* [experts]: a further factor on each expert's weight. */
    /* Shaped as ids, int32 or int64: a choice made elsewhere, for which only weights are wanted.
     * An id that is no expert's becomes -1, with a weight of 0. */
    const tmm_tensor *chosen;
    void *stream; /* CUDA: a cudaStream_t. */
} tmm_route_options;

/**
 * Chooses each token's best experts from logits [..., experts], best first. ids (int32) and weights
 * (fp32) are [..., top_k]. Ties go to the lowest index and NaN ranks last, so the ids are always
 * valid and distinct. `options` may be NULL.
 */
TMM_API TMM_NODISCARD tmm_status tmm_route(const tmm_tensor *ids, const tmm_tensor *weights,
                                           const tmm_tensor *logits,
                                           const tmm_route_options *options, tmm_error *err);

TMM_END_DECLS

#endif
