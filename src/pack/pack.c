/* Planning, packing and repacking, one matrix of a stack at a time. Layouts are the backends'. */
#include <stdlib.h>

#include "backend/lookup.h"
#include "error/fail.h"
#include "pack/lock.h"
#include "pack/part_values.h"
#include "tensor/layout.h"

static tmm_pack_source source_of_expert(const tmm_source *source, int64_t expert) {
    tmm_pack_source one = source->lowered;
    one.weight = tmm_operand_of_expert(one.weight, expert);
    one.scale = tmm_operand_of_expert(one.scale, expert);
    one.zero = tmm_operand_of_expert(one.zero, expert);
    one.row_scale = tmm_operand_of_expert(one.row_scale, expert);
    return one;
}

/* The matrices of a stack share one format, and each gets the room that the largest needs. */
static tmm_status plan_matrices(tmm_weight *plan, const tmm_source *source,
                                const tmm_backend *backend, tmm_error *err) {
    int64_t largest = 0;
    for (int64_t expert = 0; expert < tmm_matrix_count(plan); expert++) {
        const tmm_pack_source one = source_of_expert(source, expert);
        tmm_weight matrix = tmm_expert_of(plan, expert);
        TMM_TRY(backend->pack_plan(&matrix, &one, err));
        if (matrix.format != plan->format || matrix.nbytes > largest) largest = matrix.nbytes;
        plan->format = matrix.format;
        if (!tmm_format_of(plan->format)->size_varies) break;
    }
    plan->nbytes = largest;
    if (!plan->experts) return TMM_OK;
    const int64_t stride = (largest + TMM_EXPERT_ALIGNMENT - 1) & -(int64_t)TMM_EXPERT_ALIGNMENT;
    if (!__builtin_mul_overflow(stride, plan->experts, &plan->nbytes)) return TMM_OK;
    return TMM_FAIL(err, OUT_OF_MEMORY, INT64_MAX, "a stack of experts");
}

tmm_status tmm_weight_plan(tmm_weight *packed, const tmm_tensor *weight,
                           const tmm_pack_options *options, tmm_error *err) {
    if (!packed) return TMM_FAIL(err, NULL_ARGUMENT, "packed");
    if (!options) return TMM_FAIL(err, NULL_ARGUMENT, "options");
    tmm_source source;
    TMM_TRY(tmm_read_source(&source, weight, options, NULL, err));
    const tmm_backend *backend;
    TMM_TRY(tmm_find_backend(&backend, weight->device, err));
    if (weight->device.type == TMM_CUDA && !source.options.workspace) {
        return TMM_FAIL(err, NULL_ARGUMENT, "options->workspace");
    }
    tmm_column_order order;
    const tmm_status status = tmm_order_columns(&order, &source, backend, err);
    free(order.columns);
    TMM_TRY(status);
    tmm_weight plan = source.packed;
    plan.flags = order.moves_columns ? TMM_HAS_GROUP_INDEX : 0;
    TMM_TRY(plan_matrices(&plan, &source, backend, err));
    return tmm_write_packed(packed, &plan, err);
}

typedef struct writer {
    const tmm_backend *backend;
    tmm_weight packed;
    tmm_source source;
    tmm_column_order order;
} writer;

static tmm_status visit_matrices(const writer *self, bool replaces, bool only_checks,
                                 tmm_error *err) {
    const int64_t count = tmm_matrix_count(&self->packed);
    for (int64_t expert = 0; expert < count; expert++) {
        const tmm_weight matrix = tmm_expert_of(&self->packed, expert);
        tmm_pack_source one = source_of_expert(&self->source, expert);
        if (matrix.flags & TMM_HAS_GROUP_INDEX) {
            one.order = self->order.columns + expert * self->order.expert_stride;
        }
        one.replaces = replaces;
        one.only_checks = only_checks;
        one.more_follow = expert + 1 < count;
        TMM_TRY(self->backend->pack(&matrix, &one, err));
        if (!matrix.nbytes) break; /* However many there are, all are empty. */
    }
    return TMM_OK;
}

static tmm_status replace_matrices(const writer *self, tmm_error *err) {
    /* One matrix that does not fit must not leave those before it replaced. */
    const bool checks_first = self->packed.experts > 1 && self->source.format->size_varies;
    tmm_begin_writing(self->packed.device);
    tmm_status status = checks_first ? visit_matrices(self, true, true, err) : TMM_OK;
    if (status == TMM_OK) status = visit_matrices(self, true, false, err);
    tmm_end_writing(self->packed.device);
    return status;
}

static tmm_status write_in_order(const writer *self, bool replaces, tmm_error *err) {
    static const char *const columns[] = {"in order", "reordered by a group_index"};
    const bool has_index = self->packed.flags & TMM_HAS_GROUP_INDEX;
    if (has_index ? !self->order.columns : self->order.moves_columns) {
        return TMM_FAIL(err, REPACK_MISMATCH, "columns", columns[!has_index], columns[has_index]);
    }
    return replaces ? replace_matrices(self, err) : visit_matrices(self, false, false, err);
}

static tmm_status write_values(const tmm_weight *packed, const tmm_tensor *weight,
                               const tmm_pack_options *options, bool replaces, tmm_error *err) {
    writer self;
    TMM_TRY(tmm_open_packed(&self.packed, &self.backend, packed, err));
    TMM_TRY(tmm_read_source(&self.source, weight, options, &self.packed, err));
    TMM_TRY(tmm_check_zeros(&self.source, self.backend, err));
    tmm_status status = tmm_order_columns(&self.order, &self.source, self.backend, err);
    if (status == TMM_OK) status = write_in_order(&self, replaces, err);
    free(self.order.columns);
    return status;
}

tmm_status tmm_weight_pack(const tmm_weight *packed, const tmm_tensor *weight,
                           const tmm_pack_options *options, tmm_error *err) {
    return write_values(packed, weight, options, false, err);
}

tmm_status tmm_weight_repack(const tmm_weight *packed, const tmm_tensor *weight,
                             const tmm_pack_options *options, tmm_error *err) {
    return write_values(packed, weight, options, true, err);
}
