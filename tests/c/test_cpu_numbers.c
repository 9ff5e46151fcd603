/* The conversions that the kernels and the other CPU tests rely on, against the formats'
 * definitions. */
#include "check.h"
#include "cpu/common/numbers.h"

typedef struct format {
    int mantissa_bits, bias;
    unsigned largest, sign;
} format;

static float defined_value(format of, unsigned code) {
    const int exponent = (int)(code >> of.mantissa_bits);
    const unsigned one = 1U << of.mantissa_bits;
    return ldexpf((float)(code % one + (exponent ? one : 0)),
                  (exponent ? exponent : 1) - of.bias - of.mantissa_bits);
}

static float widen(format of, unsigned code) {
    if (of.mantissa_bits == 3) return widen_e4m3((uint8_t)code);
    return of.mantissa_bits == 7 ? widen_bf16((uint16_t)code) : widen_f16((uint16_t)code);
}

static unsigned narrow(format of, float value) {
    if (of.mantissa_bits == 3) return narrow_e4m3(value);
    return of.mantissa_bits == 7 ? narrow_bf16(value) : narrow_f16(value);
}

static void test_values_are_exact_and_ties_round_to_even(format of) {
    for (unsigned code = 0; code <= of.largest; code++) {
        const float value = defined_value(of, code);
        CHECK(widen(of, code) == value && widen(of, code | of.sign) == -value);
        CHECK(narrow(of, value) == code && narrow(of, -value) == (code | of.sign));
        if (code == of.largest) break;
        const float tie = value + (defined_value(of, code + 1) - value) / 2;
        CHECK(narrow(of, tie) == code + code % 2);
        CHECK(narrow(of, nextafterf(tie, 0.0F)) == code);
        CHECK(narrow(of, nextafterf(tie, INFINITY)) == code + 1);
    }
}

static void test_overflow_and_nan(void) {
    CHECK(narrow_f16(65519.0F) == 0x7BFF && narrow_f16(65520.0F) == 0x7C00);
    CHECK(narrow_f16(-1e30F) == 0xFC00 && widen_f16(0xFC00) == -INFINITY);
    CHECK(narrow_bf16(3.4e38F) == 0x7F80 && narrow_e4m3(1e9F) == 0x7E);
    CHECK(isnan(widen_bf16(narrow_bf16(float_from_bits(0x7F800001)))));
    CHECK(isnan(widen_f16(narrow_f16(NAN))) && isnan(widen_e4m3(0xFF)) && isnan(widen_e8m0(0xFF)));
    CHECK(widen_e8m0(0) == 0x1p-127F && widen_e8m0(128) == 2.0F);
}

int main(void) {
    test_values_are_exact_and_ties_round_to_even((format){7, 127, 0x7F7F, 0x8000});
    test_values_are_exact_and_ties_round_to_even((format){10, 15, 0x7BFF, 0x8000});
    test_values_are_exact_and_ties_round_to_even((format){3, 7, 0x7E, 0x80});
    test_overflow_and_nan();
    return 0;
}
