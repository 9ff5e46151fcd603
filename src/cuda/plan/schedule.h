/* A schedule is everything that a launch needs besides the problem. The plan makes it; the kernels
 * follow it. */
#ifndef TMM_CUDA_SCHEDULE_H
#define TMM_CUDA_SCHEDULE_H

#include "cuda/plan/layout.h"

TMM_BEGIN_DECLS

typedef enum tmm_cuda_family { TMM_FAMILY_MMA, TMM_FAMILY_WGMMA } tmm_cuda_family;

/* How an operand's memory can be read. */
typedef enum tmm_access {
    TMM_ACCESS_ROWS,    /* 16 bytes at a time, along k. */
    TMM_ACCESS_COLUMNS, /* 16 bytes at a time, along n: a weight stored as [k, n]. */
    TMM_ACCESS_ELEMENTS
} tmm_access;

enum {
    TMM_HOPPER = 90,
    TMM_REGISTERS_PER_LANE = 512,     /* In each of a multiprocessor's four schedulers. */
    TMM_RESERVED_SHARED_BYTES = 1024, /* The system's share of each block. */
    TMM_GROUP = 8,                    /* The tokens of one accumulator fragment. */
    TMM_FRAGMENT_BYTES = 512,         /* A warp's sums for one panel and one group. */
    TMM_MMA_MAX_STAGES = 4,
    TMM_MMA_STRIDED_PANELS = 2, /* The one tile that is built for operands with any strides. */
    TMM_MMA_STRIDED_TOKENS = 16,
    TMM_WGMMA_MAX_STAGES = 32,
    TMM_WGMMA_COLUMN_PANELS = 8, /* A [k, n] weight is fetched 128 bytes of n at a time. */
    TMM_WGMMA_PRODUCERS = 2,
    TMM_WGMMA_WIDE_TOKENS = 32, /* From here on, blocks share x, stage output and overlap chunks. */
    TMM_PANELS_PER_WARPGROUP = 4
};

/* Block scales need a second set of sums, and so twice the registers. */
#define TMM_WGMMA_MAX_TOKENS(encoding) ((encoding) == TMM_ENCODING_FP8_BLOCKS ? 64 : 128)

/* These decide how many blocks share a multiprocessor. Too few are far worse than too many: a
 * spilled register is read back from L2, just before the last stores. */
#define TMM_MMA_REGISTERS(encoding, panels, tokens)                                       \
    ((tokens) > 16                                                                  ? 128 \
     : (encoding) == TMM_ENCODING_LOSSLESS || (encoding) == TMM_ENCODING_FP8_BLOCKS ? 96  \
     : (tokens) > 8 && ((panels) > 1 || (encoding) == TMM_ENCODING_PLAIN)           ? 80  \
                                                                                    : 64)
#define TMM_WGMMA_REGISTERS(encoding, tokens) \
    ((tokens) > 64 ? 128 : (tokens) > 16 ? 96 : (encoding) == TMM_ENCODING_FP8_BLOCKS ? 72 : 56)

/* How many neighbouring panels have one owner (mailbox.cuh). Two fill a sector of the output. */
#define TMM_OWNED_RUN(family, splits) ((family) == TMM_FAMILY_WGMMA && (splits) == 2 ? 2 : 1)

/* The order of summation depends on the family, the splits and the slices, and on nothing else. */
typedef struct tmm_cuda_schedule {
    tmm_cuda_family family;
    int32_t panels, tokens; /* A block's tile. */
    int32_t splits;         /* Blocks of a cluster, each with a run of chunks. */
    int32_t slices;         /* Sets of warps in a block, which take its chunks in turn. */
    int32_t sharers; /* wgmma: blocks of a cluster, with different rows, that fetch x once. */
    int32_t stages;  /* Chunks in a ring. mma has a ring for each slice. */
} tmm_cuda_schedule;

/* What a block takes. Offsets are into its shared memory, which starts with the rings. */
typedef struct tmm_block_layout {
    int32_t warps;
    int32_t stage_bytes;
    int32_t ring_barriers;
    int32_t mailbox_barriers, mailboxes;
    int32_t shared_bytes;
} tmm_block_layout;

tmm_access tmm_cuda_x_access(const tmm_problem *problem);
tmm_access tmm_cuda_weight_access(const tmm_problem *problem);
/* Whether x and the weight are whole 16-byte pieces, in rows that 32-bit offsets can step over. */
bool tmm_cuda_has_aligned_rows(const tmm_problem *problem);
tmm_block_layout tmm_cuda_block_layout(const tmm_cuda_schedule *schedule, tmm_encoding encoding,
                                       int64_t m);

/* How many such blocks the registers and shared memory of one multiprocessor hold; perhaps 0. */
int32_t tmm_cuda_resident_blocks(const tmm_cuda_schedule *schedule, tmm_encoding encoding,
                                 int64_t m, const tmm_device_info *info);

/* Queues the kernel on the current device. */
tmm_status tmm_cuda_launch_mma(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                               const tmm_device_info *info, void *stream, tmm_error *err);
tmm_status tmm_cuda_launch_wgmma(const tmm_cuda_schedule *schedule, const tmm_problem *problem,
                                 const tmm_device_info *info, void *stream, tmm_error *err);

TMM_END_DECLS

#endif
