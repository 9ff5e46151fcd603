/* What packing and unpacking share as they check a caller's tensors and lower them. */
#ifndef TMM_PACK_OPERAND_H
#define TMM_PACK_OPERAND_H

#include "pack/check.h"

enum { TMM_PART_COUNT = TMM_PART_GROUP_INDEX + 1 };

typedef struct tmm_extents {
    int64_t rows, columns;
} tmm_extents;

/* Of one matrix's scales, if `packed` had this scaling. */
tmm_extents tmm_scale_extents(const tmm_weight *packed, tmm_scaling scaling);

/* As Python's `pack` calls it, such as "row_scale". */
const char *tmm_part_name(tmm_part part);

/* These give a tensor's device, dtype and shape, without data or strides. The first has the dtype
 * TMM_DTYPE_NONE for a part that the weight lacks. The second is for `count` rows of the weight,
 * which are codes if `dtype` is theirs. */
tmm_tensor tmm_part_outline(const tmm_weight *packed, tmm_part part);
tmm_tensor tmm_rows_outline(const tmm_weight *packed, int64_t count, tmm_dtype dtype);

/* Refuses a tensor that is malformed, unaligned, elsewhere than `packed`, or inside its memory. */
TMM_NODISCARD tmm_status tmm_check_pack_operand(const tmm_tensor *tensor, const char *name,
                                                const tmm_weight *packed, tmm_error *err);

/* For a tensor of at most two dimensions besides that of the experts, which comes first in a stack
 * and becomes the batch. A vector becomes a column, and the stride along an extent of 1 is 0. */
tmm_operand tmm_matrix_operand(const tmm_tensor *tensor, bool is_stack);

tmm_operand tmm_operand_of_expert(tmm_operand operand, int64_t expert);

#endif
