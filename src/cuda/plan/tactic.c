#include "cuda/plan/tactic.h"

enum { MOST_NORMED_TOKENS = 4, MOST_NORMED_VALUES = 16384 };

static int32_t smaller(int64_t a, int64_t b) { return (int32_t)(a < b ? a : b); }

static bool can_fetch(const tmm_cuda_tactic *t, const tmm_problem *p, const tmm_device_info *info) {
    if (p->groups.listed_rows && t->family != TMM_FAMILY_WGMMA) return false;
    if (t->family == TMM_FAMILY_MMA) return true;
    if (p->k == 0) return false;
    if (t->family == TMM_FAMILY_ASYNC) return tmm_cuda_weight_is_aligned(p);
    const tmm_access access = tmm_cuda_weight_access(p);
    return (t->family == TMM_FAMILY_WGMMA ? info->capability == TMM_HOPPER
                                          : info->capability >= TMM_HOPPER) &&
           (access == TMM_ACCESS_ROWS ||
            (access == TMM_ACCESS_COLUMNS && t->panels == TMM_RING_COLUMN_PANELS));
}

static int64_t chunks_of_block(const tmm_cuda_schedule *s, const tmm_cuda_layout *layout) {
    return tmm_ceil_div(layout->chunks ? layout->chunks : 1, s->splits);
}

/* A shared ring that wraps around gives each slice its own stages, two at least. */
static int32_t fewest_stages(const tmm_cuda_schedule *s, const tmm_cuda_layout *layout) {
    return s->family == TMM_FAMILY_MMA
               ? 1
               : smaller(INT64_C(2) * s->slices, chunks_of_block(s, layout));
}

static tmm_cuda_schedule for_any_strides(tmm_cuda_schedule s) {
    s.panels = TMM_MMA_STRIDED_PANELS;
    s.tokens = TMM_MMA_STRIDED_TOKENS;
    return s;
}

/* For the most tokens and any x, so that the answer depends on the weight alone. */
static bool has_room(tmm_cuda_schedule s, const tmm_cuda_layout *layout,
                     const tmm_device_info *info) {
    s.stages = fewest_stages(&s, layout);
    if (tmm_cuda_resident_blocks(&s, layout, s.tokens, info) < 1) return false;
    if (s.family != TMM_FAMILY_MMA) return true;
    s = for_any_strides(s);
    return tmm_cuda_resident_blocks(&s, layout, s.tokens, info) > 0;
}

/* Sets the deepest ring that lets `per_core` blocks share a multiprocessor, or else the shallowest
 * that works. */
static void choose_stages(tmm_cuda_schedule *s, const tmm_cuda_layout *layout, int64_t m,
                          int32_t per_core, const tmm_device_info *info) {
    const int32_t room = smaller(info->shared_bytes_per_core / per_core - TMM_RESERVED_SHARED_BYTES,
                                 info->shared_bytes_per_block);
    const int64_t chunks = chunks_of_block(s, layout);
    const bool shared = s->family != TMM_FAMILY_MMA;
    const int32_t step = shared ? s->slices : 1;
    const int32_t least = fewest_stages(s, layout);
    s->stages = shared ? smaller(chunks, TMM_RING_MAX_STAGES / step * step)
                       : smaller(tmm_ceil_div(chunks, s->slices), TMM_MMA_MAX_STAGES);
    const tmm_block_layout deepest = tmm_cuda_block_layout(s, layout, m);
    if (deepest.shared_bytes <= room || s->stages <= least) return;
    const int32_t excess = (int32_t)tmm_ceil_div(deepest.shared_bytes - room,
                                                 deepest.stage_bytes * (shared ? 1 : s->slices));
    const int32_t stages = (s->stages - excess) / step * step;
    s->stages = stages > least ? stages : least;
}

/* A fused norm sums its squares in an order that depends on the block, so it is not invariant. */
static bool is_fusable(const tmm_problem *p) {
    const tmm_operand *gains = &p->norm.weight;
    return gains->dtype == p->x.dtype && gains->column_stride == 1 &&
           (uintptr_t)gains->data % 16 == 0 && !(p->flags & TMM_BATCH_INVARIANT) &&
           !(p->packed.flags & TMM_HAS_GROUP_INDEX) && p->m <= MOST_NORMED_TOKENS &&
           p->m * p->k <= MOST_NORMED_VALUES && tmm_cuda_x_is_aligned(p);
}

static bool can_fuse_norm(tmm_cuda_schedule s, const tmm_problem *p, const tmm_cuda_layout *layout,
                          const tmm_device_info *info) {
    if ((s.family != TMM_FAMILY_TMA && s.family != TMM_FAMILY_ASYNC) || !is_fusable(p))
        return false;
    s.fuses_norm = true;
    s.stages = fewest_stages(&s, layout);
    return tmm_cuda_resident_blocks(&s, layout, p->m, info) > 0;
}

bool tmm_cuda_schedule_tactic(tmm_cuda_schedule *s, const tmm_cuda_tactic *t, const tmm_problem *p,
                              const tmm_device_info *info) {
    if (!can_fetch(t, p, info)) return false;
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(p);
    if (t->splits > 1 && (info->capability < TMM_HOPPER || layout.chunks < t->splits)) return false;
    *s = (tmm_cuda_schedule){
        .family = t->family,
        .panels = t->panels,
        .tokens = smaller(t->most_tokens, tmm_most_tokens(t->family, layout.encoding)),
        .splits = t->splits,
        .slices = t->slices,
        .sharers = 1,
        .lists_x = p->groups.listed_rows != NULL};
    const int32_t fewest_tokens = p->groups.table ? TMM_WIDE_TOKENS : TMM_GROUP;
    if (s->tokens < fewest_tokens || !has_room(*s, &layout, info)) return false;
    while (s->tokens > fewest_tokens && s->tokens / 2 >= p->m) s->tokens /= 2;
    if (t->family == TMM_FAMILY_MMA && !(tmm_cuda_x_is_aligned(p) && tmm_cuda_weight_is_aligned(p)))
        *s = for_any_strides(*s);
    if (s->tokens >= TMM_WIDE_TOKENS && tmm_cuda_x_access(p) == TMM_ACCESS_ROWS)
        s->sharers = t->sharers;
    s->fuses_norm = can_fuse_norm(*s, p, &layout, info);
    choose_stages(s, &layout, p->m, t->per_core, info);
    return true;
}
