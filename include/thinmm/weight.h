/* Packed weights: a matrix, or a stack of experts, in the private layout that one device reads
 * fastest.
 *
 *     tmm_weight packed = {.struct_size = sizeof packed};
 *     tmm_weight_plan(&packed, &weight, &options, &err);   // fills in everything but .data
 *     packed.data = my_allocate(packed.nbytes);
 *     tmm_weight_pack(&packed, &weight, &options, &err);
 *
 * Layouts differ between devices and releases. Never store one: store what tmm_weight_unpack and
 * tmm_weight_part give back.
 *
 * Threads: any number may multiply by one weight, or unpack it, at once. A repack waits for the
 * calls in progress that read a packed weight on its device, and holds back new ones, so each call
 * sees all of the old values or all of the new. It cannot see the replay of a CUDA graph, or
 * another process: order those yourself. Nothing may read a weight before its first tmm_weight_pack
 * has returned. A process may fork while its other threads multiply or repack on the CPU.
 */
#ifndef THINMM_WEIGHT_H
#define THINMM_WEIGHT_H

#include "thinmm/tensor.h"

TMM_BEGIN_DECLS

#define TMM_PACK_ALIGNMENT 16
#define TMM_PACK_WORKSPACE_BYTES 16
#define TMM_SCALE_BLOCK 128

/** 4-bit codes come two to a byte, as uint8 [n, ceil(k / 2)], with the even k in the low nibble. */
typedef enum tmm_format {
    TMM_FORMAT_PLAIN = 0, /* Not packed. */
    TMM_FORMAT_TILED,     /* The same 16 bits, reordered. */
    TMM_FORMAT_LOSSLESS,  /* Every bf16 bit pattern, in about 12 bits. */
    TMM_FORMAT_FP8,       /* e4m3 codes times a scale. */
    TMM_FORMAT_INT4,      /* Unsigned 4-bit codes, with a scale for each group: see tmm_zero. */
    TMM_FORMAT_INT8,      /* The same with int8 or uint8 codes. */
    TMM_FORMAT_MXFP4,     /* e2m1 codes times an e8m0 scale for each 32. */
    TMM_FORMAT_NVFP4      /* e2m1 codes times an e4m3 scale for each 16, times a row's scale. */
} tmm_format;

typedef enum tmm_scaling {
    TMM_SCALE_NONE = 0,
    TMM_SCALE_PER_TENSOR,  /* [1, 1] */
    TMM_SCALE_PER_CHANNEL, /* [n, 1] */
    TMM_SCALE_PER_BLOCK,   /* [ceil(n / 128), ceil(k / 128)] */
    TMM_SCALE_PER_GROUP    /* [n, ceil(k / group_size)] */
} tmm_scaling;

/** How an integer code becomes a value. */
typedef enum tmm_zero {
    TMM_ZERO_FIXED = 0, /* (code - z) * scale, where z is 8 for int4, 128 for uint8, 0 for int8. */
    TMM_ZERO_INTEGER,   /* (code - zero) * scale, with a zero for each group. */
    TMM_ZERO_OFFSET     /* code * scale + offset, with an offset for each group. */
} tmm_zero;

enum {
    TMM_HAS_GROUP_INDEX = 1 /* Each column names its group, as in GPTQ's act-order. */
};

/** Describes caller-owned memory. Nothing here depends on values that a repack may change. */
typedef struct tmm_weight {
    size_t struct_size; /* sizeof(tmm_weight); later releases append fields. */
    void *data;         /* nbytes on `device`, aligned to TMM_PACK_ALIGNMENT; 128 is faster. */
    int64_t nbytes;
    int64_t experts; /* How many matrices [n, k] are stacked; 0 for a single one. */
    int64_t n, k;
    int64_t group_size; /* 0 without groups. That of a whole row is k, rounded up to 32. */
    tmm_device device;
    tmm_format format;
    tmm_dtype dtype; /* Of the 16-bit values, or of the codes: TMM_F8_E4M3FN, TMM_U8 or TMM_I8. */
    tmm_scaling scaling;
    tmm_dtype scale_dtype; /* Of the scales and offsets that are kept. */
    tmm_zero zero;
    uint32_t flags; /* TMM_HAS_GROUP_INDEX */
} tmm_weight;

/** What a weight holds besides its codes. In a stack, each has a leading dimension of experts. */
typedef enum tmm_part {
    TMM_PART_SCALE,      /* In the shape that tmm_scaling names, of scale_dtype. */
    TMM_PART_ZERO,       /* In the scale's shape, of the codes' dtype; 0 to 16 for int4. */
    TMM_PART_OFFSET,     /* In the scale's shape and dtype. */
    TMM_PART_ROW_SCALE,  /* [n], fp32. NVFP4 always has one: 1 where none was given. */
    TMM_PART_GROUP_INDEX /* [k], int32. */
} tmm_part;

/**
 * Zero is every field's default. The parts are on the weight's device, and may have any strides.
 * Wherever a part has one value for each row or group, a single value may stand for all of them.
 */
typedef struct tmm_pack_options {
    size_t struct_size; /* sizeof(tmm_pack_options); later releases append fields. */
    tmm_format format;  /* Read only when planning. */
    int32_t quantize; /* Nonzero: round a 16-bit weight to a lossy format, and choose its scales. */
    /* Of codes: fp32, bf16 or fp16; for e4m3 codes also e8m0. Those of MXFP4 are e8m0 and those of
     * NVFP4 e4m3, or their bytes as uint8. */
    const tmm_tensor *scale;
    void *workspace; /* CUDA, when planning: TMM_PACK_WORKSPACE_BYTES of device memory. */
    void *stream;    /* CUDA: the cudaStream_t on which the weight is ready. */
    const tmm_tensor *zero, *offset; /* Integer formats: at most one of the two. */
    const tmm_tensor *row_scale;     /* NVFP4. */
    /* Integer formats: int32 or int64, with group_size columns in every group but the last. One
     * that leaves the columns in their order is not kept. A stack may share one. */
    const tmm_tensor *group_index;
    /* Integer formats: a multiple of 32, or -1 for a whole row. It is found from the scale's shape
     * unless the last group is partial. Rounding takes 128 by default. */
    int64_t group_size;
    int64_t k; /* Of 4-bit codes, where it is odd and so the last nibble of each row is spare. */
} tmm_pack_options;

/**
 * Chooses the layout of a weight or its codes, [n, k] or [experts, n, k], and fills in all of
 * `packed` but `data` and `struct_size`. For the lossless format it reads the weight, waits for the
 * stream, and falls back to TMM_FORMAT_TILED if the values do not compress.
 */
TMM_API TMM_NODISCARD tmm_status tmm_weight_plan(tmm_weight *packed, const tmm_tensor *weight,
                                                 const tmm_pack_options *options, tmm_error *err);

/** Writes packed->data and waits for the stream, so that any stream may use the result. */
TMM_API TMM_NODISCARD tmm_status tmm_weight_pack(const tmm_weight *packed, const tmm_tensor *weight,
                                                 const tmm_pack_options *options, tmm_error *err);

/**
 * Replaces the values at the same address, so captured graphs see them. On CUDA it first waits for
 * the whole device. Values that do not fit are refused, and the old ones stay.
 */
TMM_API TMM_NODISCARD tmm_status tmm_weight_repack(const tmm_weight *packed,
                                                   const tmm_tensor *weight,
                                                   const tmm_pack_options *options, tmm_error *err);

/**
 * Writes the weight to out [n, k] or, given `rows` (int32 or int64 [count], on the same device), to
 * out [count, k]; for a stack, out has a leading dimension of experts. On CUDA the work is only
 * queued, so a row outside the weight cannot be refused there and its values are NaN.
 *
 * An `out` of packed->dtype gets what was packed, with ceil(k / 2) columns for 4-bit codes. From a
 * lossy format, one of bf16, fp16 or fp32 gets the values that the codes stand for.
 */
TMM_API TMM_NODISCARD tmm_status tmm_weight_unpack(const tmm_tensor *out, const tmm_weight *packed,
                                                   const tmm_tensor *rows, void *stream,
                                                   tmm_error *err);

/** Writes a part that the weight has to `out`, which has the shape and dtype in tmm_part. */
TMM_API TMM_NODISCARD tmm_status tmm_weight_part(const tmm_tensor *out, const tmm_weight *packed,
                                                 tmm_part part, void *stream, tmm_error *err);

/** Describes one matrix of a stack, in the stack's memory. Set expert->struct_size first. */
TMM_API TMM_NODISCARD tmm_status tmm_weight_expert(tmm_weight *expert, const tmm_weight *stack,
                                                   int64_t index, tmm_error *err);

TMM_END_DECLS

#endif
