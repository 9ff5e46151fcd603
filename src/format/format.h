/* The packed formats. Every table of them is made from this list, so a back end that lacks one
 * fails to build. */
#ifndef TMM_FORMAT_FORMAT_H
#define TMM_FORMAT_FORMAT_H

#include "thinmm/weight.h"

#define TMM_PACKED_FORMATS(X)        \
    X(TMM_FORMAT_TILED, tiled)       \
    X(TMM_FORMAT_LOSSLESS, lossless) \
    X(TMM_FORMAT_FP8, fp8)           \
    X(TMM_FORMAT_INT4, int4)         \
    X(TMM_FORMAT_INT8, int8)         \
    X(TMM_FORMAT_MXFP4, mxfp4)       \
    X(TMM_FORMAT_NVFP4, nvfp4)

#endif
