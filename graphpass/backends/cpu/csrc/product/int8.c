/* The quantized product of 8 bits, for CPUs with dot products. Others get the same integers, at
 * about the speed of 16 bits. The bytes of its rows are stored with 128 added. */
#include "product/formats.h"

enum { GP_BITS = 8, GP_BLOCK = GP_LONG_BLOCK, GP_HEADER_LINES = 2 };
enum { GP_IS_ROTATED = 1, GP_BOUNDS_LENGTHS = 0 };

#include "product/columns.h"
#include "product/quantized.h"

/* The header's second line undoes the other side's 128. */
GP_INLINE gp_i32 gp_start_block(const float *header, int64_t line_stride, gp_dot_form form) {
  return gp_read_words(header + line_stride);
}

GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, gp_dot_form form) {
  return gp_dot(sum, item, weights, form == GP_DOT_NATIVE ? form : GP_DOT_WIDENED);
}

GP_INLINE gp_i32 gp_end_block(gp_i32 sum, gp_dot_form form) { return sum; }

GP_INLINE gp_f32 gp_scales_of_rows(gp_f32 peaks, gp_f32 squares[GP_LANES]) {
  return peaks * (1.0f / INT8_MAX);
}

GP_INLINE gp_f32 gp_scales_of_columns(gp_sizes sizes) { return sizes.peaks * (1.0f / INT8_MAX); }

const gp_product GP_EXTERN(gp_int8) = {GP_QUANTIZED_PRODUCT("int8"),
                                       .round_columns = gp_round_columns};
