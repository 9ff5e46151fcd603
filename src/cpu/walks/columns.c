/* Takes a block of a [k, n] weight through the column kernel, sweeping along a few rows at a time.
 */
#include "cpu/common/gather.h"
#include "cpu/walks/walk.h"

/* Few rows at once suit the memory; more spare loading and storing the sums of a tall x. */
#define SHALLOW_DEPTH 8

void tmm_walk_columns(const tmm_panel *panel, const tmm_block *block) {
    const tmm_problem *const problem = panel->problem;
    const tmm_kernels *const kernels = panel->kernels;
    const tmm_operand *const weight = &problem->weight;
    const int64_t strip = TMM_TILE * kernels->lanes;
    const bool is_tall = panel->rows > 8;
    const int64_t depth = is_tall ? TMM_MAX_DEPTH : SHALLOW_DEPTH;
    const int64_t ahead = is_tall ? 192 : 384; /* Columns, to fetch. */
    const int64_t to_next_sweep = depth * weight->column_stride - round_up(block->count, strip);
    uint16_t *const stage = block->room->column_tiles[0];

    for (int64_t k = 0; k < problem->k; k += depth) {
        const int64_t rows = min64(depth, problem->k - k);
        const char *const x =
            chunk_of_x(panel, k - k % TMM_STEP) + k % TMM_STEP * kernels->term_bytes;
        for (int64_t j = 0; j < block->count; j += strip) {
            const int64_t columns = min64(strip, block->count - j);
            tmm_column_tile tile = {.weights = (const uint16_t *)weight->data +
                                               offset_of(weight, panel->batch, block->first + j, k),
                                    .stride = weight->column_stride,
                                    .depth = round_up(rows, 2),
                                    .next_row_bytes = weight->column_stride * 2,
                                    .copy = block->room->column_tiles[1]};
            const bool wraps = j + ahead >= block->count;
            const int64_t next = ahead + (wraps ? to_next_sweep : 0);
            tile.next = (uintptr_t)tile.weights + (uintptr_t)(next * 2);
            const bool is_partial = columns < strip || rows < tile.depth;
            if (is_partial || weight->row_stride != 1) {
                if (is_partial) memset(stage, 0, (size_t)(tile.depth * strip) * sizeof *stage);
                gather(stage, strip, tile.weights, tile.stride, weight->row_stride, rows, columns,
                       sizeof *stage);
                tile.weights = stage;
                tile.stride = strip;
            }
            kernels->multiply_columns(block->sums + j * panel->padded_rows, x, panel->rows,
                                      problem->x.dtype, &tile);
        }
    }
}

/* bf16 is widened within 128-bit lanes, so a pair of vectors holds alternate fours of columns. */
static void collect_line(float *line, const tmm_panel *panel, const tmm_block *block, int64_t row,
                         int64_t first) {
    const int lanes = panel->kernels->lanes;
    const bool alternates = panel->problem->x.dtype == TMM_BF16;
    const int64_t strip = TMM_TILE * panel->kernels->lanes;
    for (int64_t j = 0; j < min64(TMM_FINISH_WIDTH, block->count - first); j += strip) {
        const float *const sums = block->sums + (first + j) * panel->padded_rows + row * strip;
        for (int pair = 0; pair < strip; pair += 2 * lanes) {
            for (int i = 0; i < 2 * lanes; i += 4) {
                const int place = alternates ? i / 8 * 4 + i / 4 % 2 * lanes : i;
                memcpy(line + j + pair + i, sums + pair + place, 4 * sizeof *line);
            }
        }
    }
}

void tmm_collect_columns(tmm_lines lines, const tmm_panel *panel, const tmm_block *block,
                         int64_t row, int64_t first) {
    for (int64_t i = 0; i < min64(TMM_LINES, panel->rows - row); i++) {
        collect_line(lines[i], panel, block, row + i, first);
    }
}
