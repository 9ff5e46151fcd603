#include "cuda/plan/schedule.h"

enum { VECTOR_ELEMENTS = 8, BARRIER_BYTES = 8 };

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

tmm_access tmm_cuda_x_access(const tmm_problem *p) {
    return has_vector_lines(&p->x, p->batch, p->m, p->x.row_stride, p->k, p->x.column_stride)
               ? TMM_ACCESS_ROWS
               : TMM_ACCESS_ELEMENTS;
}

tmm_access tmm_cuda_weight_access(const tmm_problem *p) {
    const tmm_operand *w = &p->weight;
    if (p->packed.format != TMM_FORMAT_PLAIN ||
        has_vector_lines(w, p->batch, p->n, w->row_stride, p->k, w->column_stride)) {
        return TMM_ACCESS_ROWS;
    }
    const bool halves_aligned = !p->gate || p->n / 2 % VECTOR_ELEMENTS == 0;
    return halves_aligned &&
                   has_vector_lines(w, p->batch, p->k, w->column_stride, p->n, w->row_stride)
               ? TMM_ACCESS_COLUMNS
               : TMM_ACCESS_ELEMENTS;
}

static bool has_near_rows(const tmm_operand *operand, int64_t rows) {
    return rows == 1 || operand->row_stride < (INT64_C(1) << 28);
}

bool tmm_cuda_has_aligned_rows(const tmm_problem *p) {
    return p->k % VECTOR_ELEMENTS == 0 && tmm_cuda_x_access(p) == TMM_ACCESS_ROWS &&
           tmm_cuda_weight_access(p) == TMM_ACCESS_ROWS && has_near_rows(&p->x, p->m) &&
           (p->packed.format != TMM_FORMAT_PLAIN || has_near_rows(&p->weight, p->n));
}

/* Puts `count` mailboxes (mailbox.cuh) after `used` bytes. */
static void add_mailboxes(tmm_block_layout *block, int32_t used, int32_t count,
                          int32_t bytes_each) {
    block->mailboxes = used;
    block->mailbox_barriers = used + count * bytes_each;
    block->shared_bytes = block->mailbox_barriers + count * BARRIER_BYTES;
}

tmm_block_layout tmm_cuda_block_layout(const tmm_cuda_schedule *s, tmm_encoding encoding,
                                       int64_t m) {
    const int32_t weight_bytes = s->panels * TMM_UNIT_BYTES(encoding);
    const int32_t groups = s->tokens / TMM_GROUP;
    const int32_t run = TMM_OWNED_RUN(s->family, s->splits);
    const int32_t rest = s->panels % (run * s->splits);
    const int32_t own_panels = s->panels / (run * s->splits) * run + (rest < run ? rest : run);
    tmm_block_layout block = {0};
    if (s->family == TMM_FAMILY_WGMMA) {
        block.warps = s->slices * (int32_t)tmm_round_up(s->panels, TMM_PANELS_PER_WARPGROUP) +
                      TMM_WGMMA_PRODUCERS;
        block.stage_bytes = weight_bytes + s->tokens * TMM_ROW_BYTES;
        const int32_t ring_bytes = s->stages * block.stage_bytes;
        const int32_t output_bytes = /* It is staged in the ring's place. */
            (int32_t)tmm_ceil_div(s->panels, TMM_PANELS_PER_WARPGROUP) * s->tokens * TMM_ROW_BYTES;
        block.ring_barriers = ring_bytes > output_bytes ? ring_bytes : output_bytes;
        add_mailboxes(&block, block.ring_barriers + 2 * s->stages * BARRIER_BYTES, own_panels,
                      (s->splits * s->slices - 1) * groups * TMM_FRAGMENT_BYTES);
        /* A warpgroup reads four plain panels in place, even where the last stage has fewer. */
        const int32_t read_bytes = ring_bytes + (-s->panels & 3) * TMM_WIDE_UNIT_BYTES;
        if (encoding == TMM_ENCODING_PLAIN && block.shared_bytes < read_bytes)
            block.shared_bytes = read_bytes;
        return block;
    }
    /* Only the tokens that exist take room. The padding keeps the banks of the swizzle. */
    const int32_t tokens = m < s->tokens ? (int32_t)m : s->tokens;
    block.warps = s->slices;
    block.stage_bytes = tokens * TMM_ROW_BYTES + (int32_t)tmm_round_up(weight_bytes, TMM_ROW_BYTES);
    /* Enough for reading a whole tile of x, and for the warp's sums, which reuse its ring. */
    if (block.stage_bytes < s->tokens * TMM_ROW_BYTES)
        block.stage_bytes = s->tokens * TMM_ROW_BYTES;
    add_mailboxes(&block, s->slices * s->stages * block.stage_bytes, own_panels * groups,
                  (s->splits - 1) * TMM_FRAGMENT_BYTES);
    return block;
}

int32_t tmm_cuda_resident_blocks(const tmm_cuda_schedule *s, tmm_encoding encoding, int64_t m,
                                 const tmm_device_info *info) {
    const tmm_block_layout block = tmm_cuda_block_layout(s, encoding, m);
    const int32_t registers = s->family == TMM_FAMILY_WGMMA
                                  ? TMM_WGMMA_REGISTERS(encoding, s->tokens)
                                  : TMM_MMA_REGISTERS(encoding, s->panels, s->tokens);
    const int32_t by_registers = 4 * (TMM_REGISTERS_PER_LANE / registers) / block.warps;
    const int32_t by_memory =
        info->shared_bytes_per_core / (block.shared_bytes + TMM_RESERVED_SHARED_BYTES);
    return by_registers < by_memory ? by_registers : by_memory;
}
