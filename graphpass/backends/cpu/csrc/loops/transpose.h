/* This transposes a square of floats in registers. */
#pragma once

#include "simd/vector.h"

/* Lane j of vector i changes places with lane i of vector j. Squares of four are transposed first,
 * because on x86-64 a shuffle within four lanes is the cheap kind. */
GP_INLINE void gp_transpose_vectors(gp_f32 *vectors) {
  const gp_i32 lanes = GP_LANE_NUMBERS, four = lanes & ~3;
  const gp_i32 singles = four + (lanes >> 1 & 1) + (lanes & 1) * GP_LANES;
  const gp_i32 pairs = four + (lanes & 1) + (lanes >> 1 & 1) * GP_LANES;
  GP_UNROLLED(square, GP_LANES / 4) {
    gp_f32 *v = vectors + 4 * square;
    const gp_f32 a = gp_pick(v[0], v[1], singles), b = gp_pick(v[0], v[1], singles + 2);
    const gp_f32 c = gp_pick(v[2], v[3], singles), d = gp_pick(v[2], v[3], singles + 2);
    v[0] = gp_pick(a, c, pairs);
    v[1] = gp_pick(a, c, pairs + 2);
    v[2] = gp_pick(b, d, pairs);
    v[3] = gp_pick(b, d, pairs + 2);
  }
  GP_UNROLLED(round, __builtin_ctz(GP_LANES / 4)) {
    const int size = 4 << round;
    const gp_i32 low = lanes + (((lanes & size) != 0) & (GP_LANES - size));
    GP_UNROLLED(i, GP_LANES) {
      if (i & size) continue;
      const gp_f32 a = vectors[i], b = vectors[i + size];
      vectors[i] = gp_pick(a, b, low);
      vectors[i + size] = gp_pick(a, b, low + size);
    }
  }
}
