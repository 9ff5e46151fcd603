#ifndef TMM_GEMM_MANY_ROWS_H
#define TMM_GEMM_MANY_ROWS_H

#include "gemm/call.h"

/* On no device is a call with this many rows, or fewer, handed over. */
enum { TMM_FEW_ROWS = 32 };

/* The rows of a checked call's x that share one weight. */
int64_t tmm_rows_per_weight(const tmm_call *call);

/* Whether a framework's general GEMM is likely to be faster than kernels built for few rows, and
 * may stand in for them. It would have to unpack a packed weight first. */
bool tmm_has_many_rows(const tmm_call *call, const tmm_device_info *info);

#endif
