#include "cpu/decoder/decoder.h"
#include "cpu/decoder/spans.h"
#include "cpu/threads/threads.h"

enum { VALUES_PER_THREAD = 1 << 14 };

static float mean_square_of(const tmm_rescale_problem *p, int64_t x_offset) {
    float sum = 0;
    for (int64_t first = 0; first < p->width; first += SPAN) {
        const int64_t count = min64(SPAN, p->width - first);
        float values[SPAN];
        load_floats(values, &p->x, x_offset + first, count);
        sum += sum_of_squares(values, count);
    }
    return sum / (float)p->width;
}

static void rescale_row(const tmm_rescale_problem *p, int64_t row) {
    const int64_t x_offset = offset_of(&p->x, 0, p->picks ? p->picks[row] : row, 0);
    const float mean_square = p->norm.weight.dtype ? mean_square_of(p, x_offset) : 0;
    for (int64_t first = 0; first < p->width; first += SPAN) {
        const int64_t count = min64(SPAN, p->width - first);
        float values[SPAN], others[SPAN];
        load_floats(values, &p->x, x_offset + first, count);
        if (p->norm.weight.dtype) apply_norm(values, first, count, &p->norm, mean_square);
        scale_and_cap(values, count, p->scale, p->cap);
        if (p->factors.dtype) {
            load_floats(others, &p->factors, offset_of(&p->factors, 0, row, first), count);
            for (int64_t i = 0; i < count; i++) values[i] *= others[i];
        }
        if (p->residual.dtype) {
            load_floats(others, &p->residual, offset_of(&p->residual, 0, row, first), count);
            for (int64_t i = 0; i < count; i++) values[i] += others[i];
        }
        store_floats(&p->out, offset_of(&p->out, 0, row, first), values, count);
    }
}

static void rescale_rows(void *problem, int64_t begin, int64_t end, int32_t worker) {
    (void)worker;
    for (int64_t row = begin; row < end; row++) rescale_row(problem, row);
}

tmm_status tmm_cpu_rescale(const tmm_rescale_problem *problem, const tmm_device_info *info,
                           void *stream, tmm_error *err) {
    (void)stream, (void)err;
    tmm_parallel_for(info->cores, problem->rows, ceil_div(VALUES_PER_THREAD, problem->width),
                     rescale_rows, (void *)problem);
    return TMM_OK;
}
