/* Routed experts. */
#ifndef THINMM_EXPERTS_H
#define THINMM_EXPERTS_H

#include "thinmm/gemm.h"

#endif
