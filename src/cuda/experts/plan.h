/* How the streaming kernel (stream.cuh) divides one layer of the experts. Pure C.
 *
 * A group is an expert and up to `tokens` of the pairs that chose it. A run is the panels that a
 * team takes together, and an item is one run of one group.
 *
 *     block  = `count` crews     each crew has items of its own
 *     crew   = `slices` teams    the teams take an item's chunks in turn, and add up at its end
 *     team   = a few warps       they share a ring and its copy of x, and differ in their panels
 */
#ifndef TMM_CUDA_EXPERTS_PLAN_H
#define TMM_CUDA_EXPERTS_PLAN_H

#include "backend/experts.h"
#include "cuda/plan/layout.h"

TMM_BEGIN_DECLS

enum {
    TMM_STREAM_MOST_PAIRS = 1024, /* In one launch: every block sorts them all. */
    TMM_STREAM_MOST_WARPS = 16,
    TMM_STREAM_MOST_STAGES = 6,
    TMM_STREAM_TOKEN_GROUP = 8,
    TMM_STREAM_MOST_TOKENS = 32, /* Of a group. */
    TMM_STREAM_MOST_MMA_TOKENS =
        16, /* Beyond that, wgmma is better and the lean instance needs it. */
    TMM_STREAM_CORE_REGISTERS = 65536,
    TMM_STREAM_HEADER_BYTES = 128 /* Shared memory starts with the sort's counters. */
};

/* The kernel has two instances. A warp of the lean one takes one panel. The other's takes two, and
 * can read a plain weight with any strides. Where decoding is the most work, one panel takes all
 * the registers. */
TMM_CONSTANT int32_t tmm_stream_most_panels(tmm_encoding encoding) {
    return tmm_traits_of(encoding).work > 80 ? 1 : 2;
}

TMM_CONSTANT int32_t tmm_stream_registers(tmm_encoding encoding, int32_t warp_panels) {
    return warp_panels < tmm_stream_most_panels(encoding) ? 80 : 128;
}

/* All that a plan depends on, besides the device. */
typedef struct tmm_stream_request {
    int32_t tokens, top_k, experts;
    tmm_encoding encoding;
    int32_t panels, chunks, unit_bytes;
    int32_t is_down, has_odd_strides, batch_invariant;
    int32_t allows_wgmma;
} tmm_stream_request;

typedef struct tmm_crews {
    int32_t team_shift; /* A team has 1 << team_shift warps. */
    int32_t slices, count;
    int32_t tokens;
    int32_t mma_tokens; /* A group with more is multiplied by wgmma. */
    int32_t runs;
    int32_t steps; /* The most chunks that a team has of one item. */
    /* A stage holds x, and then for each warp its units and their row information. */
    int32_t stages, stage_bytes;
    int32_t rings; /* Their offset in shared memory. */
} tmm_crews;

/* The order of summation depends on the slices alone. */
typedef struct tmm_stream_plan {
    int32_t warp_panels; /* Names the instance. */
    int32_t blocks, warps, block_registers;
    /* Down only. A block takes one run of every group, and so can add up a token's slots itself. */
    bool adds_slots;
    /* The host cannot know the routing. A block takes the second arrangement if it finds no more
     * than `few_experts` in use. */
    int32_t few_experts;
    tmm_crews crews[2];
    int32_t warp_bytes;                    /* A warp's part of a stage. */
    int32_t slots, exchange, shared_bytes; /* Offsets into shared memory, and its size. */
} tmm_stream_plan;

/* A choice of plan, which can be written as "u2_p4_k2_c1_t8_b2_m2_s3_a0". */
typedef struct tmm_stream_tactic {
    int32_t warp_panels, team_warps, slices, crews, tokens;
    int32_t blocks; /* On each multiprocessor, unless the block adds the slots. */
    int32_t room;   /* How many blocks a multiprocessor's shared memory is to hold. */
    int32_t stages; /* At most. */
    int32_t adds_slots;
} tmm_stream_tactic;

/* Returns false for a tactic that cannot run the request. */
bool tmm_make_stream_plan(tmm_stream_plan *plan, const tmm_stream_tactic *tactic,
                          const tmm_stream_request *request, const tmm_device_info *info);

/* Returns how many characters the tactic took, or 0 if `text` starts with none. */
int32_t tmm_read_stream_tactic(tmm_stream_tactic *tactic, const char *text);

/* Plans up and down, and always finds a way (plan_choice.c). */
void tmm_choose_stream_plans(tmm_stream_plan plans[2], const tmm_stream_request requests[2],
                             const tmm_device_info *info);

TMM_END_DECLS

#endif
