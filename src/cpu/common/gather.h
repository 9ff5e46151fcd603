#ifndef TMM_CPU_GATHER_H
#define TMM_CPU_GATHER_H

#include "cpu/common/numbers.h"

/* Copies a strided matrix of 1- or 2-byte elements into rows that lie `pitch` elements apart. */
static inline void gather(void *to, int64_t pitch, const void *from, int64_t row_stride,
                          int64_t column_stride, int64_t rows, int64_t columns,
                          int64_t element_bytes) {
    if (column_stride == 1) {
        for (int64_t i = 0; i < rows; i++) {
            memcpy((char *)to + i * pitch * element_bytes,
                   (const char *)from + i * row_stride * element_bytes,
                   (size_t)(columns * element_bytes));
        }
        return;
    }
    /* Eight columns at a time, so that a transposed source's cache lines are used up while hot. */
    for (int64_t first = 0; first < columns; first += 8) {
        const int64_t end = min64(first + 8, columns);
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = first; j < end; j++) {
                const int64_t source = i * row_stride + j * column_stride;
                if (element_bytes == 2) {
                    ((uint16_t *)to)[i * pitch + j] = ((const uint16_t *)from)[source];
                } else {
                    ((uint8_t *)to)[i * pitch + j] = ((const uint8_t *)from)[source];
                }
            }
        }
    }
}

/* Copies 1, 2 or 4 bytes without calling memcpy. */
static inline void copy_element(void *to, const void *from, int64_t bytes) {
    if (bytes == 1) {
        memcpy(to, from, 1);
    } else if (bytes == 2) {
        memcpy(to, from, 2);
    } else {
        memcpy(to, from, 4);
    }
}

/* The column that a weight keeps at `place`; `order` is NULL if it keeps them in order. It is below
 * k even while another process rewrites the weight in shared memory. */
static inline int64_t column_at(const int32_t *order, int64_t place, int64_t k) {
    return order ? min64(((const volatile uint32_t *)order)[place], k - 1) : place;
}

#endif
