/* Matrices and calls for the tests of the CPU backend. */
#ifndef TMM_TESTS_CPU_FIXTURE_H
#define TMM_TESTS_CPU_FIXTURE_H

#include "check.h"
#include "cpu/common/numbers.h"
#include "cpu/machine.h"

/* Every byte outside a view. It makes a NaN in each dtype, so a stray read shows in the result. */
#define POISON 0xFF

static _Thread_local uint64_t random_state = 1;

static inline int64_t random_below(int64_t bound) {
    random_state = random_state * UINT64_C(6364136223846793005) + 1;
    return (int64_t)(random_state >> 33) % bound;
}

#define PICK(...)                                  \
    ((const int64_t[]){__VA_ARGS__})[random_below( \
        (int64_t)(sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))]

static inline float small_integer(void) { return (float)(random_below(7) - 3); }

/* Bell-shaped, with deviation 0.02, as weights are. */
static inline float weight_like(void) {
    const int64_t sum = random_below(1 << 20) + random_below(1 << 20) + random_below(1 << 20);
    return ((float)sum * 0x1p-20F - 1.5F) * 0.04F;
}

typedef enum arrangement { DENSE, PADDED, TRANSPOSED, SPREAD, REVERSED, ARRANGEMENTS } arrangement;

static inline arrangement any_arrangement(void) { return (arrangement)random_below(ARRANGEMENTS); }

typedef struct matrix {
    tmm_operand view;
    int64_t batch, rows, columns;
    uint8_t *storage;
    int64_t bytes;
} matrix;

static inline matrix new_matrix(tmm_dtype dtype, int64_t batch, int64_t rows, int64_t columns,
                                arrangement how) {
    const int64_t size = (int64_t)tmm_dtype_size(dtype);
    const int64_t margin = how == DENSE ? 0 : 1 + random_below(9);
    const int64_t step = how == SPREAD ? 2 : 1;
    const int64_t pitch = (how == TRANSPOSED ? rows : columns * step) + margin;
    const int64_t plane = pitch * (how == TRANSPOSED ? columns : rows) + margin;
    matrix made = {{NULL, dtype, plane, pitch, step}, batch, rows, columns, NULL,
                   (batch * plane + margin) * size};
    made.storage = malloc((size_t)max64(made.bytes, 1));
    CHECK(made.storage);
    memset(made.storage, POISON, (size_t)made.bytes);
    made.view.data = made.storage + margin * size;
    if (how == TRANSPOSED) made.view.row_stride = 1, made.view.column_stride = pitch;
    if (how == REVERSED && rows > 0 && columns > 0) {
        made.view.data = (char *)made.view.data + ((rows - 1) * pitch + columns - 1) * size;
        made.view.row_stride = -pitch, made.view.column_stride = -1;
    }
    return made;
}

static inline int64_t element_count(const matrix *of) { return of->batch * of->rows * of->columns; }

/* The offset of the element that is `index`th in row-major order. */
static inline int64_t nth(const matrix *of, int64_t index) {
    return offset_of(&of->view, index / of->columns / of->rows, index / of->columns % of->rows,
                     index % of->columns);
}

static inline void *element(const matrix *of, int64_t index) {
    return (char *)of->view.data + nth(of, index) * (int64_t)tmm_dtype_size(of->view.dtype);
}

static inline float value_at(const matrix *of, int64_t index) {
    return load_float(&of->view, nth(of, index));
}

static inline void set_value(const matrix *of, int64_t index, float value) {
    if (of->view.dtype == TMM_F8_E4M3FN) {
        *(uint8_t *)element(of, index) = narrow_e4m3(value);
    } else if (of->view.dtype == TMM_F8_E8M0FNU) {
        *(uint8_t *)element(of, index) = (uint8_t)(bits_of_float(value) >> 23);
    } else {
        store_float(&of->view, nth(of, index), value);
    }
}

static inline matrix filled(matrix blank, float (*draw)(void)) {
    for (int64_t i = 0; i < element_count(&blank); i++) set_value(&blank, i, draw());
    return blank;
}

static inline bool same_bits(const matrix *a, const matrix *b) {
    for (int64_t i = 0; i < element_count(a); i++) {
        if (memcmp(element(a, i), element(b, i), tmm_dtype_size(a->view.dtype)) != 0) return false;
    }
    return true;
}

static inline void release(const matrix *old) { free(old->storage); }

/* The caller frees the result's data. */
static inline tmm_weight packed_from(tmm_weight packed, const tmm_pack_source *source) {
    CHECK(tmm_cpu_backend()->pack_plan(&packed, source, NULL) == TMM_OK);
    CHECK(packed.nbytes >= tmm_cpu_backend()->packed_min_bytes(&packed));
    packed.data = malloc((size_t)max64(packed.nbytes, 1));
    CHECK(packed.data);
    memset(packed.data, POISON, (size_t)packed.nbytes);
    CHECK(tmm_cpu_backend()->pack(&packed, source, NULL) == TMM_OK);
    return packed;
}

/* `scale` is NULL unless the weight is e4m3. */
static inline tmm_weight new_packed(tmm_format format, const matrix *weight, const matrix *scale,
                                    tmm_scaling scaling) {
    tmm_weight packed = {.n = weight->rows,
                         .k = weight->columns,
                         .device = {TMM_CPU, 0},
                         .format = format,
                         .scaling = scaling,
                         .dtype = format == TMM_FORMAT_FP8 ? TMM_F8_E4M3FN : weight->view.dtype};
    tmm_pack_source source = {.weight = weight->view};
    if (scale) source.scale = scale->view;
    return packed_from(packed, &source);
}

static inline tmm_device_info cpu_info(void) {
    tmm_device_info info;
    CHECK(tmm_cpu_backend()->describe(&info, 0, NULL) == TMM_OK);
#ifdef TMM_TEST_LEVEL /* The kernels are emulated. */
    info.capability = TMM_TEST_LEVEL;
#endif
    return info;
}

static inline tmm_problem problem_of(const matrix *out, const matrix *x, const matrix *weight) {
    return (tmm_problem){.device = {TMM_CPU, 0},
                         .batch = x->batch,
                         .m = x->rows,
                         .n = weight->rows,
                         .k = x->columns,
                         .x = x->view,
                         .weight = weight->view,
                         .out = out->view};
}

static inline tmm_problem with_packed(tmm_problem problem, const tmm_weight *packed) {
    problem.weight = (tmm_operand){0};
    problem.packed = *packed;
    return problem;
}

#define EACH_TACTIC for (int32_t tactic = 0; tactic < tmm_cpu_backend()->tactic_count; tactic++)

/* Returns false, with nothing run, if the tactic does not fit. */
static inline bool run_tactic(int32_t tactic, const tmm_problem *problem, int32_t threads) {
    tmm_device_info info = cpu_info();
    info.cores = threads;
    if (!tmm_cpu_backend()->tactic_fits(tactic, problem, &info)) return false;
    CHECK(tmm_cpu_backend()->multiply(tactic, problem, &info, NULL, NULL) == TMM_OK);
    return true;
}

#endif
