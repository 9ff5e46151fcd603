/* The packing side of the CUDA backend; see tmm_backend. The device must be current. */
#ifndef TMM_CUDA_PACK_H
#define TMM_CUDA_PACK_H

#include "backend/backend.h"

TMM_BEGIN_DECLS

tmm_status tmm_cuda_pack_plan(tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
tmm_status tmm_cuda_pack(const tmm_weight *packed, const tmm_pack_source *source, tmm_error *err);
tmm_status tmm_cuda_unpack(const tmm_weight *packed, const tmm_unpack_target *target,
                           tmm_error *err);
tmm_status tmm_cuda_unpack_part(const tmm_weight *packed, tmm_part part, const tmm_operand *out,
                                void *stream, tmm_error *err);
tmm_status tmm_cuda_read_bytes(void *host, const void *memory, int64_t bytes, void *stream,
                               tmm_error *err);

TMM_END_DECLS

#endif
