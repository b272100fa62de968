/* These functions round the right operand of a quantized product while the model runs. They take
 * the steps of rounding.h, with a column in each lane. */
#pragma once

#include "product/rounding.h"

GP_INLINE gp_f32 gp_scales_of_columns(gp_sizes);

GP_INLINE gp_f32 gp_read_item(const gp_float_block *b, int64_t k) {
  return k < b->count ? gp_read(b->from + k * b->stride) * b->factors[k] : gp_splat(0);
}

/* Two sets of sizes do not wait for each other. */
GP_INLINE gp_sizes gp_rotate_columns(gp_f32 *to, const gp_float_block *b) {
  gp_sizes sizes[2] = {0};
  for (int64_t first = 0, group; first < b->items; first += group * GP_ROTATED_LINE) {
    group = gp_group_at(first, b->items);
    const int64_t end = gp_smaller(first + GP_ROTATED_LINE, b->items);
    GP_WITH_GROUP(
        group, for (int64_t k = first; k < end; k += 2) GP_UNROLLED(n, 2) {
          gp_f32 x[GP_GROUP_LINES];
          GP_UNROLLED(i, lines) x[i] = gp_read_item(b, k + n + i * GP_ROTATED_LINE);
          if (GP_IS_ROTATED) gp_rotate(x, lines);
          GP_UNROLLED(i, lines) gp_measure(&sizes[n], to[k + n + i * GP_ROTATED_LINE] = x[i]);
        });
  }
  return (gp_sizes){gp_larger_size(sizes[0].peaks, sizes[1].peaks),
                    sizes[0].squares + sizes[1].squares};
}

GP_OUT_OF_LINE gp_scaling gp_scale_extreme_columns(gp_f32 *items, gp_float_block b,
                                                   gp_sizes before) {
  const gp_f32 peaks = before.peaks;
  gp_f32 shifts = gp_splat(1);
  const gp_bool is_extreme = gp_is_extreme(peaks);
  for (int n = 0; n < GP_LANES; n++, b.from++) {
    if (is_extreme[n] && isfinite(peaks[n])) shifts[n] = gp_shift_for(peaks[n]);
    else if (is_extreme[n])
      shifts[n] = gp_keep_infinities((float *)items + n, GP_LANES, &b, b.stride);
  }
  const gp_f32 finite_shifts = gp_select_f32(shifts < INFINITY, shifts, gp_splat(1));
  gp_sizes sizes = {0};
  for (int64_t k = 0; k < b.items; k++) gp_measure(&sizes, items[k] *= finite_shifts);
  sizes.squares = gp_select_f32(is_extreme, sizes.squares, before.squares);
  return gp_shifted_scaling(gp_scales_of_columns(sizes), shifts);
}

static void gp_round_column_block(float *to, int64_t to_stride, const gp_float_block *b) {
  gp_f32 items[GP_BLOCK];
  const gp_sizes sizes = gp_rotate_columns(items, b);
  const gp_scaling scaling = gp_any(gp_is_extreme(sizes.peaks))
                                 ? gp_scale_extreme_columns(items, *b, sizes)
                                 : gp_plain_scaling(gp_scales_of_columns(sizes));
  gp_i32 sums = {0};
  float *line = to + GP_HEADER_LINES * to_stride;
  for (int64_t k = 0; k < b->items; k += GP_WORD_ITEMS, line += to_stride) {
    gp_i32 word = {0};
    GP_UNROLLED(n, GP_WORD_ITEMS) {
      const gp_i32 integers = gp_nearest_integer(items[k + n] * scaling.inverses);
      word |= (integers & ((1 << GP_BITS) - 1)) << n * GP_BITS;
      sums += integers;
    }
    gp_write_words(line, word);
  }
  gp_write(to, scaling.scales);
  if (GP_HEADER_LINES > 1) gp_write_words(to + to_stride, sums * -128);
}

static void gp_round_columns(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                             int64_t columns, const gp_packing *f) {
  for (int64_t b = 0; b < f->blocks; b++, to += gp_block_lines(f) * to_stride) {
    gp_float_block block = gp_block_at(f, b, from + b * f->items * from_stride, from_stride);
    for (int64_t c = 0; c < columns; c += GP_LANES, block.from += GP_LANES)
      gp_round_column_block(to + c, to_stride, &block);
  }
}
