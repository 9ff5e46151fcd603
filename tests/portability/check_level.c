/* check_level NAME: the library picks this instruction set, and packs and multiplies with it. */
#include "../c/cpu_grouped_weight.h"

int main(int argument_count, char **arguments) {
    const tmm_device_info info = cpu_info();
    CHECK(argument_count == 2 && strcmp(info.isa, arguments[1]) == 0);

    const matrix x = filled(new_matrix(TMM_BF16, 1, 5, 200, DENSE), small_integer);
    const matrix weight = filled(new_matrix(TMM_BF16, 1, 50, 200, TRANSPOSED), small_integer);
    const matrix expected = new_matrix(TMM_F32, 1, 5, 50, DENSE);
    const matrix out = new_matrix(TMM_F32, 1, 5, 50, DENSE);
    const tmm_problem reference = problem_of(&expected, &x, &weight);
    CHECK(run_tactic(0, &reference, 1));
    for (tmm_format format = TMM_FORMAT_PLAIN; format <= TMM_FORMAT_LOSSLESS; format++) {
        tmm_weight packed = {0};
        tmm_problem problem = problem_of(&out, &x, &weight);
        if (format != TMM_FORMAT_PLAIN) {
            packed = new_packed(format, &weight, NULL, TMM_SCALE_NONE);
            problem = with_packed(problem, &packed);
        }
        memset(out.storage, POISON, (size_t)out.bytes);
        CHECK(run_tactic(tmm_cpu_backend()->choose_tactic(&problem, &info), &problem, 1));
        CHECK(same_bits(&out, &expected));
        free(packed.data);
    }

    grouped_weight grouped = new_grouped_weight(any_form(TMM_FORMAT_INT4, 50, 200));
    pack_grouped_weight(&grouped);
    const tmm_problem slowly = with_packed(reference, &grouped.packed);
    const tmm_problem quickly = with_packed(problem_of(&out, &x, &weight), &grouped.packed);
    CHECK(run_tactic(0, &slowly, 1));
    EACH_TACTIC CHECK(!run_tactic(tactic, &quickly, 1) || same_bits(&out, &expected));
    release_grouped_weight(&grouped);
    release(&x), release(&weight), release(&expected), release(&out);
    return 0;
}
