/* The way from a problem to the kernels.
 *
 * multiply.c cuts x into panels of up to 128 rows, and the weight into blocks that threads share
 * out. A walk takes one block through the kernel that suits how the weight is stored.
 */
#ifndef TMM_CPU_MULTIPLY_H
#define TMM_CPU_MULTIPLY_H

#include "cpu/kernels/kernels.h"

/* The first two walk along a weight's rows, each with the kernel of its name. */
typedef enum tmm_walk { TMM_WALK_ROWS, TMM_WALK_OUTER, TMM_WALK_COLUMNS } tmm_walk;

/* Rows of x in the form that the kernels read: chunk after chunk of columns. */
typedef struct tmm_panel {
    const tmm_problem *problem;
    const tmm_kernels *kernels;
    tmm_walk walk;
    int64_t batch, first_row, rows;
    int64_t group, padded_rows; /* The second is a multiple of the first. */
    int64_t chunk;
    char *x;
} tmm_panel;

static inline int64_t whole_step_columns(const tmm_panel *panel) {
    return panel->problem->k / TMM_STEP * TMM_STEP;
}

/* Where the chunk that starts at `column` ends. Columns past the last whole step form their own. */
static inline int64_t chunk_end(const tmm_panel *panel, int64_t column) {
    const int64_t whole = whole_step_columns(panel);
    return column < whole ? min64(column + panel->chunk, whole) : panel->problem->k;
}

static inline char *chunk_of_x(const tmm_panel *panel, int64_t column) {
    return panel->x + column * panel->padded_rows * panel->kernels->term_bytes;
}

/* A piece is one chunk of one group of rows. */
int64_t tmm_panel_pieces(const tmm_panel *panel);
/* A tmm_loop_body, whose context is the panel. */
void tmm_prepare_pieces(void *context, int64_t begin, int64_t end, int32_t worker);

/* Outputs [first, first + count) of a panel. */
typedef struct tmm_block {
    int64_t first, count;
    float *sums; /* In the walk's own order. Zero at first, if the kernel needs that. */
} tmm_block;

void tmm_walk_rows(const tmm_panel *panel, const tmm_block *block);
void tmm_walk_columns(const tmm_panel *panel, const tmm_block *block);

/* A block of the row walk has at most this many outputs. */
#define TMM_ROW_BLOCK TMM_FINISH_WIDTH

/* Sums of consecutive rows and outputs. */
#define TMM_LINES 4
typedef float tmm_lines[TMM_LINES][TMM_FINISH_WIDTH];

/* These put the sums from `row` on in order: all of the block's, or those from `first` on. */
void tmm_collect_rows(tmm_lines lines, const tmm_panel *panel, const tmm_block *block, int64_t row);
void tmm_collect_columns(tmm_lines lines, const tmm_panel *panel, const tmm_block *block,
                         int64_t row, int64_t first);

tmm_status tmm_multiply_panels(const tmm_problem *problem, const tmm_kernels *kernels,
                               tmm_walk walk, int32_t threads, tmm_error *err);

#endif
