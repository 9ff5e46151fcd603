/* The way from a problem to the kernels.
 *
 * multiply.c cuts x into panels of up to 128 rows, and the weight into blocks that threads share
 * out. A walk takes one block through the kernel that suits how the weight is stored.
 */
#ifndef TMM_CPU_WALKS_WALK_H
#define TMM_CPU_WALKS_WALK_H

#include "cpu/kernels/kernels.h"

/* Each is named for its kernel. The first two share their code, and so do the last two. */
typedef enum tmm_walk {
    TMM_WALK_ROWS,
    TMM_WALK_OUTER,
    TMM_WALK_COLUMNS,
    TMM_WALK_BANDS,
    TMM_WALK_DIGITS
} tmm_walk;

static inline bool walks_bands(tmm_walk walk) {
    return walk == TMM_WALK_BANDS || walk == TMM_WALK_DIGITS;
}

#define TMM_PANEL_ROWS 128

/* Rows of x in the form that the kernels read: chunk after chunk of columns. */
typedef struct tmm_panel {
    const tmm_problem *problem;
    const tmm_kernels *kernels;
    tmm_walk walk;
    int64_t batch, first_row, rows;
    int64_t group, padded_rows; /* The second is a multiple of the first. */
    int64_t chunk;
    char *x;
    float *x_sums;        /* See tmm_band_tile; NULL for a weight without offsets. */
    tmm_digits *digits;   /* Likewise; NULL in other walks. */
    const int32_t *order; /* See column_at. */
    float norm_factors[TMM_PANEL_ROWS];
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

/* Sums of consecutive rows and outputs. */
#define TMM_LINES 4
typedef float tmm_lines[TMM_LINES][TMM_FINISH_WIDTH];

/* One thread's buffers, which are too large for a small stack. */
typedef union tmm_room {
    tmm_row_tile row_tile;
    uint16_t column_tiles[2][TMM_MAX_DEPTH * TMM_TILE * TMM_MAX_LANES];
    uint8_t band_stage[TMM_BAND_STAGE_BYTES];
    tmm_lines lines[2]; /* Once the walk is over. */
} tmm_room;

/* Weight rows [first, first + count): at most TMM_FINISH_WIDTH, except in the column walk. */
typedef struct tmm_block {
    int64_t first, count;
    float *sums; /* In the walk's own order. Zero at first, if the kernel needs that. */
    tmm_room *room;
} tmm_block;

void tmm_walk_rows(const tmm_panel *panel, const tmm_block *block);
void tmm_walk_columns(const tmm_panel *panel, const tmm_block *block);
void tmm_walk_bands(const tmm_panel *panel, const tmm_block *block);

/* How many sums the band walk keeps for each row of x. */
int64_t tmm_band_sums_pitch(const tmm_kernels *kernels, int64_t count);

/* These put in order the block's sums from `row` of x, and from its weight row `first`, on. */
void tmm_collect_rows(tmm_lines lines, const tmm_panel *panel, const tmm_block *block, int64_t row,
                      int64_t first);
void tmm_collect_columns(tmm_lines lines, const tmm_panel *panel, const tmm_block *block,
                         int64_t row, int64_t first);
void tmm_collect_bands(tmm_lines lines, const tmm_panel *panel, const tmm_block *block, int64_t row,
                       int64_t first);

#endif
