/* These functions round the rows of a quantized product, which are floats, to its integers.
 *
 * Each block takes three steps. Its items are multiplied by their factors and rotated. That leaves
 * their sizes, from which the scale follows. Then they are divided by the scale, and rounded. The
 * second step takes a vector of rows at once. */
#pragma once

#include <float.h>

#include "product/rotation.h"
#include "simd/convert.h"
#include "simd/dot.h"
#include "simd/shuffle.h"

enum { GP_WORD_ITEMS = 32 / GP_BITS };

/* One block of some rows or columns. The stride is from row to row, or from item to item. */
typedef struct {
  const float *from, *factors;
  int64_t stride;
  int64_t count, items; /* without and with the padding */
} gp_float_block;

static gp_float_block gp_block_at(const gp_packing *f, int64_t b, const float *from,
                                  int64_t stride) {
  const int64_t first = b * f->items;
  return (gp_float_block){from, f->factors + first, stride, gp_smaller(f->items, f->depth - first),
                          f->items};
}

typedef struct {
  gp_f32 peaks; /* a NaN counts as the largest */
  gp_f32 squares;
} gp_sizes;

/* Takes the peak of each block in a lane, and for each lane a vector with its sums of squares. */
GP_INLINE gp_f32 gp_scales_of_rows(gp_f32 peaks, gp_f32 squares[GP_LANES]);

GP_INLINE void gp_measure(gp_sizes *sizes, gp_f32 x) {
  sizes->peaks = gp_larger_size(sizes->peaks, gp_abs_f32(x));
  if (GP_BOUNDS_LENGTHS) sizes->squares = gp_fma(x, x, sizes->squares);
}

/* The squares of such a block, or the inverse of its scale, might be out of range. */
GP_INLINE gp_bool gp_is_extreme(gp_f32 peaks) {
  return ~(peaks < 0x1p40f) | ((peaks < 0x1p-40f) & (peaks > 0));
}

/* Returns the power of two that brings a finite peak near 1. */
static float gp_shift_for(float peak) { return ldexpf(1, -gp_larger(ilogbf(peak), -120)); }

/* A block that is not finite keeps only the signs of its infinities, under a scale of Inf. The
 * weights keep their signs too, so each result is infinite as it would be in float32. Returns the
 * scale, which is NaN for a block with a NaN. */
static float gp_keep_infinities(float *to, int64_t to_stride, const gp_float_block *b,
                                int64_t from_stride) {
  for (int64_t i = 0; i < b->items; i++) to[i * to_stride] = 0;
  for (int64_t i = 0; i < b->count; i++) {
    const float x = b->from[i * from_stride] * b->factors[i];
    if (isnan(x)) return NAN;
    /* Nothing smaller can overflow in a rotation. */
    if (fabsf(x) <= FLT_MAX / 5) continue;
    if (GP_IS_ROTATED) gp_add_rotated(to, to_stride, b->items, i, copysignf(1, x));
    else to[i * to_stride] = copysignf(1, x);
  }
  return INFINITY;
}

/* The items, as they have been measured, times `inverses` are the integers. */
typedef struct {
  gp_f32 scales, inverses;
} gp_scaling;

GP_INLINE gp_scaling gp_plain_scaling(gp_f32 scales) {
  scales = gp_at_least(scales, 0x1p-64f);
  return (gp_scaling){scales, 1 / scales};
}

/* Each block was multiplied by its shift before it was measured. A shift that is not finite is the
 * scale of a block that holds its integers already. */
GP_INLINE gp_scaling gp_shifted_scaling(gp_f32 scales, gp_f32 shifts) {
  /* The sum rounds a subnormal scale up. */
  scales = gp_plain_scaling(scales).scales / shifts + FLT_TRUE_MIN;
  const gp_bool is_finite = shifts < INFINITY;
  return (gp_scaling){gp_select_f32(is_finite, scales, shifts),
                      gp_select_f32(is_finite, 1 / (scales * shifts), gp_splat(1))};
}

/* Short blocks are taken for several vectors of rows at once, which do not wait for each other. */
enum { GP_MEASURED_FLOATS = 1 << 12, GP_MEASURED_VECTORS = 4 };

_Static_assert(GP_LANES *GP_BLOCK <= GP_MEASURED_FLOATS, "a vector of rows does not fit");

/* One block of some rows, after the first step. */
typedef struct {
  _Alignas(GP_LINE_BYTES) float items[GP_MEASURED_FLOATS];
  gp_sizes sizes[GP_MEASURED_VECTORS * GP_LANES];
  int64_t count, pitch;
} gp_measured_rows;

/* Takes the lines from item `first` on through the first step. Both last arguments are constants.
 */
GP_INLINE void gp_measure_group(gp_measured_rows *rows, const gp_float_block *b, int64_t first,
                                int lines, bool is_ragged) {
  const float *from = b->from + first, *factors = b->factors + first;
  const int64_t left = b->count - first, stride = b->stride, pitch = rows->pitch;
  float *to = rows->items + first;
  for (int64_t n = 0, count = rows->count; n < count; n++, from += stride, to += pitch) {
    gp_sizes sizes = first ? rows->sizes[n] : (gp_sizes){0};
    GP_UNROLLED(v, GP_ROTATED_LINE / GP_LANES) {
      gp_f32 x[GP_GROUP_LINES];
      GP_UNROLLED(i, lines) {
        const int at = i * GP_ROTATED_LINE + v * GP_LANES;
        x[i] = is_ragged ? gp_read_part(from + at, gp_smaller(gp_larger(left - at, 0), GP_LANES))
                         : gp_read(from + at);
        x[i] *= gp_read(factors + at);
      }
      if (GP_IS_ROTATED) gp_rotate(x, lines);
      GP_UNROLLED(i, lines) {
        gp_write(to + i * GP_ROTATED_LINE + v * GP_LANES, x[i]);
        gp_measure(&sizes, x[i]);
      }
    }
    rows->sizes[n].peaks = sizes.peaks;
    if (GP_BOUNDS_LENGTHS) rows->sizes[n].squares = sizes.squares;
  }
}

GP_INLINE void gp_measure_rows(gp_measured_rows *rows, const gp_float_block *b) {
  for (int64_t n = rows->count; n % GP_LANES; n++) rows->sizes[n] = (gp_sizes){0};
  for (int64_t first = 0, group; first < b->items; first += group * GP_ROTATED_LINE) {
    group = gp_group_at(first, b->items);
    const bool is_ragged = first + group * GP_ROTATED_LINE > b->count;
    GP_WITH_GROUP(group, {
      if (is_ragged) gp_measure_group(rows, b, first, lines, true);
      else gp_measure_group(rows, b, first, lines, false);
    });
  }
}

GP_INLINE gp_f32 gp_peaks_of(const gp_sizes *sizes) {
  gp_f32 peaks[GP_LANES];
  GP_UNROLLED(n, GP_LANES) peaks[n] = sizes[n].peaks;
  return gp_fold_lanes(peaks, gp_larger_size);
}

GP_INLINE gp_f32 gp_scales_of(const gp_sizes *sizes, gp_f32 peaks) {
  gp_f32 squares[GP_LANES];
  GP_UNROLLED(n, GP_LANES) squares[n] = sizes[n].squares;
  return gp_scales_of_rows(peaks, squares);
}

GP_OUT_OF_LINE gp_scaling gp_scale_extreme_rows(gp_measured_rows *rows, int64_t first,
                                                gp_float_block b, gp_f32 peaks) {
  gp_f32 shifts = gp_splat(1);
  const gp_bool is_extreme = gp_is_extreme(peaks);
  gp_sizes *sizes = rows->sizes + first;
  b.from += first * b.stride;
  for (int n = 0; n < GP_LANES; n++, b.from += b.stride) {
    if (!is_extreme[n]) continue;
    float *own = rows->items + (first + n) * rows->pitch;
    if (!isfinite(peaks[n])) {
      shifts[n] = gp_keep_infinities(own, 1, &b, 1);
      continue;
    }
    const float shift = shifts[n] = gp_shift_for(peaks[n]);
    sizes[n] = (gp_sizes){0};
    for (int64_t i = 0; i < b.items; i += GP_LANES) {
      gp_write(own + i, gp_read(own + i) * shift);
      gp_measure(&sizes[n], gp_read(own + i));
    }
    peaks[n] *= shift;
  }
  return gp_shifted_scaling(gp_scales_of(sizes, peaks), shifts);
}

/* Writes a row's items, and nothing beyond them. Bytes get 128 added. */
GP_INLINE void gp_write_items(char *to, const float *from, gp_f32 inverse, int64_t items) {
  int64_t i = 0;
  for (; i + GP_WORD_ITEMS * GP_LANES <= items; i += GP_WORD_ITEMS * GP_LANES) {
    gp_i32 x[GP_WORD_ITEMS];
    GP_UNROLLED(n, GP_WORD_ITEMS)
      x[n] = gp_nearest_integer(gp_read(from + i + n * GP_LANES) * inverse);
    gp_write_words(to + i * GP_BITS / 8,
                   GP_BITS == 8 ? gp_pack_bytes(x) ^ (int32_t)0x80808080 : gp_pack_shorts(x));
  }
  for (; i < items; i += GP_LANES) {
    const gp_i32 x = gp_nearest_integer(gp_read(from + i) * inverse);
    int16_t shorts[GP_LANES];
    if (GP_BITS == 8) gp_write_low_bytes(to + i, x + 128);
    else if (i + GP_LANES <= items) gp_write_shorts(to + 2 * i, x);
    else gp_write_shorts(shorts, x), memcpy(to + 2 * i, shorts, GP_LANES);
  }
}

GP_OUT_OF_LINE void gp_round_row_block(float *to, int64_t to_stride, const gp_float_block *b,
                                       int64_t count) {
  gp_measured_rows rows;
  const int64_t items = b->items, pitch = rows.pitch = gp_round_up(items, GP_ROTATED_LINE);
  rows.count = count;
  gp_measure_rows(&rows, b);
  float scales[GP_MEASURED_VECTORS * GP_LANES], inverses[GP_MEASURED_VECTORS * GP_LANES];
  for (int64_t n = 0; n < count; n += GP_LANES) {
    const gp_f32 peaks = gp_peaks_of(rows.sizes + n);
    const gp_scaling scaling = gp_any(gp_is_extreme(peaks))
                                   ? gp_scale_extreme_rows(&rows, n, *b, peaks)
                                   : gp_plain_scaling(gp_scales_of(rows.sizes + n, peaks));
    gp_write(scales + n, scaling.scales);
    gp_write(inverses + n, scaling.inverses);
  }
  for (int64_t n = 0; n < count; n++, to += to_stride) {
    to[0] = scales[n];
    gp_write_items((char *)(to + 1), rows.items + n * pitch, gp_splat(inverses[n]), items);
  }
}

static void gp_round_rows(float *to, const float *from, int64_t from_stride, int64_t rows,
                          const gp_packing *f) {
  int64_t at_once = GP_MEASURED_VECTORS * GP_LANES;
  while (at_once * gp_round_up(f->items, GP_ROTATED_LINE) > GP_MEASURED_FLOATS) at_once -= GP_LANES;
  for (int64_t row = 0; row < rows; row += at_once)
    for (int64_t b = 0; b < f->blocks; b++) {
      const gp_float_block block =
          gp_block_at(f, b, from + row * from_stride + b * f->items, from_stride);
      gp_round_row_block(to + row * f->row_words + b * (1 + f->words), f->row_words, &block,
                         gp_smaller(at_once, rows - row));
    }
}
