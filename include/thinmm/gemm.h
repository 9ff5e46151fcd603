/* Multiplication: out = residual + activation(x * transpose(weight) + bias).
 *
 * Inputs are bf16 or fp16, sums are fp32, and the result is rounded once, to out's dtype: that of
 * x, or fp32. Tensors are borrowed and share one device. On CUDA the work is only queued, so keep
 * their memory alive until the stream has finished it. A refused call leaves `out` untouched.
 *
 * Any number of threads may multiply at once, as long as no call writes what another reads or
 * writes. weight.h has the rules for packed weights, and tuning.h those for tuning tables.
 */
#ifndef THINMM_GEMM_H
#define THINMM_GEMM_H

#include "thinmm/pack.h"
#include "thinmm/tensor.h"

TMM_BEGIN_DECLS

typedef enum tmm_activation {
    TMM_ACTIVATION_NONE = 0,
    TMM_RELU,
    TMM_GELU,
    TMM_GELU_TANH,
    TMM_SILU,
    TMM_RELU2, /* max(v, 0) squared. */
    /* The rest need a gate. g is the gate's value, u its partner's, s the sigmoid, and the
     * letters after the formula are the activation_constants, with their defaults. */
    TMM_SWIGLU_OAI,   /* With g <= L and |u| <= L: g s(a g) (u + 1). L = 7, a = 1.702. */
    TMM_SWIGLU_CLAMP, /* With the same limits: g s(g) u. L = 10. */
    TMM_SITU          /* b tanh(g / b) s(g) c tanh(u / c). b = 4, c = 25. */
} tmm_activation;

typedef enum tmm_gate {
    TMM_GATE_NONE = 0,
    TMM_GATE_HALVES,     /* activation(first n / 2 columns) * (the others); out is n / 2 wide. */
    TMM_GATE_INTERLEAVED /* activation(even columns) * (odd columns); n is a multiple of 4. */
} tmm_gate;

enum {
    /* A promise that no work in flight writes the weight, so it may be read before that work ends.
     */
    TMM_STATIC_WEIGHT = 1,
    /* A row's bits depend neither on m, nor on its position, nor on the other rows. */
    TMM_BATCH_INVARIANT = 2,
    /* Do not overlap the start of the kernel with the end of the one before it. */
    TMM_NO_PDL = 4,
    /* A hint for the plan: the kernel before is thinmm's too, for a weight of another shape. */
    TMM_AFTER_ANOTHER_LAYER = 1 << 20
};

typedef struct tmm_tuning tmm_tuning;

/** What a call would do. Names live as long as the library. */
typedef struct tmm_plan {
    const char **fitting; /* In: NULL, or room for the names of the tactics that fit the call. */
    int32_t capacity;     /* In: how many names `fitting` can hold. */
    int32_t count;        /* How many tactics fit, which may be more than `capacity`. */
    const char *tactic;   /* The one that would run; NULL for an empty result, which needs none. */
    char key[96];         /* Names the call in a tuning table. */
} tmm_plan;

/** Zero is every field's default: `tmm_gemm_options options = {.struct_size = sizeof options};` */
typedef struct tmm_gemm_options {
    size_t struct_size;         /* Later releases append fields. */
    const tmm_tensor *bias;     /* [n], of x's dtype or fp32. */
    const tmm_tensor *residual; /* Shaped as out, of x's dtype or fp32; may be out itself. */
    tmm_activation activation;
    tmm_gate gate;
    uint32_t flags;           /* Any of the flags above. */
    const char *tactic;       /* Forces a kernel. Names are not stable between releases. */
    const tmm_tuning *tuning; /* Measured choices, used before the cost model's. */
    void *stream;             /* CUDA: a cudaStream_t. */
    tmm_plan *plan_only;      /* If set, the call is checked and described here, but not run. */
    float activation_constants[2]; /* See tmm_activation; 0 stands for the default. */
    /* [k], of x's dtype or fp32. x is first replaced by its RMS norm, rounded once to its dtype:
     * x / sqrt(mean(x^2) + norm_eps) * (norm + norm_offset). */
    const tmm_tensor *norm;
    float norm_eps, norm_offset;
    /* Device memory, aligned to 16 bytes, for a call with a norm or a group index on a GPU. */
    void *workspace;
    int64_t workspace_bytes;
    /* If set, the call is checked but not run, and this receives the workspace_bytes it needs. */
    int64_t *workspace_query;
} tmm_gemm_options;

/** x is [..., k], weight [n, k] and out [..., n]. `options` may be NULL. */
TMM_API TMM_NODISCARD tmm_status tmm_linear(const tmm_tensor *out, const tmm_tensor *x,
                                            const tmm_tensor *weight,
                                            const tmm_gemm_options *options, tmm_error *err);

/** As tmm_linear. TMM_STATIC_WEIGHT is implied, and a lossy format takes bf16 or fp16 x. */
TMM_API TMM_NODISCARD tmm_status tmm_linear_weight(const tmm_tensor *out, const tmm_tensor *x,
                                                   const tmm_weight *weight,
                                                   const tmm_gemm_options *options, tmm_error *err);

/** As tmm_linear_weight, for the older description in pack.h. */
TMM_API TMM_NODISCARD tmm_status tmm_linear_packed(const tmm_tensor *out, const tmm_tensor *x,
                                                   const tmm_packed *weight,
                                                   const tmm_gemm_options *options, tmm_error *err);

/** a is [..., m, k], b [..., k, n] and out [..., m, n]; leading dimensions broadcast. */
TMM_API TMM_NODISCARD tmm_status tmm_matmul(const tmm_tensor *out, const tmm_tensor *a,
                                            const tmm_tensor *b, const tmm_gemm_options *options,
                                            tmm_error *err);

TMM_END_DECLS

#endif
