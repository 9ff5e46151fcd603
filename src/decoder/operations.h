/* The operations, each as a check that lowers a call to a problem, for the backend to run. */
#ifndef TMM_DECODER_OPERATIONS_H
#define TMM_DECODER_OPERATIONS_H

#include "decoder/checks.h"

/* `checker` has been started on x, or on a tensor of its dtype. */
TMM_NODISCARD tmm_status tmm_lower_rescale(tmm_rescale_problem *problem, const tmm_checker *checker,
                                           const tmm_tensor *out, const tmm_tensor *x,
                                           const tmm_rescale_options *options);

/* `checker` has been started on out. */
TMM_NODISCARD tmm_status tmm_check_embedding(const tmm_checker *checker,
                                             const tmm_projection *table, const tmm_tensor *tokens,
                                             float scale);

/* The rows and columns of a projection that is present. */
TMM_NODISCARD tmm_status tmm_projection_size(int64_t size[2], const tmm_projection *projection,
                                             const char *name, tmm_error *err);

TMM_NODISCARD tmm_status tmm_read_attention(tmm_attention *attention, const tmm_attention *given,
                                            tmm_error *err);

TMM_NODISCARD tmm_status tmm_check_heads(tmm_head_shape *shape, int64_t batch, int64_t heads,
                                         int64_t kv_heads, int64_t head_dim, tmm_error *err);

/* Fills in all of the problem that `attention` and `sequences` give. It has its shape already. */
TMM_NODISCARD tmm_status tmm_lower_attention(tmm_attend_problem *problem,
                                             const tmm_checker *checker,
                                             const tmm_attention *attention,
                                             const tmm_sequences *sequences);

TMM_NODISCARD tmm_status tmm_lower_cache(tmm_ring *ring, const tmm_checker *checker,
                                         tmm_cache cache, tmm_head_shape shape);

#endif
