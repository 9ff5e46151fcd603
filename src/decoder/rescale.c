/* tmm_rescale, and tmm_embed, which is the same work on chosen rows. */
#include <math.h>

#include "backend/options.h"
#include "decoder/operations.h"
#include "gemm/overlap.h"
#include "pack/check.h"

/* An input that is the very same view as out is read before it is written. */
static tmm_named unless_same(const tmm_tensor *input, const char *name, const tmm_tensor *out) {
    return (tmm_named){input && tmm_same_view(input, out) ? NULL : input, name};
}

tmm_status tmm_lower_rescale(tmm_rescale_problem *problem, const tmm_checker *checker,
                             const tmm_tensor *out, const tmm_tensor *x,
                             const tmm_rescale_options *options) {
    const tmm_named alike[] = {{options->factors, "factors"}, {options->residual, "residual"}};
    TMM_TRY(tmm_check_array(checker, out, "out", x->dtype, 2, x->shape));
    for (size_t i = 0; i < 2; i++) {
        if (!alike[i].tensor) continue;
        TMM_TRY(tmm_check_array(checker, alike[i].tensor, alike[i].name, x->dtype, 2, x->shape));
    }
    TMM_TRY(tmm_check_number(checker, options->scale, "scale", -INFINITY));
    TMM_TRY(tmm_check_number(checker, options->cap, "cap", 0));
    TMM_TRY(tmm_check_flags(checker, options->flags, TMM_NO_PDL));
    *problem = (tmm_rescale_problem){.rows = x->shape[0],
                                     .width = x->shape[1],
                                     .x = tmm_rows_of(x),
                                     .factors = tmm_rows_of(options->factors),
                                     .residual = tmm_rows_of(options->residual),
                                     .out = tmm_rows_of(out),
                                     .x_rows = x->shape[0],
                                     .scale = tmm_or_one(options->scale),
                                     .cap = options->cap,
                                     .flags = options->flags};
    TMM_TRY(tmm_lower_rms(checker, &problem->norm, options->norm, "norm", problem->width));
    const tmm_named inputs[] = {unless_same(x, "x", out),
                                unless_same(options->factors, "factors", out),
                                unless_same(options->residual, "residual", out),
                                {options->norm.weight, "norm"}};
    return tmm_check_target(checker, (tmm_named){out, "out"}, inputs, 4);
}

tmm_status tmm_rescale(const tmm_tensor *out, const tmm_tensor *x,
                       const tmm_rescale_options *options, tmm_error *err) {
    tmm_rescale_options own;
    TMM_TRY(tmm_read_options(&own, sizeof own, sizeof own, options, err));
    tmm_checker checker;
    TMM_TRY(tmm_start_checking(&checker, x, "x", 2, "[rows, width]", true, err));
    tmm_rescale_problem problem;
    TMM_TRY(tmm_lower_rescale(&problem, &checker, out, x, &own));
    if (!tmm_element_count(x)) return TMM_OK;
    return checker.backend->rescale(&problem, &checker.info, own.stream, err);
}

tmm_status tmm_projection_size(int64_t size[2], const tmm_projection *projection, const char *name,
                               tmm_error *err) {
    if (projection->packed) {
        tmm_weight packed;
        const tmm_backend *backend = NULL;
        TMM_TRY(tmm_open_packed(&packed, &backend, projection->packed, err));
        size[0] = packed.n, size[1] = packed.k;
        return TMM_OK;
    }
    const tmm_tensor *plain = projection->plain;
    TMM_TRY(tmm_check_tensor(plain, name, err));
    if (plain->ndim != 2) {
        return TMM_FAIL(err, DIMENSION_COUNT, name, tmm_shape_text(plain).text, "[n, k]");
    }
    size[0] = plain->shape[0], size[1] = plain->shape[1];
    return TMM_OK;
}

tmm_status tmm_check_embedding(const tmm_checker *checker, const tmm_projection *table,
                               const tmm_tensor *tokens, float scale) {
    const tmm_tensor *out = checker->first;
    int64_t size[2];
    if (!table) return TMM_FAIL(checker->err, NULL_ARGUMENT, "table");
    TMM_TRY(tmm_projection_size(size, table, "table", checker->err));
    TMM_TRY(tmm_check_array(checker, tokens, "tokens", TMM_I64, 1, (int64_t[]){-1}));
    TMM_TRY(tmm_check_array(checker, out, checker->first_name, out->dtype, 2,
                            (int64_t[]){tokens->shape[0], size[1]}));
    if (!table->packed)
        TMM_TRY(tmm_check_array(checker, table->plain, "table", out->dtype, 2, size));
    TMM_TRY(tmm_check_number(checker, scale, "scale", -INFINITY));
    const tmm_named inputs[] = {{tokens, "tokens"}, {table->packed ? NULL : table->plain, "table"}};
    return tmm_check_target(checker, (tmm_named){out, checker->first_name}, inputs, 2);
}

tmm_status tmm_embed(const tmm_tensor *out, const tmm_projection *table, const tmm_tensor *tokens,
                     float scale, void *stream, tmm_error *err) {
    tmm_checker checker;
    TMM_TRY(tmm_start_checking(&checker, out, "out", 2, "[tokens, width]", false, err));
    TMM_TRY(tmm_check_embedding(&checker, table, tokens, scale));
    if (!tmm_element_count(out)) return TMM_OK;
    tmm_rescale_problem problem = {.rows = out->shape[0],
                                   .width = out->shape[1],
                                   .x = tmm_rows_of(out),
                                   .out = tmm_rows_of(out),
                                   .x_rows = out->shape[0],
                                   .scale = tmm_or_one(scale)};
    if (table->packed) {
        TMM_TRY(tmm_weight_unpack(out, table->packed, tokens, stream, err));
        if (problem.scale == 1) return TMM_OK;
    } else {
        problem.x = tmm_rows_of(table->plain), problem.x_rows = table->plain->shape[0];
        problem.picks = tokens->data, problem.flags = TMM_NO_PDL;
        for (int64_t i = 0; out->device.type == TMM_CPU && i < problem.rows; i++) {
            if (problem.picks[i] >= 0 && problem.picks[i] < problem.x_rows) continue;
            return TMM_FAIL(err, UNPACK_ROW, i, problem.picks[i], problem.x_rows);
        }
    }
    return checker.backend->rescale(&problem, &checker.info, stream, err);
}
