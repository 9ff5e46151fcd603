/* The CPU needs no workspace, so here its backend asks for one, as a GPU's does. */
#include "gemm/call.h"
#include "gemm_fixture.h"

enum { M = 3, N = 4, K = 8, NEEDED = 2 * M * K };

static tmm_error err;

static int64_t room_for_x(const tmm_problem *problem) { return 2 * problem->m * problem->k; }

static tmm_status run_with(void *workspace, int64_t bytes, int64_t *query) {
    const tmm_tensor x = TENSOR(0, M, K), weight = TENSOR(64, N, K), norm = TENSOR(128, K);
    const tmm_tensor out = TENSOR(192, M, N);
    tmm_call call = {.x = &x,
                     .weight = &weight,
                     .options = {.norm = &norm,
                                 .norm_eps = 1,
                                 .workspace = workspace,
                                 .workspace_bytes = bytes,
                                 .workspace_query = query}};
    CHECK(tmm_check_inputs(&call, NULL) == TMM_OK);
    tmm_backend asking = *call.backend;
    asking.workspace_bytes = room_for_x;
    call.backend = &asking;
    memory[192] = 0xFFFF;
    return tmm_run(&call, &out, &err);
}

static bool is_refused(void *workspace, int64_t bytes, const char *words) {
    return run_with(workspace, bytes, NULL) == TMM_E_GEMM_WORKSPACE && strstr(err.message, words) &&
           memory[192] == 0xFFFF;
}

int main(void) {
    int64_t needed = -1;
    CHECK(run_with(NULL, 0, &needed) == TMM_OK && needed == NEEDED && memory[192] == 0xFFFF);
    CHECK(is_refused(NULL, NEEDED, "48 bytes"));
    CHECK(is_refused(memory + 256, NEEDED - 1, "smaller"));
    CHECK(is_refused(memory + 257, NEEDED, "not aligned"));
    for (size_t operand = 0; operand < 256; operand += 64) {
        CHECK(is_refused(memory + operand, NEEDED, "overlaps"));
    }
    CHECK(run_with(memory + 256, NEEDED, NULL) == TMM_OK && memory[192] == 0);
    return 0;
}
