/* What a caller gave to pack, checked against its format and lowered for a backend. */
#ifndef TMM_PACK_SOURCE_H
#define TMM_PACK_SOURCE_H

#include "pack/operand.h"

typedef struct tmm_source {
    const tmm_format_traits *format;
    tmm_pack_options options;
    tmm_weight packed;       /* What it would become, without data, nbytes or flags. */
    tmm_pack_source lowered; /* Batch strides step over the experts. */
} tmm_source;

/* Reads the options, which may be NULL, then the weight and its parts; not their values. `planned`
 * is the weight that they are to be written to, which they must agree with, or NULL. */
TMM_NODISCARD tmm_status tmm_read_source(tmm_source *source, const tmm_tensor *weight,
                                         const tmm_pack_options *options, const tmm_weight *planned,
                                         tmm_error *err);

/* The step of that which comes once the codes are described. */
TMM_NODISCARD tmm_status tmm_read_parts(tmm_source *source, const tmm_weight *planned,
                                        tmm_error *err);

static inline const tmm_tensor *tmm_given_part(const tmm_pack_options *options, tmm_part part) {
    const tmm_tensor *const parts[TMM_PART_COUNT] = {options->scale, options->zero, options->offset,
                                                     options->row_scale, options->group_index};
    return parts[part];
}

/* Refuses `shown` as the name of a format, and lists those that there are. */
TMM_NODISCARD tmm_status tmm_refuse_format(const char *shown, tmm_error *err);

#endif
