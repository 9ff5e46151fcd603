/* A schedule is everything that a launch needs besides the problem. The plan makes it; the kernels
 * follow it. */
#ifndef TMM_CUDA_SCHEDULE_H
#define TMM_CUDA_SCHEDULE_H

#include "cuda/plan/layout.h"

TMM_BEGIN_DECLS

/* In the first family each warp fetches for itself. In the others, producer warps fill a ring that
 * the block shares, and consumer warps multiply. */
typedef enum tmm_cuda_family {
    TMM_FAMILY_MMA,
    TMM_FAMILY_WGMMA, /* TMA, then wgmma. */
    TMM_FAMILY_TMA,   /* TMA, then mma.sync. */
    TMM_FAMILY_ASYNC  /* cp.async, then mma.sync. */
} tmm_cuda_family;

/* How an operand's memory can be read. */
typedef enum tmm_access {
    TMM_ACCESS_ROWS,    /* 16 bytes at a time, along k. */
    TMM_ACCESS_COLUMNS, /* 16 bytes at a time, along n: a weight stored as [k, n]. */
    TMM_ACCESS_ELEMENTS,
    TMM_ACCESS_LISTED /* As the first, but a table names the rows. Only x, and only for wgmma. */
} tmm_access;

enum {
    TMM_HOPPER = 90,
    TMM_REGISTERS_PER_LANE = 512,     /* In each of a multiprocessor's four schedulers. */
    TMM_RESERVED_SHARED_BYTES = 1024, /* The system's share of each block. */
    TMM_GROUP = 8,                    /* The tokens of one accumulator fragment. */
    TMM_FRAGMENT_BYTES = 512,         /* A warp's sums for one panel and one group. */
    TMM_WIDE_TOKENS = 32, /* From here on, blocks share x, stage output, and can serve experts. */
    TMM_MMA_MAX_STAGES = 4,
    TMM_MMA_STRIDED_PANELS = 2, /* The one tile that is built for operands with any strides. */
    TMM_MMA_STRIDED_TOKENS = 16,
    TMM_RING_MAX_STAGES = 32,
    TMM_RING_COLUMN_PANELS = 8, /* A [k, n] weight is fetched 128 bytes of n at a time. */
    TMM_RING_OPERANDS = 2,      /* x and the weight, each with producers of its own. */
    TMM_PANELS_PER_WARPGROUP = 4
};

/* Scaled spans need a second set of sums, which short ones would spend all their time on. */
TMM_CONSTANT int32_t tmm_most_tokens(tmm_cuda_family family, tmm_encoding encoding) {
    if (family == TMM_FAMILY_MMA) return 32;
    const int32_t span = tmm_traits_of(encoding).span;
    if (family == TMM_FAMILY_WGMMA) return span % 128 == 0 ? 128 : 64;
    if (span == 0 && tmm_traits_of(encoding).chunk == TMM_LINE) return 128;
    return span == TMM_STRIP ? 32 : 64;
}

/* The producer warps of one operand. One cannot issue cp.async as fast as the others consume. */
TMM_CONSTANT int32_t tmm_producers(tmm_cuda_family family) {
    return family == TMM_FAMILY_ASYNC ? 2 : 1;
}

/* Whether a ring's warps work in pairs (ring/mma_consumers.cuh). */
TMM_CONSTANT bool tmm_pairs_warps(tmm_cuda_family family, int32_t tokens) {
    return family != TMM_FAMILY_WGMMA && tokens > 64;
}

/* Whether they meet once the ring has been read, after which it can hold their mail. */
TMM_CONSTANT bool tmm_meets_at_end(tmm_cuda_family family, int32_t tokens) {
    return family != TMM_FAMILY_WGMMA && tokens >= 64;
}

/* A thread's registers decide how many blocks share a multiprocessor. Too few are far worse than
 * too many: a spilled register is read back from L2, just before the last stores. */
TMM_CONSTANT int32_t tmm_registers(tmm_cuda_family family, tmm_encoding encoding, int32_t panels,
                                   int32_t tokens, bool before_hopper) {
    const tmm_encoding_traits traits = tmm_traits_of(encoding);
    const bool deep = traits.chunk > TMM_LINE;
    if (family == TMM_FAMILY_MMA) {
        if (before_hopper && traits.offsets && tokens > 16) return 168;
        if (tokens > 16 || (deep && tokens > 8 && panels > 1)) return 128;
        if (deep) return panels > 1 || tokens > 8 || traits.span == TMM_STRIP ? 96 : 80;
        if (traits.trailer_bytes) return 96;
        return tokens > 8 && (panels > 1 || encoding == TMM_ENCODING_PLAIN) ? 80 : 64;
    }
    if (tokens > 64) return traits.span || family != TMM_FAMILY_WGMMA ? 168 : 128;
    if (tokens > 32) return family != TMM_FAMILY_WGMMA || traits.span ? 128 : 96;
    if (tokens > 16) return family != TMM_FAMILY_WGMMA && traits.span == TMM_STRIP ? 128 : 96;
    if (traits.offsets) return 80;
    if (family != TMM_FAMILY_WGMMA && traits.trailer_bytes && !deep) return traits.span ? 72 : 64;
    if (traits.span && traits.span < 128) return 72;
    const bool holds_more = tokens > 8 || traits.body_bytes > 1024;
    return traits.span && family == TMM_FAMILY_WGMMA && holds_more ? 64 : 56;
}

/* How many neighbouring panels have one owner (mailbox.cuh). Two fill a sector of the output. */
TMM_CONSTANT int32_t tmm_owned_run(tmm_cuda_family family, int32_t splits) {
    return family != TMM_FAMILY_MMA && splits == 2 ? 2 : 1;
}

/* The order of summation depends on the family, the splits and the slices, and on nothing else. */
typedef struct tmm_cuda_schedule {
    tmm_cuda_family family;
    int32_t panels, tokens; /* A block's tile. */
    int32_t splits;         /* Blocks of a cluster, each with a run of chunks. */
    int32_t slices;         /* Sets of warps in a block, which take its chunks in turn. */
    int32_t sharers; /* wgmma: blocks of a cluster, with different rows, that fetch x once. */
    int32_t stages;  /* Chunks in a ring. mma has a ring for each slice. */
    bool fuses_norm; /* x then lies beside the ring (ring/normed_x.cuh). */
    bool lists_x;    /* A stage then has a third barrier (ring/listed_x.cuh). */
} tmm_cuda_schedule;

/* A ring's slice has a warp for each panel. wgmma and the staged store need whole warpgroups. */
TMM_CONSTANT int32_t tmm_slice_warps(tmm_cuda_family family, int32_t panels, int32_t tokens) {
    return family == TMM_FAMILY_WGMMA || tokens >= TMM_WIDE_TOKENS ? (panels + 3) & ~3 : panels;
}

/* What a block takes. Offsets are into its shared memory, which starts with the rings. */
typedef struct tmm_block_layout {
    int32_t warps;
    int32_t stage_bytes;
    int32_t weights;                    /* A shared ring has all its stages of x first. */
    int32_t x_line_bytes, x_ring_bytes; /* The second is 0 with a fused norm. */
    int32_t gains, squares;             /* For a fused norm. */
    int32_t ring_barriers;
    int32_t mailbox_barriers, mailboxes;
    int32_t shared_bytes;
} tmm_block_layout;

tmm_access tmm_cuda_x_access(const tmm_problem *problem);
tmm_access tmm_cuda_weight_access(const tmm_problem *problem);
/* Whether the weight is whole 16-byte pieces, in rows that 32-bit offsets can step over. */
bool tmm_cuda_weight_is_aligned(const tmm_problem *problem);
bool tmm_cuda_x_is_aligned(const tmm_problem *problem);
tmm_block_layout tmm_cuda_block_layout(const tmm_cuda_schedule *schedule,
                                       const tmm_cuda_layout *layout, int64_t m);

/* How many such blocks the registers and shared memory of one multiprocessor hold; perhaps 0. */
int32_t tmm_cuda_resident_blocks(const tmm_cuda_schedule *schedule, const tmm_cuda_layout *layout,
                                 int64_t m, const tmm_device_info *info);

TMM_END_DECLS

#endif
