/* Generated code calls these, as gp_<primitive>_<arithmetic type of the last operand>. They mean
 * what those of the CPU do, on one element. */
#pragma once

#include "intrinsics.h"

typedef float gp_f32;
typedef int gp_i32;
typedef long long gp_i64;
typedef bool gp_bool;

/* An element type has an item in memory, which converts to and from its arithmetic type. */
#define GP_ELEMENT(name, stored, type, widened, converted)       \
  struct gp_element_##name {                                     \
    typedef stored item;                                         \
    typedef gp_##type value;                                     \
    static GP_DEVICE value widen(item x) { return widened; }     \
    static GP_DEVICE item to_item(value x) { return converted; } \
  };

GP_ELEMENT(f32, float, f32, x, x)
GP_ELEMENT(f16, unsigned short, f32, gp_from_f16(x), gp_to_f16(x))
GP_ELEMENT(i32, int, i32, x, x)
GP_ELEMENT(i64, long long, i64, x, x)
GP_ELEMENT(bool, unsigned char, bool, x != 0, x)
GP_ELEMENT(u8, unsigned char, i32, x, x)
GP_ELEMENT(i8, signed char, i32, x, x)
GP_ELEMENT(i16, short, i32, x, x)
GP_ELEMENT(bf16, unsigned short, f32, __uint_as_float(x << 16), __float_as_uint(x) >> 16)

#define GP_UNARY(name, type, result, expression) \
  GP_DEVICE gp_##result gp_##name##_##type(gp_##type x) { return expression; }
#define GP_BINARY(name, type, result, expression) \
  GP_DEVICE gp_##result gp_##name##_##type(gp_##type a, gp_##type b) { return expression; }

GP_DEVICE gp_f32 gp_bits_f32(unsigned bits) { return __uint_as_float(bits); }
GP_DEVICE gp_i32 gp_bits_i32(unsigned bits) { return bits; }
GP_DEVICE gp_i64 gp_bits_i64(unsigned long long bits) { return bits; }
GP_DEVICE gp_bool gp_bits_bool(unsigned bits) { return bits; }

#define GP_ANY_TYPE(type)                                                     \
  GP_DEVICE gp_##type gp_select_##type(bool test, gp_##type a, gp_##type b) { \
    return test ? a : b;                                                      \
  }                                                                           \
  GP_BINARY(eq, type, bool, a == b)                                           \
  GP_UNARY(to_f32, type, f32, x)                                              \
  GP_UNARY(to_i32, type, i32, x)                                              \
  GP_UNARY(to_i64, type, i64, x)                                              \
  GP_UNARY(to_bool, type, bool, x != 0)

/* Integers go through their unsigned type, to wrap around. A NaN on either side of min or max is
 * the result. */
#define GP_NUMBER(type, wrapping)                       \
  GP_ANY_TYPE(type)                                     \
  GP_BINARY(add, type, type, wrapping(a) + wrapping(b)) \
  GP_BINARY(sub, type, type, wrapping(a) - wrapping(b)) \
  GP_BINARY(mul, type, type, wrapping(a) * wrapping(b)) \
  GP_UNARY(neg, type, type, -wrapping(x))               \
  GP_BINARY(lt, type, bool, a < b)                      \
  GP_BINARY(le, type, bool, a <= b)                     \
  GP_BINARY(min, type, type, a < b || a != a ? a : b)   \
  GP_BINARY(max, type, type, b < a || a != a ? a : b)

typedef unsigned long long gp_u64;

GP_NUMBER(f32, float)
GP_NUMBER(i32, unsigned)
GP_NUMBER(i64, gp_u64)
GP_UNARY(abs, i32, i32, x < 0 ? gp_neg_i32(x) : x)
GP_UNARY(abs, i64, i64, x < 0 ? gp_neg_i64(x) : x)

GP_ANY_TYPE(bool)
GP_BINARY(and, bool, bool, (a && b))
GP_BINARY(or, bool, bool, a || b)
GP_BINARY(xor, bool, bool, a != b)
GP_UNARY(not, bool, bool, !x)

GP_BINARY(div, f32, f32, a / b)
GP_BINARY(pow, f32, f32, powf(a, b))
GP_UNARY(abs, f32, f32, fabsf(x))
GP_UNARY(floor, f32, f32, floorf(x))
GP_UNARY(ceil, f32, f32, ceilf(x))
GP_UNARY(round, f32, f32, rintf(x))
GP_UNARY(round_to_f16, f32, f32, gp_from_f16(gp_to_f16(x)))
GP_UNARY(sqrt, f32, f32, sqrtf(x))
GP_UNARY(exp, f32, f32, expf(x))
GP_UNARY(expm1, f32, f32, expm1f(x))
GP_UNARY(log, f32, f32, logf(x))
GP_UNARY(log1p, f32, f32, log1pf(x))
GP_UNARY(sin, f32, f32, sinf(x))
GP_UNARY(cos, f32, f32, cosf(x))
GP_UNARY(tanh, f32, f32, tanhf(x))
GP_UNARY(erf, f32, f32, erff(x))
GP_UNARY(sigmoid, f32, f32, __fdividef(1, 1 + expf(-x)))

/* For a softmax, where the error of a weight counts only against the largest, which is 1. */
GP_UNARY(exp_of_nonpositive, f32, f32, __expf(x))

/* 1 + erf(x), as in a Gelu, in fewer instructions than `erff` takes. It has the
 * CPU's polynomial for log2(erfc(x)) / x. */
GP_DEVICE float gp_erf_plus_one_f32(float x) {
  const float coefficients[] = {-3.8805993e-05f, 0.0003927814f, -0.0013226098f, -0.0010399284f,
                                0.028478285f,    -0.14858006f,  -0.9183966f,    -1.6279099f};
  const float size = fabsf(x) > 4.5f ? 4.5f : fabsf(x);
  float slope = coefficients[0];
  GP_UNROLLED(k, 7) slope = fmaf(slope, size, coefficients[k + 1]);
  return copysignf(1 - exp2f(size * slope), x) + 1;
}
