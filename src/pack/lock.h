/* Keeps a repack apart from the calls that read packed weights on the same device.
 *
 * A description is the caller's, and may be copied, so it cannot hold a lock: there is one for each
 * device. A thread that holds it may take it again for reading.
 */
#ifndef TMM_PACK_LOCK_H
#define TMM_PACK_LOCK_H

#include "thinmm/tensor.h"

TMM_BEGIN_DECLS

void tmm_begin_reading(tmm_device device);
void tmm_end_reading(tmm_device device);

void tmm_begin_writing(tmm_device device);
void tmm_end_writing(tmm_device device);

TMM_END_DECLS

#endif
