/* How the GPU kernels cut up a weight, and where the pieces of a packed one lie.
 *
 * A chunk is 64 or 128 values of k. A panel is 16 rows: 8 from the first half of the weight and the
 * 8 that lie `half` rows further on. A thread then holds a gate and its partner, so one layout
 * serves calls with and without a gate. A unit is one panel of one chunk, in the order of the
 * tensor cores' fragments (formats/unit.cuh). Units are stored chunk by chunk, so that any run of
 * panels is one copy.
 */
#ifndef TMM_CUDA_LAYOUT_H
#define TMM_CUDA_LAYOUT_H

#include "backend/backend.h"
#include "cuda/plan/encoding.h"

enum {
    TMM_LINE = 64, /* The values in one row of a swizzled tile. A chunk is one or two lines. */
    TMM_ROW_BYTES = 2 * TMM_LINE,
    TMM_STRIP = 32, /* The values of k that are decoded at a time: the smallest integer group. */
    TMM_HALF_PANEL = 8,
    TMM_PANEL = 2 * TMM_HALF_PANEL,
    TMM_WIDE_UNIT_BYTES = TMM_PANEL * TMM_ROW_BYTES /* A unit of 16-bit values. */
};

/* An integer format's entry: a panel's scales for one group, then its zero points or offsets. The
 * entries of groups of 32, 64 or 128 are in the units' trailers. Other groups would have to be
 * repeated there, so theirs are in a table, [panel][group]. */
typedef struct tmm_cuda_entries {
    int32_t strips;      /* In a group. */
    int32_t table_width; /* The groups that cover all chunks, or 0 if there is no table. */
    int32_t bytes, scale_bytes;
    tmm_dtype scale_dtype;
    tmm_zero zero;
    int32_t fixed_zero; /* Signed codes and zero points are stored plus 128. */
} tmm_cuda_entries;

/* Sections are byte offsets. The first 16 bytes are scratch for the packer. */
typedef struct tmm_cuda_layout {
    tmm_encoding encoding;
    int32_t half, panels, chunks;
    int32_t unit_bytes;
    tmm_cuda_entries entries;
    int32_t scale_rows, scale_columns; /* Of the `scales` section. */
    int64_t row_info; /* Two values a half row: a lossless table, or an fp32 factor for the sums. */
    int64_t scales;   /* The scales behind those factors, as they were given, in fp32. */
    int64_t places;   /* With a group index: the place of each column in the units, as int32. */
    int64_t units;
    int64_t extra; /* The table of entries, or the lossless patches that fit in no trailer. */
    int64_t min_bytes;
} tmm_cuda_layout;

static inline int64_t tmm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline int64_t tmm_round_up(int64_t a, int64_t b) { return tmm_ceil_div(a, b) * b; }

TMM_BEGIN_DECLS

/* Of one matrix. The dtype of x may decide the encoding, but never where anything lies. */
tmm_cuda_layout tmm_cuda_packed_layout(const tmm_weight *packed, tmm_dtype x_dtype);

/* For a plain weight, only the encoding, the counts and unit_bytes are set. */
tmm_cuda_layout tmm_cuda_weight_layout(const tmm_problem *problem);

TMM_END_DECLS

#endif
