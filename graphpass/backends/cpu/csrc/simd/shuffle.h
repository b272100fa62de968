/* These functions move floats between layouts, a vector at a time. */
#pragma once

#include "simd/vector.h"
#include "view.h"

/* x86 shuffles cheaply within each four lanes, or by whole fours. So this transposes the blocks of
 * four by four, and then swaps the blocks. */
GP_INLINE void gp_transpose_vectors(gp_f32 *v) {
  const gp_i32 lane = GP_LANE_NUMBERS, four = lane & ~3;
  const gp_i32 ones = four + (lane >> 1 & 1) + (lane & 1) * GP_LANES;
  const gp_i32 twos = four + (lane & 1) + (lane >> 1 & 1) * GP_LANES;
  GP_UNROLLED(block, GP_LANES / 4) {
    gp_f32 *rows = v + 4 * block, pairs[4];
    GP_UNROLLED(i, 4) pairs[i] = gp_pick(rows[i & 2], rows[i | 1], ones + 2 * (i & 1));
    GP_UNROLLED(i, 4) rows[i] = gp_pick(pairs[i / 2], pairs[i / 2 + 2], twos + 2 * (i & 1));
  }
  GP_UNROLLED(round, __builtin_ctz(GP_LANES / 4)) {
    const int bit = 4 << round;
    const gp_i32 lows = (lane & ~bit) + (((lane & bit) != 0) & GP_LANES);
    GP_UNROLLED(i, GP_LANES) {
      if (i & bit) continue;
      gp_f32 low = gp_pick(v[i], v[i | bit], lows);
      v[i | bit] = gp_pick(v[i], v[i | bit], lows + bit);
      v[i] = low;
    }
  }
}

/* Interleaves the items of `count` vectors, a power of two. */
GP_INLINE void gp_zip(gp_f32 *vectors, int count) {
  if (count == GP_LANES) return gp_transpose_vectors(vectors);
  const gp_i32 low = (GP_LANE_NUMBERS >> 1) + (GP_LANE_NUMBERS & 1) * GP_LANES;
  GP_UNROLLED(round, __builtin_ctz(count)) {
    gp_f32 zipped[GP_LANES];
    GP_UNROLLED(i, count / 2) {
      zipped[2 * i] = gp_pick(vectors[i], vectors[i + count / 2], low);
      zipped[2 * i + 1] = gp_pick(vectors[i], vectors[i + count / 2], low + GP_LANES / 2);
    }
    GP_UNROLLED(i, count) vectors[i] = zipped[i];
  }
}

/* Reads one vector from each of `count` rows, and writes their items in turn. */
GP_INLINE void gp_zip_rows(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                           int count) {
  gp_f32 vectors[GP_LANES];
  GP_UNROLLED(i, count) vectors[i] = gp_read(from + i * from_stride);
  gp_zip(vectors, count);
  GP_UNROLLED(i, count) gp_write(to + i * to_stride, vectors[i]);
}

/* `phases` is a power of two up to GP_LANES, and a constant wherever this is inlined. */
GP_INLINE void gp_interleave_by_zips(float *to, const float *from, int64_t from_stride, int phases,
                                     int64_t count) {
  for (int64_t i = 0; i < count; i += GP_LANES)
    gp_zip_rows(to + i * phases, GP_LANES, from + i, from_stride, phases);
}

/* to[i * phases + p] = from[p * from_stride + i], in whole vectors of i. */
static void gp_interleave(float *to, const float *from, int64_t from_stride, int64_t phases,
                          int64_t count) {
  if (phases == 2) return gp_interleave_by_zips(to, from, from_stride, 2, count);
  if (phases == 4) return gp_interleave_by_zips(to, from, from_stride, 4, count);
#if GP_LANES >= 8
  if (phases == 8) return gp_interleave_by_zips(to, from, from_stride, 8, count);
#endif
  for (int64_t p = 0; p < phases; p++)
    for (int64_t i = 0; i < count; i++) to[i * phases + p] = from[p * from_stride + i];
}

/* Reads and writes nothing beyond the `count` items. */
GP_INLINE void gp_copy_floats(float *restrict to, const float *restrict from, int64_t stride,
                              int64_t count) {
  const gp_i32 evens = GP_LANE_NUMBERS * 2 - (GP_LANE_NUMBERS >= GP_LANES / 2);
  const int64_t last = count - GP_LANES;
  if (last >= 0 && stride == 1) {
    for (int64_t i = 0; i < last; i += GP_LANES) {
      GP_OPAQUE(i); /* or the loop becomes a call of memcpy, which is slow for short rows */
      gp_write(to + i, gp_read(from + i));
    }
    gp_write(to + last, gp_read(from + last));
  } else if (last >= 0 && stride == 2) {
    for (int64_t next = 0; next < count; next += GP_LANES) {
      int64_t i = gp_smaller(next, last);
      gp_write(to + i, gp_pick(gp_read(from + 2 * i), gp_read(from + 2 * i + GP_LANES - 1), evens));
    }
  } else {
    for (int64_t i = 0; i < count; i++) to[i] = from[i * stride];
  }
}

/* Lane i is what `combine` makes of all the lanes of vector i. */
GP_INLINE gp_f32 gp_fold_lanes(gp_f32 *vectors, gp_f32 combine(gp_f32, gp_f32)) {
  GP_UNROLLED(bit, __builtin_ctz(GP_LANES)) {
    const gp_i32 blend = GP_LANE_NUMBERS + (GP_LANE_NUMBERS >> bit & 1) * GP_LANES;
    GP_UNROLLED(i, GP_LANES >> (bit + 1)) {
      gp_f32 kept = gp_pick(vectors[2 * i], vectors[2 * i + 1], blend);
      gp_f32 swapped = gp_pick(vectors[2 * i + 1], vectors[2 * i], blend);
      vectors[i] = combine(kept, gp_pick(swapped, swapped, GP_LANE_NUMBERS ^ (1 << bit)));
    }
  }
  return vectors[0];
}

static inline gp_f32 gp_plus(gp_f32 a, gp_f32 b) { return a + b; }
GP_INLINE gp_f32 gp_sums_of_lanes(gp_f32 *vectors) { return gp_fold_lanes(vectors, gp_plus); }

/* Lane i is lane `picks[i]` of x. Unlike those of `gp_pick`, the picks may vary. */
GP_INLINE gp_f32 gp_look_up(gp_f32 x, gp_i32 picks) {
#if defined(GP_X86) && GP_LANES == 16
  return _mm512_permutexvar_ps((__m512i)picks, x);
#elif defined(GP_X86)
  return _mm256_permutevar8x32_ps(x, (__m256i)picks);
#else
  gp_f32 result;
  GP_EACH_LANE(i) result[i] = x[picks[i]];
  return result;
#endif
}
