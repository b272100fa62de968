/* The quantized product of 16 bits. Either of its operands can be rounded while the model runs. */
#include "product/formats.h"

enum { GP_BITS = 16, GP_HEADER_LINES = 1, GP_LARGEST_ITEM = GP_ROW_LENGTH };

#include "product/quantized.h"

GP_INLINE gp_i32 gp_start_block(const float *header, gp_dot_form form) { return (gp_i32){0}; }

GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, gp_dot_form form) {
  return gp_dot_of_shorts(sum, item, weights, form);
}

GP_INLINE gp_f32 gp_end_block(gp_i32 sum, gp_dot_form form) {
  return __builtin_convertvector(sum, gp_f32);
}

GP_INLINE gp_f32 gp_scales_for(gp_f32 squares[GP_LANES], gp_f32 peaks[GP_LANES]) {
  return gp_scale_for(gp_sums_of_lanes(squares), GP_ROW_LENGTH);
}

GP_INLINE void gp_write_integers(float *words, int64_t i, gp_i32 integers) {
  gp_write_shorts((int16_t *)words + i, integers);
}

GP_INLINE gp_f32 gp_scales_of_columns(const float *from, int64_t stride, int64_t count) {
  gp_f32 sums[2] = {0}, peaks[2] = {0};
  for (int64_t k = 0; k < count; k += 2)
    GP_UNROLLED(n, 2) {
      const gp_f32 x = k + n < count ? gp_read(from + (k + n) * stride) : gp_splat(0);
      sums[n] = gp_fma(x, x, sums[n]);
      peaks[n] = gp_larger_of(gp_abs_f32(x), peaks[n]);
    }
  const gp_f32 by_peak = gp_larger_of(peaks[0], peaks[1]) * (1.0f / GP_ROW_LENGTH);
  gp_f32 scales = gp_larger_of(by_peak, gp_scale_for(sums[0] + sums[1], GP_COLUMN_LENGTH));
  if (gp_any(~(scales < INFINITY)))
    for (int n = 0; n < GP_LANES; n++)
      if (!isfinite(scales[n])) scales[n] = gp_scale_of_huge(from + n, stride, count);
  return scales;
}

static void gp_round_columns(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                             int64_t columns, const gp_packing *f) {
  const int64_t items = f->items;
  for (int64_t b = 0; b < f->blocks; b++) {
    const int64_t count = gp_smaller(items, f->depth - b * items);
    for (int64_t c = 0; c < columns; c += GP_LANES) {
      const float *item = from + b * items * from_stride + c;
      float *line = to + b * (1 + f->words) * to_stride + c;
      const gp_f32 scales = gp_scales_of_columns(item, from_stride, count), factors = 1 / scales;
      gp_write(line, scales);
      for (int64_t k = 0; k < items; k += 2, item += 2 * from_stride) {
        gp_i32 pair[2] = {0};
        GP_UNROLLED(n, 2)
          if (k + n < count)
            pair[n] = gp_nearest_integer(gp_read(item + n * from_stride) * factors);
        line += to_stride;
        gp_write_words(line, (pair[0] & 0xffff) | pair[1] << 16);
      }
    }
  }
}

const gp_product GP_EXTERN(gp_int16) = {GP_QUANTIZED_PRODUCT("int16"), .block = GP_SHORTS_IN_BLOCK,
                                        .round_columns = gp_round_columns};
