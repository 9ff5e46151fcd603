#include "backend/options.h"

#include <string.h>

#include "error/fail.h"
#include "thinmm/device.h"

tmm_status tmm_read_options(void *options, size_t size, size_t first_size, const void *given,
                            tmm_error *err) {
    memset(options, 0, size);
    if (!given) return TMM_OK;
    const size_t given_size = *(const size_t *)given;
    if (given_size < first_size || given_size > TMM_LARGEST_STRUCT) {
        return TMM_FAIL(err, STRUCT_SIZE, (int64_t)given_size, (int64_t)size);
    }
    for (size_t i = size; i < given_size; i++) {
        if (((const unsigned char *)given)[i]) {
            return TMM_FAIL(err, OPTION_TOO_NEW, (int64_t)i, tmm_version());
        }
    }
    memcpy(options, given, given_size < size ? given_size : size);
    return TMM_OK;
}
