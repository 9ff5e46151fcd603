/* thinmm: y = x * transpose(W) + bias, for few rows in x. This header includes all the others. */
#ifndef THINMM_THINMM_H
#define THINMM_THINMM_H

#include "thinmm/device.h"
#include "thinmm/dlpack.h"
#include "thinmm/error.h"
#include "thinmm/gemm.h"
#include "thinmm/pack.h"
#include "thinmm/tensor.h"
#include "thinmm/tuning.h"

#endif
