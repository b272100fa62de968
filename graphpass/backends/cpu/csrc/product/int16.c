/* The quantized product of 16 bits. The scales bound the Euclidean lengths of the integers, so by
 * Cauchy-Schwarz no sum overflows. An outlier is part of a length, so a rotation would not help. */
#include "product/formats.h"

enum { GP_BITS = 16, GP_BLOCK = GP_LONG_BLOCK, GP_HEADER_LINES = 1 };
enum { GP_IS_ROTATED = 0, GP_BOUNDS_LENGTHS = 1 };

#include "product/columns.h"
#include "product/quantized.h"

GP_INLINE gp_i32 gp_start_block(const float *header, int64_t line_stride, gp_dot_form form) {
  return (gp_i32){0};
}

GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, gp_dot_form form) {
  return gp_dot_of_shorts(sum, item, weights, form);
}

GP_INLINE gp_i32 gp_end_block(gp_i32 sum, gp_dot_form form) { return sum; }

GP_INLINE gp_f32 gp_scales_of_rows(gp_f32 peaks, gp_f32 squares[GP_LANES]) {
  return gp_sqrt_f32(gp_sums_of_lanes(squares)) * (1.0f / GP_ROW_LENGTH);
}

GP_INLINE gp_f32 gp_scales_of_columns(gp_sizes sizes) {
  return gp_larger_of(sizes.peaks * (1.0f / GP_ROW_LENGTH),
                      gp_sqrt_f32(sizes.squares) * (1.0f / GP_COLUMN_LENGTH));
}

static void gp_widen_panel(float *to, const float *panel, int64_t first, int64_t count,
                           const gp_packing *f) {
  int64_t k = first % f->items;
  const float *block = panel + first / f->items * gp_block_lines(f) * GP_PANEL;
  for (int64_t step = first; step < first + count; step++, k++, to += GP_PANEL) {
    if (k == f->items) {
      k = 0;
      block += gp_block_lines(f) * GP_PANEL;
    }
    const float *line = block + (GP_HEADER_LINES + k / 2) * GP_PANEL;
    GP_UNROLLED(v, GP_PANEL_VECTORS) {
      const gp_i32 integers = gp_read_words(line + v * GP_LANES) << (k % 2 ? 0 : 16) >> 16;
      const gp_f32 scales = gp_read(block + v * GP_LANES) * f->factors[step];
      gp_write(to + v * GP_LANES, __builtin_convertvector(integers, gp_f32) * scales);
    }
  }
}

const gp_product GP_EXTERN(gp_int16) = {GP_QUANTIZED_PRODUCT("int16"),
                                        .round_columns = gp_round_columns,
                                        .widen_panel = gp_widen_panel};
