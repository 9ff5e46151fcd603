/* The operations between the multiplications of a one-token step. */
#ifndef THINMM_DECODER_H
#define THINMM_DECODER_H

#include "thinmm/gemm.h"

#endif
