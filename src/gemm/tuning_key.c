/* A key as text: "bfloat16,plain,ungated,batch=1,m=16,n=4096,k=4096". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/activation_options.h"
#include "format/format.h"
#include "gemm/tuning.h"

enum { LAYOUT_STRIDED = TMM_FORMAT_COUNT };

tmm_tuning_key tmm_tuning_key_of(const tmm_problem *problem) {
    const bool strided = !problem->packed.format && problem->weight.column_stride != 1;
    return (tmm_tuning_key){
        .dtype = problem->x.dtype,
        .layout = strided ? LAYOUT_STRIDED : (int32_t)problem->packed.format,
        .gate = problem->gate,
        .batch = (int32_t)problem->batch,
        .m = (int32_t)problem->m,
        .n = (int32_t)problem->n,
        .k = (int32_t)problem->k,
    };
}

static const char *dtype_name(int32_t dtype) { return tmm_dtype_name((tmm_dtype)dtype); }

static const char *layout_name(int32_t layout) {
    return layout == LAYOUT_STRIDED ? "strided" : tmm_format_name((tmm_format)layout);
}

static const char *gate_name(int32_t gate) { return gate ? tmm_gate_names[gate] : "ungated"; }

void tmm_write_tuning_key(char *text, size_t size, tmm_tuning_key key) {
    (void)snprintf(text, size, "%s,%s,%s,batch=%d,m=%d,n=%d,k=%d", dtype_name(key.dtype),
                   layout_name(key.layout), gate_name(key.gate), key.batch, key.m, key.n, key.k);
}

static bool skip(const char **text, const char *expected) {
    const size_t length = strlen(expected);
    if (strncmp(*text, expected, length) != 0) return false;
    *text += length;
    return true;
}

static bool read_name(int32_t *value, const char **text, const char *(*name_of)(int32_t),
                      int32_t first, int32_t last) {
    for (*value = first; *value <= last; ++*value) {
        if (skip(text, name_of(*value))) return skip(text, ",");
    }
    return false;
}

static bool read_size(int32_t *value, const char **text, const char *label) {
    if (!skip(text, label) || **text < '0' || **text > '9') return false;
    char *end = NULL;
    const long long size = strtoll(*text, &end, 10);
    if (size > TMM_MAX_EXTENT || (**text == '0' && end > *text + 1)) return false;
    *text = end;
    *value = (int32_t)size;
    return true;
}

bool tmm_read_tuning_key(tmm_tuning_key *key, const char *text) {
    return read_name(&key->dtype, &text, dtype_name, TMM_BF16, TMM_F16) &&
           read_name(&key->layout, &text, layout_name, TMM_FORMAT_PLAIN, LAYOUT_STRIDED) &&
           read_name(&key->gate, &text, gate_name, TMM_GATE_NONE, TMM_GATE_COUNT - 1) &&
           read_size(&key->batch, &text, "batch=") && read_size(&key->m, &text, ",m=") &&
           read_size(&key->n, &text, ",n=") && read_size(&key->k, &text, ",k=") && !*text;
}
