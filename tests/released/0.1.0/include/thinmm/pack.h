/* Packed weights: a weight matrix in the private layout that one device reads fastest.
 *
 *     tmm_packed packed;
 *     tmm_pack_plan(&packed, &weight, &options, &err);   // fills in everything but .data
 *     packed.data = my_allocate(packed.nbytes);
 *     tmm_pack(&packed, &weight, &options, &err);
 *
 * Layouts differ between devices and releases. Never store one: store what tmm_unpack returns.
 */
#ifndef THINMM_PACK_H
#define THINMM_PACK_H

#include "thinmm/tensor.h"

TMM_BEGIN_DECLS

#define TMM_PACK_ALIGNMENT 16
#define TMM_PACK_WORKSPACE_BYTES 16
#define TMM_SCALE_BLOCK 128

typedef enum tmm_format {
    TMM_FORMAT_PLAIN = 0, /* Not packed. */
    TMM_FORMAT_TILED,     /* The same 16 bits, reordered. */
    TMM_FORMAT_LOSSLESS,  /* Every bf16 bit pattern, in about 12 bits. */
    TMM_FORMAT_FP8        /* e4m3 codes times a scale. */
} tmm_format;

typedef enum tmm_scaling {
    TMM_SCALE_NONE = 0,
    TMM_SCALE_PER_TENSOR,  /* [1, 1] */
    TMM_SCALE_PER_CHANNEL, /* [n, 1] */
    TMM_SCALE_PER_BLOCK    /* [ceil(n / 128), ceil(k / 128)] */
} tmm_scaling;

/** Describes caller-owned memory. Nothing here depends on values that tmm_repack may change. */
typedef struct tmm_packed {
    void *data; /* nbytes on `device`, aligned to TMM_PACK_ALIGNMENT; 128 is faster. */
    int64_t nbytes;
    int64_t n, k;
    tmm_device device;
    tmm_format format;
    tmm_dtype dtype; /* TMM_BF16, TMM_F16 or TMM_F8_E4M3FN. */
    tmm_scaling scaling;
} tmm_packed;

typedef struct tmm_pack_options {
    size_t struct_size;      /* sizeof(tmm_pack_options); later releases append fields. */
    tmm_format format;       /* Read by tmm_pack_plan alone. */
    int32_t quantize;        /* Nonzero: round a 16-bit weight to fp8, with a scale per channel. */
    const tmm_tensor *scale; /* Of an e4m3 weight, on its device: fp32, bf16, fp16 or e8m0. */
    void *workspace;         /* CUDA, tmm_pack_plan: TMM_PACK_WORKSPACE_BYTES of device memory. */
    void *stream;            /* CUDA: the cudaStream_t on which the weight is ready. */
} tmm_pack_options;

/**
 * Chooses the layout of weight [n, k] and fills in all of `packed` but `data`. For the lossless
 * format it reads the weight, waits for the stream, and falls back to TMM_FORMAT_TILED if the
 * values do not compress.
 */
TMM_API TMM_NODISCARD tmm_status tmm_pack_plan(tmm_packed *packed, const tmm_tensor *weight,
                                               const tmm_pack_options *options, tmm_error *err);

/** Writes packed->data and waits for the stream, so that any stream may use the result. */
TMM_API TMM_NODISCARD tmm_status tmm_pack(const tmm_packed *packed, const tmm_tensor *weight,
                                          const tmm_pack_options *options, tmm_error *err);

/**
 * Replaces the values at the same address, so captured graphs see them. On CUDA it first waits for
 * the whole device. Values that do not fit are refused, and the old ones stay.
 */
TMM_API TMM_NODISCARD tmm_status tmm_repack(const tmm_packed *packed, const tmm_tensor *weight,
                                            const tmm_pack_options *options, tmm_error *err);

/**
 * Writes the weight to out [n, k] or, given `rows` (int32 or int64 [count], on the same device), to
 * out [count, k]. On CUDA the work is only queued, so a row outside the weight cannot be refused
 * there and is filled with NaN.
 *
 * `out` has packed->dtype. For fp8 that gives the codes; bf16, fp16 or fp32 gives code * scale.
 */
TMM_API TMM_NODISCARD tmm_status tmm_unpack(const tmm_tensor *out, const tmm_packed *packed,
                                            const tmm_tensor *rows, void *stream, tmm_error *err);

/** Writes an fp8 weight's scales to fp32 `out`, in the shape that its tmm_scaling names. */
TMM_API TMM_NODISCARD tmm_status tmm_unpack_scale(const tmm_tensor *out, const tmm_packed *packed,
                                                  void *stream, tmm_error *err);

TMM_END_DECLS

#endif
