/* Option structs begin with their own size, so that a caller built for one release runs on another.
 */
#ifndef TMM_BACKEND_OPTIONS_H
#define TMM_BACKEND_OPTIONS_H

#include "thinmm/tensor.h"

/* A larger size is an uninitialised field, and is refused before memory is read by it. */
enum { TMM_LARGEST_STRUCT = 1024 };

/* Copies `given`, which may be NULL, to the `size` bytes of `options`. Fields that an older caller
 * lacks become zero, and a newer caller's extra fields must be zero. `first_size` is the struct's
 * size in the first release. */
TMM_NODISCARD tmm_status tmm_read_options(void *options, size_t size, size_t first_size,
                                          const void *given, tmm_error *err);

#endif
