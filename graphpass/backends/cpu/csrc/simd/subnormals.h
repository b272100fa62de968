/* Intel's CPUs take a hundred times as long for a product with a subnormal number, and the weights
 * of a channel that died in training are often such. So sums of them are first computed with
 * subnormals taken for zero, and kept if they are too large for that to have mattered. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "simd/vector.h"

#if defined(__x86_64__)
enum { GP_CAN_FLUSH = 1, GP_FLUSH_OPERANDS = 1 << 6, GP_FLUSH_RESULTS = 1 << 15 };

static inline void gp_set_float_mode(uint32_t mode) {
  __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

/* Returns the mode to go back to. */
static inline uint32_t gp_start_flushing(void) {
  uint32_t mode;
  __asm__ volatile("stmxcsr %0" : "=m"(mode));
  gp_set_float_mode(mode | GP_FLUSH_OPERANDS | GP_FLUSH_RESULTS);
  return mode;
}
#else
enum { GP_CAN_FLUSH = 0 };
static inline void gp_set_float_mode(uint32_t mode) { (void)mode; }
static inline uint32_t gp_start_flushing(void) { return 0; }
#endif

/* Takes rows of `count` items, and returns at least 1. As bit patterns, NaN is above Inf, and Inf
 * above every number. */
static float gp_largest_magnitude(const float *items, int64_t count, int64_t rows, int64_t stride) {
  gp_i32 lanes = (gp_i32)gp_splat(1);
  for (; rows > 0; rows--, items += stride)
    for (int64_t i = 0; i < count; i += GP_LANES) {
      gp_f32 x = gp_splat(0);
      if (i + GP_LANES <= count) x = gp_read(items + i);
      else memcpy(&x, items + i, (count - i) * sizeof(float));
      x = gp_abs_f32(x);
      lanes = (gp_i32)gp_select_f32((gp_i32)x > lanes, x, (gp_f32)lanes);
    }
  GP_EACH_LANE(i)
    if (lanes[i] > lanes[0]) lanes[0] = lanes[i];
  return ((gp_f32)lanes)[0];
}

/* Returns the smallest sum of `terms` products from which flushing takes under a quarter of an ulp:
 * each product loses under FLT_MIN times its other factor, and each partial sum under FLT_MIN.
 * Returns 0 if there is none. */
static float gp_least_safe_sum(int64_t terms, double largest_a, double largest_b) {
  double least = (terms + 1) * (largest_a + largest_b) * FLT_MIN * 0x1p27;
  return GP_CAN_FLUSH && least < 1 ? least : 0;
}

/* May read up to a vector more. */
static bool gp_all_at_least(const float *sums, int64_t count, float least) {
  gp_bool is_small = {0};
  for (int64_t i = 0; i < count; i += GP_LANES)
    is_small |= (gp_abs_f32(gp_read(sums + i)) < least) & gp_lanes_between(0, count - i);
  return !gp_any(is_small);
}
