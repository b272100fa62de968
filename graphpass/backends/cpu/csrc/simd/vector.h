/* Vector types, and the few operations on them that C has no operator for. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(GP_LANES) /* lets tests try the tiling of a wider CPU than they run on */
#elif defined(__AVX512F__)
#define GP_LANES 16
#define GP_X86(operation) _mm512_##operation##_ps
#elif defined(__AVX2__)
#define GP_LANES 8
#define GP_X86(operation) _mm256_##operation##_ps
#else
#define GP_LANES 4
#endif

#if defined(GP_X86)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define GP_INLINE static inline __attribute__((always_inline))
/* Inlined into a large caller, its loops would have to share their registers. */
#define GP_OUT_OF_LINE static __attribute__((noinline))
#define GP_VECTOR(item) item __attribute__((vector_size(GP_LANES * sizeof(item))))
#define GP_EACH_LANE(lane) for (int lane = 0; lane < GP_LANES; lane++)
#define GP_UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)

#if GP_LANES == 16
#define GP_LANE_NUMBERS ((gp_i32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif GP_LANES == 8
#define GP_LANE_NUMBERS ((gp_i32){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define GP_LANE_NUMBERS ((gp_i32){0, 1, 2, 3})
#endif

typedef GP_VECTOR(float) gp_f32;
typedef GP_VECTOR(int32_t) gp_i32;
typedef GP_VECTOR(int64_t) gp_i64;
typedef gp_i32 gp_bool; /* a mask: 0 or -1 */

/* Subtracting zero keeps a -0.0, which adding it would not. */
GP_INLINE gp_f32 gp_splat(float x) { return x - (gp_f32){0}; }

GP_INLINE gp_f32 gp_select_f32(gp_bool test, gp_f32 a, gp_f32 b) {
  return (gp_f32)((test & (gp_i32)a) | (~test & (gp_i32)b));
}

GP_INLINE gp_f32 gp_abs_f32(gp_f32 x) { return (gp_f32)((gp_i32)x & INT32_MAX); }

/* Flips the sign of x in the lanes where the sign bit of `signs` is set. */
GP_INLINE gp_f32 gp_flip_sign(gp_f32 x, gp_i32 signs) {
  return (gp_f32)((gp_i32)x ^ (signs & INT32_MIN));
}

#if defined(GP_X86)

#define GP_HAS_FMA 1
#if GP_LANES == 16
#define GP_X86_ROUND(x, mode) _mm512_roundscale_ps(x, mode | _MM_FROUND_NO_EXC)
GP_INLINE int gp_any(gp_bool test) { return _mm512_movepi32_mask((__m512i)test); }
#else
#define GP_X86_ROUND(x, mode) _mm256_round_ps(x, mode | _MM_FROUND_NO_EXC)
GP_INLINE int gp_any(gp_bool test) { return _mm256_movemask_ps((__m256)test); }
#endif
GP_INLINE gp_f32 gp_fma(gp_f32 a, gp_f32 b, gp_f32 c) { return GP_X86(fmadd)(a, b, c); }
GP_INLINE gp_f32 gp_sqrt_f32(gp_f32 x) { return GP_X86(sqrt)(x); }
GP_INLINE gp_f32 gp_floor_f32(gp_f32 x) { return GP_X86_ROUND(x, _MM_FROUND_TO_NEG_INF); }
GP_INLINE gp_f32 gp_ceil_f32(gp_f32 x) { return GP_X86_ROUND(x, _MM_FROUND_TO_POS_INF); }
GP_INLINE gp_f32 gp_round_f32(gp_f32 x) { return GP_X86_ROUND(x, _MM_FROUND_TO_NEAREST_INT); }
/* b, unless a is larger. */
GP_INLINE gp_f32 gp_larger_of(gp_f32 a, gp_f32 b) { return GP_X86(max)(a, b); }
/* These two leave a NaN in x as it is. */
GP_INLINE gp_f32 gp_at_most(gp_f32 x, float limit) { return GP_X86(min)(gp_splat(limit), x); }
GP_INLINE gp_f32 gp_at_least(gp_f32 x, float limit) { return GP_X86(max)(gp_splat(limit), x); }

#else

#define GP_BY_LANE(name, function)         \
  GP_INLINE gp_f32 name(gp_f32 x) {        \
    GP_EACH_LANE(i) x[i] = function(x[i]); \
    return x;                              \
  }
GP_BY_LANE(gp_sqrt_f32, sqrtf)
GP_BY_LANE(gp_floor_f32, floorf)
GP_BY_LANE(gp_ceil_f32, ceilf)
GP_BY_LANE(gp_round_f32, rintf)
GP_INLINE int gp_any(gp_bool test) {
  int any = 0;
  GP_EACH_LANE(i) any |= test[i];
  return any;
}
GP_INLINE gp_f32 gp_larger_of(gp_f32 a, gp_f32 b) { return gp_select_f32(a > b, a, b); }
GP_INLINE gp_f32 gp_at_most(gp_f32 x, float limit) {
  return gp_select_f32(x > limit, gp_splat(limit), x);
}
GP_INLINE gp_f32 gp_at_least(gp_f32 x, float limit) {
  return gp_select_f32(x < limit, gp_splat(limit), x);
}
#if defined(__aarch64__)
#define GP_HAS_FMA 1
GP_INLINE gp_f32 gp_fma(gp_f32 a, gp_f32 b, gp_f32 c) { return vfmaq_f32(c, a, b); }
#else
#define GP_HAS_FMA 0
GP_INLINE gp_f32 gp_fma(gp_f32 a, gp_f32 b, gp_f32 c) { return a * b + c; }
#endif

#endif

/* Neither has its sign bit set. Their bits are compared, so that a NaN is the larger. */
static inline gp_f32 gp_larger_size(gp_f32 a, gp_f32 b) {
#if defined(GP_X86) && GP_LANES == 16
  return (gp_f32)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(GP_X86)
  return (gp_f32)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
  return gp_select_f32((gp_i32)a > (gp_i32)b, a, b);
#endif
}

GP_INLINE gp_f32 gp_clamp(gp_f32 x, float low, float high) {
  return gp_at_most(gp_at_least(x, low), high);
}

GP_INLINE gp_f32 gp_read(const float *address) {
  gp_f32 x;
  memcpy(&x, address, sizeof x);
  return x;
}

GP_INLINE void gp_write(float *address, gp_f32 x) { memcpy(address, &x, sizeof x); }

/* Hides where a pointer comes from. gcc would otherwise derive many from it ahead of a hot loop,
 * and run out of registers. */
#define GP_OPAQUE(pointer) __asm__("" : "+r"(pointer))

/* sum += a * b. Left to itself, gcc moves a tile's sums between registers and to the stack. */
GP_INLINE gp_f32 gp_accumulate(gp_f32 sum, gp_f32 a, gp_f32 b) {
#if defined(GP_X86)
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return gp_fma(a, b, sum);
#endif
}

/* Into the level 2 cache. Any address is harmless. */
GP_INLINE void gp_prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

/* Into the level 1 cache, for a loop that is bound by its loads and would fetch each line twice. */
GP_INLINE void gp_prefetch_near(const void *address) { __builtin_prefetch(address, 0, 3); }

GP_INLINE gp_bool gp_lanes_between(int64_t first, int64_t end) {
  const gp_i32 lanes = GP_LANE_NUMBERS;
  return (lanes >= (int32_t)first) & (lanes < (int32_t)(end < GP_LANES ? end : GP_LANES));
}

/* Reads `count` floats, fewer than a vector, and nothing beyond them. The other lanes are 0. */
GP_INLINE gp_f32 gp_read_part(const float *address, int64_t count) {
#if defined(GP_X86) && GP_LANES == 16
  return _mm512_maskz_loadu_ps((1 << count) - 1, address);
#elif defined(GP_X86)
  return _mm256_maskload_ps(address, (__m256i)gp_lanes_between(0, count));
#else
  gp_f32 x;
  GP_UNROLLED(lane, GP_LANES) x[lane] = lane < count ? address[lane] : 0;
  return x;
#endif
}

/* Lane i is lane `picks[i]` of a and b in a row. The picks are constants wherever this is inlined.
 */
GP_INLINE gp_f32 gp_pick(gp_f32 a, gp_f32 b, gp_i32 picks) {
#if defined(__clang__)
  gp_f32 result;
  GP_UNROLLED(i, GP_LANES) result[i] = picks[i] < GP_LANES ? a[picks[i]] : b[picks[i] - GP_LANES];
  return result;
#else
  return __builtin_shuffle(a, b, picks);
#endif
}

/* Both leave their result in every lane. */
GP_INLINE gp_f32 gp_sum_of_lanes(gp_f32 x) {
  GP_UNROLLED(bit, __builtin_ctz(GP_LANES)) x += gp_pick(x, x, GP_LANE_NUMBERS ^ (1 << bit));
  return x;
}

GP_INLINE gp_f32 gp_max_of_lanes(gp_f32 x) {
  GP_UNROLLED(bit, __builtin_ctz(GP_LANES))
    x = gp_larger_of(gp_pick(x, x, GP_LANE_NUMBERS ^ (1 << bit)), x);
  return x;
}
