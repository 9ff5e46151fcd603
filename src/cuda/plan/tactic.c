#include "cuda/plan/tactic.h"

static int32_t smaller(int64_t a, int64_t b) { return (int32_t)(a < b ? a : b); }

static bool can_run(const tmm_cuda_tactic *t, const tmm_problem *p, const tmm_device_info *info) {
    if (t->splits > 1 &&
        (info->capability < TMM_HOPPER || tmm_ceil_div(p->k, TMM_CHUNK) < t->splits))
        return false;
    if (t->family == TMM_FAMILY_MMA) return true;
    const tmm_access access = tmm_cuda_weight_access(p);
    return info->capability == TMM_HOPPER && p->k > 0 &&
           (access == TMM_ACCESS_ROWS ||
            (access == TMM_ACCESS_COLUMNS && t->panels == TMM_WGMMA_COLUMN_PANELS));
}

/* Sets the deepest ring that lets `per_core` blocks share a multiprocessor, or else the shallowest
 * that works. A wgmma ring that wraps around gives each slice its own stages, two at least. */
static void choose_stages(tmm_cuda_schedule *s, const tmm_cuda_layout *layout, int64_t m,
                          int32_t per_core, const tmm_device_info *info) {
    const int32_t room = smaller(info->shared_bytes_per_core / per_core - TMM_RESERVED_SHARED_BYTES,
                                 info->shared_bytes_per_block);
    const int64_t chunks = tmm_ceil_div(layout->chunks ? layout->chunks : 1, s->splits);
    const bool wgmma = s->family == TMM_FAMILY_WGMMA;
    const int32_t step = wgmma ? s->slices : 1;
    const int32_t least = wgmma ? 2 * s->slices : 1;
    s->stages = wgmma ? smaller(chunks, TMM_WGMMA_MAX_STAGES / step * step)
                      : smaller(tmm_ceil_div(chunks, s->slices), TMM_MMA_MAX_STAGES);
    const tmm_block_layout deepest = tmm_cuda_block_layout(s, layout->encoding, m);
    if (deepest.shared_bytes <= room || s->stages <= least) return;
    const int32_t excess = (int32_t)tmm_ceil_div(deepest.shared_bytes - room,
                                                 deepest.stage_bytes * (wgmma ? 1 : s->slices));
    const int32_t stages = (s->stages - excess) / step * step;
    s->stages = stages > least ? stages : least;
}

/* Every tactic of the table is small enough for the devices that can run it; a test checks that. */
bool tmm_cuda_schedule_tactic(tmm_cuda_schedule *s, const tmm_cuda_tactic *t, const tmm_problem *p,
                              const tmm_device_info *info) {
    if (!can_run(t, p, info)) return false;
    const tmm_cuda_layout layout = tmm_cuda_weight_layout(p);
    const int32_t most_tokens = smaller(t->most_tokens, TMM_WGMMA_MAX_TOKENS(layout.encoding));
    *s = (tmm_cuda_schedule){.family = t->family,
                             .panels = t->panels,
                             .tokens = TMM_GROUP,
                             .splits = t->splits,
                             .slices = t->slices,
                             .sharers = 1};
    while (s->tokens < p->m && s->tokens < most_tokens) s->tokens *= 2;
    if (t->family == TMM_FAMILY_MMA && !tmm_cuda_has_aligned_rows(p)) {
        s->panels = TMM_MMA_STRIDED_PANELS;
        s->tokens = TMM_MMA_STRIDED_TOKENS;
    }
    if (s->tokens >= TMM_WGMMA_WIDE_TOKENS && tmm_cuda_x_access(p) == TMM_ACCESS_ROWS) {
        s->sharers = t->sharers;
    }
    choose_stages(s, &layout, p->m, t->per_core, info);
    return true;
}
