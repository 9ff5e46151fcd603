/* What lies between the multiplications of a one-token decode step, and the whole step.
 *
 * Tensors are borrowed, share one device, and are contiguous in their last dimension. Arithmetic is
 * in fp32. On CUDA the work is only queued. Zero is the default of every field, and a refused call
 * writes nothing.
 */
#ifndef THINMM_DECODER_H
#define THINMM_DECODER_H

#include "thinmm/experts.h"

TMM_BEGIN_DECLS

#define TMM_MAX_HEAD_DIM 256
#define TMM_MAX_SEQUENCES 65535

/** An RMS norm: x / sqrt(mean(x^2) + eps) * (weight + offset). */
typedef struct tmm_rms {
    const tmm_tensor *weight; /* A vector, of x's dtype or fp32; NULL for no norm. */
    float eps, offset;
} tmm_rms;

/** A linear layer or an embedding: as an expert layer, without the leading dimension. */
typedef tmm_expert_layer tmm_projection;

typedef struct tmm_rescale_options {
    size_t struct_size; /* Later releases append fields, here and below. */
    tmm_rms norm;
    float scale;                /* 0 stands for 1. */
    float cap;                  /* 0 for none; else v becomes cap * tanh(v / cap). */
    const tmm_tensor *factors;  /* As out; may be out itself. */
    const tmm_tensor *residual; /* As out; may be out itself. */
    uint32_t flags;             /* TMM_NO_PDL */
    void *stream;
} tmm_rescale_options;

/**
 * out = residual + factors * capped(scale * norm(x)), rounded once. x and out are [rows, width], in
 * bf16, fp16 or fp32, and may be the same.
 */
TMM_API TMM_NODISCARD tmm_status tmm_rescale(const tmm_tensor *out, const tmm_tensor *x,
                                             const tmm_rescale_options *options, tmm_error *err);

/**
 * out[i] = scale * table[tokens[i]], for int64 tokens; a scale of 0 stands for 1. A token outside
 * the table is refused on the CPU, and gives NaN on CUDA. It starts after all earlier work ends.
 */
TMM_API TMM_NODISCARD tmm_status tmm_embed(const tmm_tensor *out, const tmm_projection *table,
                                           const tmm_tensor *tokens, float scale, void *stream,
                                           tmm_error *err);

/** How a layer attends. Queries and the new key are normed first, and then rotated. */
typedef struct tmm_attention {
    size_t struct_size;
    tmm_rms q_norm, k_norm;        /* Over one head; in a step, also over all heads at once. */
    const tmm_tensor *frequencies; /* fp32 [r / 2], to rotate a head's first r values; or NULL. */
    float rotary_scale;            /* Multiplies cos and sin; 0 stands for 1. */
    int32_t adjacent_pairs;        /* Nonzero: 2i turns with 2i + 1, not i with i + r / 2. */
    float scale;                   /* Of the scores; 0 stands for 1 / sqrt(head_dim). */
    float cap;                     /* Of the scaled scores, as in tmm_rescale_options. */
    int64_t window;                /* Tokens seen, the new one included; 0 for all. */
    const tmm_tensor *sinks;       /* [heads]: one more score for each head, with no value. */
} tmm_attention;

/** Where each sequence of a batch stands. All are int64 [batch], and are read on the device. */
typedef struct tmm_sequences {
    const tmm_tensor *lengths;   /* Tokens before the new one, padding included. */
    const tmm_tensor *starts;    /* Tokens of left padding; NULL for none. */
    const tmm_tensor *positions; /* Of the new token, for rotation; NULL for lengths - starts. */
} tmm_sequences;

/**
 * One layer's cache. Keys and values are each a contiguous [batch, kv_heads, capacity, head_dim],
 * aligned to 16 bytes. It is a ring: token t lies at t % capacity, so that at most `capacity`
 * tokens are seen, and a sliding window needs no more room than its width.
 */
typedef struct tmm_cache {
    const tmm_tensor *keys, *values;
} tmm_cache;

enum {
    /* A promise that work in flight writes nothing that the call reads but q, k and v, so that past
     * keys and values may be loaded before that work ends. */
    TMM_STATIC_CACHE = 1 << 18,
    /* A promise that only tmm_attend has written the workspace since it was zeroed. Without it, a
     * call that needs one clears it first, and so cannot start early. */
    TMM_CLEAN_WORKSPACE = 1 << 19
};

typedef struct tmm_attend_options {
    size_t struct_size;
    tmm_sequences sequences;
    tmm_cache cache;
    uint32_t flags; /* TMM_STATIC_CACHE, TMM_CLEAN_WORKSPACE, TMM_NO_PDL */
    void *stream;
    void *workspace; /* Memory of the device, aligned to 16 bytes. */
    int64_t workspace_bytes;
} tmm_attend_options;

/**
 * Norms and rotates each sequence's new query and key, rounds them to their dtype, stores the key
 * and the value in the cache, and attends. q and out are [batch, heads, head_dim], k and v [batch,
 * kv_heads, head_dim], in bf16 or fp16 and with a sequence's heads side by side. head_dim is a
 * multiple of 8. `attention` may be NULL.
 */
TMM_API TMM_NODISCARD tmm_status tmm_attend(const tmm_tensor *out, const tmm_tensor *q,
                                            const tmm_tensor *k, const tmm_tensor *v,
                                            const tmm_attention *attention,
                                            const tmm_attend_options *options, tmm_error *err);

/** The workspace of such a call, however long its cache. */
TMM_API TMM_NODISCARD tmm_status tmm_attend_workspace(int64_t *bytes, const tmm_tensor *q,
                                                      const tmm_tensor *k, tmm_error *err);

/**
 * With every part optional that a model lacks:
 *
 *     x += residual_scale * attention_out_norm(output(attend(qkv(attention_norm(x)))))
 *     x += residual_scale * mlp_out_norm(mlp(mlp_norm(x)) + experts(mlp_norm(x)))
 */
typedef struct tmm_layer {
    size_t struct_size;
    tmm_rms attention_norm, attention_out_norm, mlp_norm, mlp_out_norm;
    float residual_scale; /* 0 stands for 1. */

    int32_t heads, kv_heads, head_dim;
    tmm_projection qkv[3]; /* q, k and v, or all their rows in the first. */
    const tmm_attention *attention;
    tmm_projection output;

    tmm_projection gate_up[2]; /* gate and up, or all their rows in the first. */
    tmm_activation activation;
    tmm_projection down;

    int32_t top_k; /* 0 for no experts. */
    tmm_projection router;
    const tmm_route_options *routing;
    tmm_expert_layer experts_gate_up, experts_down;
    const tmm_experts_options *experts; /* The step sets its residual, stream and workspace. */
} tmm_layer;

/** logits = capped(logit_scale * head(norm(layers(embedding_scale * embedding[token])))) */
typedef struct tmm_decoder {
    size_t struct_size;
    tmm_projection embedding; /* Without it, the step starts from the buffers' `hidden`. */
    float embedding_scale;
    const tmm_layer *const *layers;
    int32_t layer_count;
    tmm_rms norm;
    tmm_projection head; /* Without it, the step ends with `hidden`. */
    float logit_scale, logit_cap;
    const tmm_tuning *tuning;
} tmm_decoder;

/** What a step reads and writes. Only the contents change from one run to the next. */
typedef struct tmm_step_buffers {
    size_t struct_size;
    const tmm_tensor *tokens; /* int64 [batch] */
    const tmm_tensor *hidden; /* [batch, hidden size], in bf16 or fp16. */
    const tmm_tensor *logits; /* [batch, vocabulary], in hidden's dtype or fp32. */
    tmm_sequences sequences;  /* The caller advances them. */
    void *workspace;          /* Memory of the device, aligned to 16 bytes; 256 is faster. */
    int64_t workspace_bytes;
} tmm_step_buffers;

/** One thread at a time may use a step. Steps with buffers of their own may share a decoder. */
typedef struct tmm_step tmm_step;

/** Checks all but the workspace, and gives its size. */
TMM_API TMM_NODISCARD tmm_status tmm_step_workspace(int64_t *bytes, const tmm_decoder *decoder,
                                                    const tmm_step_buffers *buffers,
                                                    tmm_error *err);

/**
 * Checks every operation and, on CUDA, records them as one graph. Nothing runs. The two structs
 * are copied, but all that they point to must last, unchanged, as long as the step.
 */
TMM_API TMM_NODISCARD tmm_status tmm_step_create(tmm_step **step, const tmm_decoder *decoder,
                                                 const tmm_step_buffers *buffers, tmm_error *err);

/**
 * Gives each layer its cache, for the runs that follow on the stream. The graph reads their
 * addresses and capacities from the workspace, so a cache can be replaced by a larger one at any
 * time. Only their memory must last. NULL takes the caches away.
 */
TMM_API TMM_NODISCARD tmm_status tmm_step_attach(tmm_step *step, const tmm_cache *caches,
                                                 void *stream, tmm_error *err);

/** Starts after all earlier work on the stream has ended, and so sees any write to a weight. */
TMM_API TMM_NODISCARD tmm_status tmm_step_run(const tmm_step *step, void *stream, tmm_error *err);

/** Takes NULL too. Runs that are queued still finish, and need their memory until then. */
TMM_API void tmm_step_destroy(tmm_step *step);

TMM_END_DECLS

#endif
