// The tile scheduler: which rows of which weight, which tokens and which range of k a block takes.
//
// Along x, the grid has a cluster of splits for each tile of tokens. Along y it has the tiles of
// panels, and along z the batches or, for experts, the groups of rows.
#pragma once

#include "cuda/common/arguments.cuh"

namespace tmm {

struct Tile {
    int split, sharer, batch;
    int expert = 0;
    bool spare;              // It only fills up a cluster, and repeats the last panel.
    int first_panel, panels; // Without those past the end of the weight.
    int first_token, tokens; // Likewise. Only a group can leave a block without tokens.
    int first_chunk, chunks;

    // Only the instances that are built `for_groups` spend registers on them.
    TMM_DEVICE Tile(const Arguments &a, int tile_panels, int tile_tokens, bool for_groups)
        : split(place_in_cluster().x),
          sharer(place_in_cluster().y),
          batch(a.first_batch + blockIdx.z),
          spare(static_cast<int>(a.first_row_tile + blockIdx.y) * tile_panels >= a.panels),
          first_panel(
              min(static_cast<int>(a.first_row_tile + blockIdx.y) * tile_panels, a.panels - 1)),
          panels(min(tile_panels, a.panels - first_panel)),
          first_token(cluster_index_x() * tile_tokens),
          tokens(min(tile_tokens, a.m - first_token)),
          first_chunk(split * a.chunks_per_split + min(split, a.longer_splits)),
          chunks(a.chunks_per_split + (split < a.longer_splits)) {
        if (!for_groups || !a.grouped) return;
        wait_for_previous_kernel();
        const int4 group = reinterpret_cast<const int4 *>(a.groups)[batch]; // A tmm_row_group.
        batch = expert = group.x;
        tokens = min(tile_tokens, group.z - first_token);
        first_token += group.y;
    }

    TMM_DEVICE int first_row() const { return first_panel * TMM_HALF_PANEL; }

    // A panel past the end of the tile repeats the last one, whose trailer is real. Its sums are
    // dropped.
    TMM_DEVICE int existing(int panel) const { return min(panel, panels - 1); }

    TMM_DEVICE PackedWeight packed(const Arguments &a) const {
        return {&a.matrix, expert * a.weight.batch_stride};
    }
};

} // namespace tmm
