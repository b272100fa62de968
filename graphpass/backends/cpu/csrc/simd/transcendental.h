/* Vector versions of libm's functions. tools/fit_polynomials.py gives the coefficients, and
 * tests/backends/cpu/test_vector_math.py holds each function to its error bound. */
#pragma once

#include "simd/vector.h"

#define GP_LN2_HIGH 0x1.62e4p-1f /* short enough that a multiple of it is exact */
#define GP_LN2_LOW 0x1.7f7d1cp-20f
#define GP_ROUNDER 0x1.8p23f /* adding it leaves the nearest integer in the lowest bits */

/* Coefficients go from the highest power down. */
#define GP_POLYNOMIAL(x, ...)                                                                   \
  ({                                                                                            \
    const float coefficients[] = {__VA_ARGS__};                                                 \
    gp_f32 sum = gp_splat(coefficients[0]);                                                     \
    _Pragma("GCC unroll 16") for (unsigned k = 1; k < sizeof coefficients / sizeof(float); k++) \
        sum = gp_fma(sum, x, gp_splat(coefficients[k]));                                        \
    sum;                                                                                        \
  })

/* The same for six coefficients, in three steps that wait for each other rather than five. */
GP_INLINE gp_f32 gp_quintic(gp_f32 x, float c5, float c4, float c3, float c2, float c1, float c0) {
  gp_f32 square = x * x, high = gp_fma(GP_POLYNOMIAL(x, c5, c4), square, GP_POLYNOMIAL(x, c3, c2));
  return gp_fma(high, square, GP_POLYNOMIAL(x, c1, c0));
}

GP_INLINE gp_f32 gp_power_of_two(gp_i32 n) { return (gp_f32)((n + 127) << 23); }

/* exp(x) is 2^n * (1 + fraction). */
typedef struct {
  gp_i32 n;
  gp_f32 fraction;
} gp_exp_parts;

GP_INLINE gp_exp_parts gp_split_exp(gp_f32 x) {
  gp_f32 shifted = gp_fma(x, gp_splat(0x1.715476p0f), gp_splat(GP_ROUNDER));
  gp_f32 n = shifted - GP_ROUNDER;
  gp_f32 r = gp_fma(n, gp_splat(-GP_LN2_LOW), gp_fma(n, gp_splat(-GP_LN2_HIGH), x));
  gp_f32 p =
      gp_quintic(r, 0.00019766907f, 0.0013933225f, 0.008333541f, 0.041666485f, 0.16666666f, 0.5f);
  return (gp_exp_parts){(gp_i32)shifted - (gp_i32)gp_splat(GP_ROUNDER), gp_fma(r * r, p, r)};
}

/* For x from -87 to 88, where the result is a normal number. */
GP_INLINE gp_f32 gp_exp_in_range(gp_f32 x) {
  gp_exp_parts parts = gp_split_exp(x);
  return (parts.fraction + 1.0f) * gp_power_of_two(parts.n);
}

/* Adding it leaves the nearest integer n in the lowest bits, where a shift makes 2^n of it. That is
 * 0 for an n of -127. */
#define GP_POWER_ROUNDER (GP_ROUNDER + 127)

/* For a softmax, where the error of a weight counts only against the largest, which is 1. */
GP_INLINE gp_f32 gp_exp_of_nonpositive_f32(gp_f32 x) {
  x = gp_at_least(x, -88.0f);
  gp_f32 shifted = gp_fma(x, gp_splat(0x1.715476p0f), gp_splat(GP_POWER_ROUNDER));
  gp_f32 r = gp_fma(shifted - GP_POWER_ROUNDER, gp_splat(-0x1.62e43p-1f), x);
  gp_f32 p = gp_quintic(r, 0.008290742f, 0.0419023f, 0.16667649f, 0.49999118f, 0.9999997f, 1.0f);
  return p * (gp_f32)((gp_i32)shifted << 23);
}

GP_INLINE gp_f32 gp_exp_f32(gp_f32 x) {
  /* Masked scores are common, and underflowing on the way to their 0 would be slow. */
  gp_bool vanishes = x < -104.0f;
  gp_exp_parts parts = gp_split_exp(gp_select_f32(vanishes, gp_splat(0), gp_at_most(x, 89.0f)));
  gp_i32 half = parts.n >> 1;
  gp_f32 y = (parts.fraction + 1.0f) * gp_power_of_two(half) * gp_power_of_two(parts.n - half);
  return gp_select_f32(vanishes, gp_splat(0), y);
}

/* For x from -87 to 88. */
GP_INLINE gp_f32 gp_expm1_in_range(gp_f32 x) {
  gp_exp_parts parts = gp_split_exp(x);
  gp_f32 scale = gp_power_of_two(parts.n);
  return gp_fma(parts.fraction, scale, scale - 1.0f);
}

GP_INLINE gp_f32 gp_expm1_f32(gp_f32 x) {
  gp_f32 y = gp_expm1_in_range(gp_at_least(gp_at_most(x, 88.0f), -30.0f));
  return gp_any(x > 88.0f) ? gp_select_f32(x > 88.0f, gp_exp_f32(x), y) : y;
}

GP_INLINE gp_f32 gp_tanh_f32(gp_f32 x) {
  gp_f32 t = gp_expm1_in_range(gp_at_most(gp_abs_f32(x), 10.0f) * 2.0f);
  return gp_flip_sign(t / (t + 2.0f), (gp_i32)x);
}

GP_INLINE gp_f32 gp_sigmoid_f32(gp_f32 x) {
  gp_exp_parts parts = gp_split_exp(gp_at_least(gp_at_most(-x, 87.0f), -30.0f));
  gp_f32 scale = gp_power_of_two(parts.n),
         one = gp_select_f32(x < -87.0f, gp_splat(0), gp_splat(1));
  return one / gp_fma(parts.fraction, scale, scale + 1.0f);
}

GP_INLINE gp_f32 gp_log_f32(gp_f32 x) {
  const int32_t sqrt_half = 0x3f3504f3;
  gp_bool subnormal = x < 0x1p-126f;
  gp_i32 bits = (gp_i32)gp_select_f32(subnormal, x * 0x1p23f, x) - sqrt_half;
  gp_f32 n = __builtin_convertvector((bits >> 23) - (subnormal & 23), gp_f32);
  gp_f32 f = (gp_f32)((bits & 0x7fffff) + sqrt_half) - 1.0f;
  gp_f32 p = GP_POLYNOMIAL(f, -0.076126024f, 0.12905827f, -0.13246846f, 0.14181635f, -0.16608618f,
                           0.20001985f, -0.25001603f, 0.33333325f, -0.49999988f);
  gp_f32 y = gp_fma(n, gp_splat(GP_LN2_HIGH), gp_fma(f * f, p, n * GP_LN2_LOW) + f);
  y = gp_select_f32(x > 0.0f, y, gp_select_f32(x == 0.0f, gp_splat(-INFINITY), gp_splat(NAN)));
  return gp_select_f32(x == INFINITY, x, y);
}

/* For finite x above -1. The quotient restores what rounding 1 + x lost. */
GP_INLINE gp_f32 gp_log1p_f32(gp_f32 x) {
  gp_f32 sum = x + 1.0f;
  return gp_log_f32(sum) + (x - (sum - 1.0f)) / sum;
}

GP_INLINE gp_f32 gp_erf_f32(gp_f32 x) {
  gp_f32 size = gp_at_most(gp_abs_f32(x), 4.0f), square = size * size, excess = size - 1.0f;
  gp_f32 p = GP_POLYNOMIAL(square, 7.920368e-05f, -0.00080307614f, 0.005190734f, -0.026855126f,
                           0.11283618f, -0.3761263f, 0.12837917f);
  gp_f32 q = GP_POLYNOMIAL(excess, 0.00014872012f, -0.00052801246f, -0.0005499186f, 0.008822172f,
                           -0.04106944f, -0.84319556f, -2.638962f, -1.8496056f);
  gp_f32 y = gp_select_f32(size > 1.0f, 1.0f - gp_exp_in_range(q), gp_fma(size, p, size));
  return gp_flip_sign(y, (gp_i32)x);
}

/* 1 + erf(x), as in a Gelu. The sum is only as exact as a number near 1, which halves the work. */
GP_INLINE gp_f32 gp_erf_plus_one_f32(gp_f32 x) {
  gp_f32 size = gp_at_most(gp_abs_f32(x), 4.5f);
  gp_f32 slope = GP_POLYNOMIAL(size, -3.8805993e-05f, 0.0003927814f, -0.0013226098f, -0.0010399284f,
                               0.028478285f, -0.14858006f, -0.9183966f, -1.6279099f);
  gp_f32 shifted = gp_fma(size, slope, gp_splat(GP_POWER_ROUNDER));
  gp_f32 r = gp_fma(size, slope, GP_POWER_ROUNDER - shifted);
  gp_f32 p =
      GP_POLYNOMIAL(r, 0.0013269406f, 0.009671294f, 0.055507112f, 0.24022247f, 0.693147f, 1.0f);
  return gp_flip_sign(gp_fma(-p, (gp_f32)((gp_i32)shifted << 23), gp_splat(1)), (gp_i32)x) + 1.0f;
}

/* The rough ones are for a model with an error budget. This one is within 3e-5. Its polynomial
 * passes 1 just before the limit, so that it ends at exactly 0 and 2. */
GP_INLINE gp_f32 gp_rough_erf_plus_one_f32(gp_f32 x) {
  x = gp_clamp(x, -3.02f, 3.02f);
  const gp_f32 s = x * x, s2 = s * s;
  const gp_f32 high = gp_fma(GP_POLYNOMIAL(s, 4.074352e-08f, -1.9448805e-06f, 4.1061503e-05f), s2,
                             GP_POLYNOMIAL(s, -0.00051104574f, 0.004235474f));
  const gp_f32 low = gp_fma(GP_POLYNOMIAL(s, -0.025103003f, 0.11107957f), s2,
                            GP_POLYNOMIAL(s, -0.37531507f, 1.1282685f));
  return gp_clamp(gp_fma(gp_fma(high, s2 * s2, low), x, gp_splat(1)), 0, 2);
}

/* Within 1e-5 of its size. An exponent of -127 gives 0, and one of 128 gives Inf. */
GP_INLINE gp_f32 gp_rough_exp2(gp_f32 exponent) {
  const gp_f32 shifted = exponent + GP_POWER_ROUNDER, r = exponent - (shifted - GP_POWER_ROUNDER);
  const gp_f32 p = GP_POLYNOMIAL(r, 0.00958297f, 0.05590651f, 0.24024096f, 0.6931242f, 1.0f);
  return p * (gp_f32)((gp_i32)shifted << 23);
}

GP_INLINE gp_f32 gp_rough_exp_of_nonpositive_f32(gp_f32 x) {
  return gp_rough_exp2(gp_at_least(x * 0x1.715476p0f, -127));
}

GP_INLINE gp_f32 gp_rough_sigmoid_f32(gp_f32 x) {
  return 1 / (gp_rough_exp2(gp_clamp(x * -0x1.715476p0f, -126, 128)) + 1);
}

/* sin(x - turns * pi), where that argument is within about pi / 2. */
GP_INLINE gp_f32 gp_sin_reduced(gp_f32 x, gp_f32 turns) {
  gp_f32 r = gp_fma(turns, gp_splat(-0x1.921fb6p+1f), x);
  r = gp_fma(turns, gp_splat(0x1.777a5cp-24f), r);
  r = gp_fma(turns, gp_splat(0x1.ee59dap-49f), r);
  gp_f32 square = r * r;
  gp_f32 p = GP_POLYNOMIAL(square, 2.5994661e-06f, -0.00019806842f, 0.00833303f, -0.16666658f);
  return gp_fma(r * square, p, r);
}

/* Replaces the lanes that the reduction by pi is too coarse for. Out of line, as they are rare. */
static __attribute__((noinline, cold, unused)) gp_f32 gp_patch_lanes(gp_f32 y, gp_bool wrong,
                                                                     gp_f32 x, float f(float)) {
  GP_EACH_LANE(i)
    if (wrong[i]) y[i] = f(x[i]);
  return y;
}

GP_INLINE gp_bool gp_beyond_reduction(gp_f32 size) { return size > (GP_HAS_FMA ? 1e5f : 0.0f); }

GP_INLINE gp_f32 gp_sin_f32(gp_f32 x) {
  gp_f32 size = gp_abs_f32(x);
  gp_f32 shifted = gp_fma(size, gp_splat(0x1.45f306p-2f), gp_splat(GP_ROUNDER));
  gp_f32 y = gp_sin_reduced(size, shifted - GP_ROUNDER);
  y = gp_flip_sign(y, ((gp_i32)shifted << 31) ^ (gp_i32)x);
  gp_bool far = gp_beyond_reduction(size);
  return gp_any(far) ? gp_patch_lanes(y, far, x, sinf) : y;
}

GP_INLINE gp_f32 gp_cos_f32(gp_f32 x) {
  gp_f32 size = gp_abs_f32(x);
  gp_f32 shifted = gp_fma(size, gp_splat(0x1.45f306p-2f), gp_splat(0.5f)) + GP_ROUNDER;
  gp_f32 y = gp_sin_reduced(size, shifted - GP_ROUNDER - 0.5f);
  y = gp_at_least(gp_at_most(gp_flip_sign(y, (gp_i32)shifted << 31), 1.0f), -1.0f);
  gp_bool far = gp_beyond_reduction(size);
  return gp_any(far) ? gp_patch_lanes(y, far, x, cosf) : y;
}

/* onnxruntime calls libm for each element too. */
static __attribute__((noinline, unused)) gp_f32 gp_pow_f32(gp_f32 x, gp_f32 exponent) {
  GP_EACH_LANE(i) x[i] = powf(x[i], exponent[i]);
  return x;
}
