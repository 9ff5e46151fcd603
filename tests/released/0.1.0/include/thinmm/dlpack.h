/* Views from and to DLPack. Include dlpack.h yourself, before or after this file. */
#ifndef THINMM_DLPACK_H
#define THINMM_DLPACK_H

#include "thinmm/tensor.h"

TMM_BEGIN_DECLS

struct DLManagedTensorVersioned;

/**
 * Makes a view of a DLTensor, which has no struct tag to declare it by.
 *
 * The shape and strides are copied and `byte_offset` is added to `data`; the elements stay the
 * producer's. Managed memory counts as TMM_CUDA and pinned memory as TMM_CPU. A Metal tensor can
 * only be inspected, as its `data` is no address. A failure leaves `view` untouched.
 */
TMM_API TMM_NODISCARD tmm_status tmm_from_dltensor(tmm_tensor *view, const void *dl_tensor,
                                                   tmm_error *err);

/** As above, checking the version and keeping the read-only flag. You still call the deleter. */
TMM_API TMM_NODISCARD tmm_status tmm_from_dlpack(tmm_tensor *view,
                                                 const struct DLManagedTensorVersioned *managed,
                                                 tmm_error *err);

/**
 * Makes a DLPack tensor on the memory of a CPU or CUDA view.
 *
 * Its deleter calls `release(owner)` once, on whichever thread the consumer chooses. `release` may
 * be NULL, and is not called if this function fails.
 */
TMM_API TMM_NODISCARD tmm_status tmm_to_dlpack(struct DLManagedTensorVersioned **managed,
                                               const tmm_tensor *view, void (*release)(void *owner),
                                               void *owner, tmm_error *err);

TMM_END_DECLS

#endif
