/* A tensor is a borrowed, strided view of memory. thinmm never allocates or frees what it shows. */
#ifndef THINMM_TENSOR_H
#define THINMM_TENSOR_H

#include <stddef.h>
#include <stdint.h>

#include "thinmm/error.h"

TMM_BEGIN_DECLS

#define TMM_MAX_DIMS 16

typedef enum tmm_dtype {
    TMM_DTYPE_NONE = 0,
    TMM_BF16,
    TMM_F16,
    TMM_F32,
    TMM_F64,
    TMM_BOOL,
    TMM_I8,
    TMM_I16,
    TMM_I32,
    TMM_I64,
    TMM_U8,
    TMM_U16,
    TMM_U32,
    TMM_U64,
    TMM_C64,
    TMM_C128,
    TMM_F8_E4M3FN,
    TMM_F8_E4M3FNUZ,
    TMM_F8_E5M2,
    TMM_F8_E5M2FNUZ,
    TMM_F8_E8M0FNU
} tmm_dtype;

/** Numbered as in DLPack. Multiplication runs on TMM_CPU and TMM_CUDA. */
typedef enum tmm_device_type { TMM_CPU = 1, TMM_CUDA = 2, TMM_METAL = 8 } tmm_device_type;

typedef struct tmm_device {
    tmm_device_type type;
    int32_t index;
} tmm_device;

enum { TMM_TENSOR_READ_ONLY = 1 };

typedef struct tmm_tensor {
    void *data; /* The first element; may be NULL when there are no elements. */
    tmm_device device;
    tmm_dtype dtype;
    int32_t ndim;
    uint32_t flags; /* TMM_TENSOR_* */
    int64_t shape[TMM_MAX_DIMS];
    int64_t strides[TMM_MAX_DIMS]; /* In elements; zero and negative strides are allowed. */
} tmm_tensor;

/** Returns a view of `length` consecutive elements. */
TMM_API tmm_tensor tmm_vector(void *data, tmm_device device, tmm_dtype dtype, int64_t length);

/** Returns a view of a row-major matrix without padding. */
TMM_API tmm_tensor tmm_matrix(void *data, tmm_device device, tmm_dtype dtype, int64_t rows,
                              int64_t columns);

/** Returns the size of one element in bytes, or 0 for a value that is no dtype. */
TMM_API size_t tmm_dtype_size(tmm_dtype dtype);

/** Returns the name that PyTorch and NumPy use, such as "bfloat16", or "unknown". */
TMM_API const char *tmm_dtype_name(tmm_dtype dtype);

TMM_END_DECLS

#endif
