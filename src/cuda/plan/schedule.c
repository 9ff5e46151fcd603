#include "cuda/plan/schedule.h"

enum { VECTOR_ELEMENTS = 8, BARRIER_BYTES = 8, SWIZZLE_BYTES = 1024, SQUARES_BYTES = 128 };

/* A tensor map takes byte strides below 2^40. */
static bool is_vector_stride(int64_t stride, int64_t least) {
    return stride >= least && stride < (INT64_C(1) << 39) && stride % VECTOR_ELEMENTS == 0;
}

static bool has_vector_lines(const tmm_operand *operand, int64_t batch, int64_t lines,
                             int64_t line_stride, int64_t length, int64_t element_stride) {
    return (uintptr_t)operand->data % 16 == 0 && (length == 1 || element_stride == 1) &&
           (lines == 1 || is_vector_stride(line_stride, length)) &&
           (batch == 1 || is_vector_stride(operand->batch_stride, 0));
}

static int64_t rows_of_x(const tmm_problem *p) { return p->groups.table ? p->groups.rows : p->m; }

tmm_access tmm_cuda_x_access(const tmm_problem *p) {
    if (p->groups.listed_rows) return TMM_ACCESS_LISTED;
    return has_vector_lines(&p->x, p->batch, rows_of_x(p), p->x.row_stride, p->k,
                            p->x.column_stride)
               ? TMM_ACCESS_ROWS
               : TMM_ACCESS_ELEMENTS;
}

tmm_access tmm_cuda_weight_access(const tmm_problem *p) {
    const tmm_operand *w = &p->weight;
    const int64_t matrices = p->groups.table ? p->groups.experts : p->batch;
    if (p->packed.format != TMM_FORMAT_PLAIN ||
        has_vector_lines(w, matrices, p->n, w->row_stride, p->k, w->column_stride)) {
        return TMM_ACCESS_ROWS;
    }
    const bool halves_aligned = p->gate != TMM_GATE_HALVES || p->n / 2 % VECTOR_ELEMENTS == 0;
    return halves_aligned &&
                   has_vector_lines(w, matrices, p->k, w->column_stride, p->n, w->row_stride)
               ? TMM_ACCESS_COLUMNS
               : TMM_ACCESS_ELEMENTS;
}

static bool has_near_rows(const tmm_operand *operand, int64_t rows) {
    return rows == 1 || operand->row_stride < (INT64_C(1) << 28);
}

bool tmm_cuda_weight_is_aligned(const tmm_problem *p) {
    return p->packed.format != TMM_FORMAT_PLAIN ||
           (p->k % VECTOR_ELEMENTS == 0 && tmm_cuda_weight_access(p) == TMM_ACCESS_ROWS &&
            has_near_rows(&p->weight, p->n));
}

bool tmm_cuda_x_is_aligned(const tmm_problem *p) {
    return p->k % VECTOR_ELEMENTS == 0 && tmm_cuda_x_access(p) == TMM_ACCESS_ROWS &&
           has_near_rows(&p->x, rows_of_x(p));
}

/* Puts `count` mailboxes (mailbox.cuh) after `used` bytes. */
static void add_mailboxes(tmm_block_layout *block, int32_t used, int32_t count,
                          int32_t bytes_each) {
    block->mailboxes = used;
    block->mailbox_barriers = used + count * bytes_each;
    block->shared_bytes = block->mailbox_barriers + count * BARRIER_BYTES;
}

/* The most panels whose totals one block of a cluster forms. */
static int32_t owned_panels(const tmm_cuda_schedule *s) {
    const int32_t run = tmm_owned_run(s->family, s->splits);
    const int32_t rest = s->panels % (run * s->splits);
    return s->panels / (run * s->splits) * run + (rest < run ? rest : run);
}

static int32_t lines_of(const tmm_cuda_layout *layout) {
    return tmm_traits_of(layout->encoding).chunk / TMM_LINE;
}

static void place_normed_x(tmm_block_layout *block, const tmm_cuda_schedule *s,
                           const tmm_cuda_layout *layout, int32_t m) {
    const int32_t lines = lines_of(layout) * layout->chunks;
    const int32_t own_lines = lines_of(layout) * (int32_t)tmm_ceil_div(layout->chunks, s->splits);
    block->x_line_bytes = m * TMM_ROW_BYTES;
    /* The last line is read as a whole tile. */
    block->gains = (lines - 1) * block->x_line_bytes + s->tokens * TMM_ROW_BYTES;
    block->squares = block->gains + own_lines * TMM_ROW_BYTES;
    block->weights = (int32_t)tmm_round_up(block->squares + m * SQUARES_BYTES, SWIZZLE_BYTES);
}

static tmm_block_layout ring_block(const tmm_cuda_schedule *s, const tmm_cuda_layout *layout,
                                   int64_t m) {
    const int32_t line_bytes = s->tokens * TMM_ROW_BYTES;
    const int32_t weight_bytes = s->panels * layout->unit_bytes;
    const int32_t x_bytes = s->fuses_norm ? 0 : lines_of(layout) * line_bytes;
    const int32_t consumers = s->slices * tmm_slice_warps(s->family, s->panels, s->tokens);
    tmm_block_layout block = {.warps = consumers + TMM_RING_OPERANDS * tmm_producers(s->family),
                              .stage_bytes = weight_bytes + x_bytes,
                              .weights = s->stages * x_bytes,
                              .x_line_bytes = line_bytes,
                              .x_ring_bytes = s->stages * x_bytes};
    if (s->fuses_norm) place_normed_x(&block, s, layout, (int32_t)m);
    const int32_t ring_bytes = block.weights + s->stages * weight_bytes;
    const int32_t sum_bytes = s->tokens / TMM_GROUP * TMM_FRAGMENT_BYTES; /* A warp's. */
    const int32_t mail_bytes = (s->splits * s->slices - 1) * sum_bytes;   /* For a panel. */
    /* Once the ring has been read, pairs of warps trade sums there, and the output is staged. */
    const bool pairs = tmm_pairs_warps(s->family, s->tokens);
    const int32_t reused_bytes =
        pairs ? consumers * sum_bytes / 2
              : (int32_t)tmm_ceil_div(s->panels, TMM_PANELS_PER_WARPGROUP) * line_bytes;
    /* There is room for mail too, unless another block may send some earlier. */
    const bool mail_in_ring = tmm_meets_at_end(s->family, s->tokens) && s->splits == 1;
    const int32_t late_bytes = reused_bytes + (mail_in_ring ? owned_panels(s) * mail_bytes : 0);
    block.ring_barriers = ring_bytes > late_bytes ? ring_bytes : late_bytes;
    const int32_t barrier_bytes = (s->lists_x ? 3 : 2) * s->stages * BARRIER_BYTES;
    add_mailboxes(&block, block.ring_barriers + (int32_t)tmm_round_up(barrier_bytes, 16),
                  owned_panels(s), mail_in_ring ? 0 : mail_bytes);
    if (mail_in_ring) block.mailboxes = reused_bytes;
    /* A warpgroup reads four plain panels in place, even where the last stage has fewer. */
    const int32_t read_bytes = ring_bytes + (-s->panels & 3) * TMM_WIDE_UNIT_BYTES;
    if (layout->encoding == TMM_ENCODING_PLAIN && block.shared_bytes < read_bytes)
        block.shared_bytes = read_bytes;
    return block;
}

static tmm_block_layout mma_block(const tmm_cuda_schedule *s, const tmm_cuda_layout *layout,
                                  int64_t m) {
    /* Only the tokens that exist take room. The padding keeps the banks of the swizzle. */
    const int32_t line_bytes = (m < s->tokens ? (int32_t)m : s->tokens) * TMM_ROW_BYTES;
    const int32_t x_bytes = lines_of(layout) * line_bytes;
    const int32_t used =
        x_bytes + (int32_t)tmm_round_up((int64_t)s->panels * layout->unit_bytes, TMM_ROW_BYTES);
    /* The last line of x is read as a whole tile, and the warp's sums reuse its ring. */
    const int32_t read = x_bytes - line_bytes + s->tokens * TMM_ROW_BYTES;
    tmm_block_layout block = {.warps = s->slices, .stage_bytes = used > read ? used : read};
    add_mailboxes(&block, s->slices * s->stages * block.stage_bytes,
                  owned_panels(s) * (s->tokens / TMM_GROUP), (s->splits - 1) * TMM_FRAGMENT_BYTES);
    return block;
}

tmm_block_layout tmm_cuda_block_layout(const tmm_cuda_schedule *s, const tmm_cuda_layout *layout,
                                       int64_t m) {
    return s->family == TMM_FAMILY_MMA ? mma_block(s, layout, m) : ring_block(s, layout, m);
}

int32_t tmm_cuda_resident_blocks(const tmm_cuda_schedule *s, const tmm_cuda_layout *layout,
                                 int64_t m, const tmm_device_info *info) {
    const tmm_block_layout block = tmm_cuda_block_layout(s, layout, m);
    const int32_t registers =
        tmm_registers(s->family, layout->encoding, s->panels, s->tokens, info->capability < 90);
    const int32_t by_registers = 4 * (TMM_REGISTERS_PER_LANE / registers) / block.warps;
    const int32_t by_memory =
        info->shared_bytes_per_core / (block.shared_bytes + TMM_RESERVED_SHARED_BYTES);
    return by_registers < by_memory ? by_registers : by_memory;
}
