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
    int64_t
        group_size; /* With TMM_SCALE_PER_GROUP, and else 0. A whole row's is rounded up to 32. */
    tmm_device device;
    tmm_format format;
    tmm_dtype dtype; /* Of the 16-bit values, or of the codes: TMM_F8_E4M3FN, TMM_U8 or TMM_I8. */
    tmm_scaling scaling;
    tmm_dtype scale_dtype; /* Of the scales and offsets that are kept. */
    tmm_zero zero;
    uint32_t flags; /* TMM_HAS_GROUP_INDEX */
} tmm_weight;

/** What a weight holds besides its codes. */
typedef enum tmm_part {
    TMM_PART_SCALE,      /* In the shape that tmm_scaling names, of scale_dtype. */
    TMM_PART_ZERO,       /* In the scale's shape, of the codes' dtype; 0 to 16 for int4. */
    TMM_PART_OFFSET,     /* In the scale's shape and dtype. */
    TMM_PART_ROW_SCALE,  /* [n, 1], fp32. NVFP4 always has one: 1 where none was given. */
    TMM_PART_GROUP_INDEX /* [k], int32. */
} tmm_part;

TMM_END_DECLS

#endif
