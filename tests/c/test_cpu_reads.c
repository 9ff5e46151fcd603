/* How often the walks hand each weight to a kernel. The kernels here only count. */
#include <stdatomic.h>

#include "cpu/walks/multiply.h"
#include "cpu_fixture.h"

enum { N = 1000, K = 2112, LANES = 8 };

static uint16_t weights[N * K];
static _Atomic uint8_t reads[N * K];

static void note_run(const uint16_t *first, int64_t count) {
    const uintptr_t index = ((uintptr_t)first - (uintptr_t)weights) / sizeof *weights;
    CHECK(index < N * K && index + (uintptr_t)count <= N * K);
    for (int64_t i = 0; i < count; i++) reads[(int64_t)index + i]++;
}

static void note_rows(float *sums, const void *x, int64_t m, tmm_dtype dtype, tmm_row_tile *tile) {
    (void)sums, (void)x, (void)m, (void)dtype;
    for (int r = 0; r < TMM_TILE; r++) {
        const bool pads_a_short_tile = r > 0 && tile->rows[r] == tile->rows[0];
        if (!pads_a_short_tile) note_run((const uint16_t *)tile->rows[r], tile->steps * TMM_STEP);
    }
}

static void note_outer(float *sums, int64_t pitch, const void *x, int64_t m, tmm_dtype dtype,
                       tmm_row_tile *tile) {
    (void)pitch;
    note_rows(sums, x, m, dtype, tile);
}

static void note_columns(float *sums, const void *x, int64_t m, tmm_dtype dtype,
                         const tmm_column_tile *tile) {
    (void)sums, (void)x, (void)m, (void)dtype;
    for (int64_t k = 0; k < tile->depth; k++) {
        note_run(tile->weights + k * tile->stride, TMM_TILE * LANES);
    }
}

static void prepare_nothing(void *prepared, const tmm_x_piece *x) { (void)prepared, (void)x; }

static void finish_nothing(const tmm_problem *problem, int64_t batch, int64_t row, int64_t column,
                           int64_t count, float *sums, float *up) {
    (void)problem, (void)batch, (void)row, (void)column, (void)count, (void)sums, (void)up;
}

static const tmm_kernels counting = {.lanes = LANES,
                                     .group = 2,
                                     .term_bytes = sizeof(float),
                                     .chunk = 1024,
                                     .prepare = prepare_nothing,
                                     .multiply_rows = note_rows,
                                     .multiply_columns = note_columns,
                                     .prepare_outer = prepare_nothing,
                                     .multiply_outer = note_outer,
                                     .finish = finish_nothing};

static void check_reads(tmm_walk walk, int64_t m, int32_t threads, int expected) {
    const matrix x = new_matrix(TMM_BF16, 1, m, K, DENSE);
    /* The column walk copies a partial strip, whose reads would go unseen. */
    const int64_t n = walk == TMM_WALK_COLUMNS ? N - N % (TMM_TILE * LANES) : N;
    tmm_problem problem = {.batch = 1, .m = m, .n = n, .k = K, .x = x.view};
    problem.weight = walk == TMM_WALK_COLUMNS ? (tmm_operand){weights, TMM_BF16, 0, 1, n}
                                              : (tmm_operand){weights, TMM_BF16, 0, K, 1};
    CHECK(tmm_multiply_panels(&problem, &counting, walk, threads, NULL) == TMM_OK);
    for (int64_t i = 0; i < n * K; i++) CHECK(atomic_exchange(&reads[i], 0) == expected);
    release(&x);
}

static void test_each_weight_is_read_once_for_every_128_rows(tmm_walk walk) {
    check_reads(walk, 1, 1, 1);
    check_reads(walk, 17, 3, 1);
    check_reads(walk, 128, 2, 1);
    check_reads(walk, 129, 2, 2);
}

int main(void) {
    test_each_weight_is_read_once_for_every_128_rows(TMM_WALK_ROWS);
    test_each_weight_is_read_once_for_every_128_rows(TMM_WALK_OUTER);
    test_each_weight_is_read_once_for_every_128_rows(TMM_WALK_COLUMNS);
    return 0;
}
