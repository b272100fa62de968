/* The quantized product of 8 bits, for CPUs without dot products. The bytes of its rows are stored
 * with 128 added.
 *
 * The scales bound the Euclidean length of each half of the words. By Cauchy-Schwarz a half's sum
 * then stays within 16 bits, which doubles the speed, and costs half a bit. */
#include "product/formats.h"

enum { GP_BITS = 8, GP_BLOCK = GP_SHORT_BLOCK, GP_HEADER_LINES = 2 };
enum { GP_IS_ROTATED = 1, GP_BOUNDS_LENGTHS = 1 };

#include "product/quantized.h"

/* The header's second line has minus the sum of each half, which undoes the other side's 128. */
GP_INLINE gp_i32 gp_start_block(const float *header, int64_t line_stride, gp_dot_form form) {
  const gp_i32 sums = gp_read_words(header + line_stride);
  if (form == GP_DOT_PAIRS) return (gp_i32)((gp_shorts)sums << 7);
  return gp_dot_of_shorts((gp_i32){0}, sums, (gp_i32){0} + 0x00800080, GP_DOT_WIDENED);
}

/* In pairs, each half of a lane has a sum of its own. It may wrap around on the way to its end. */
GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, gp_dot_form form) {
#if defined(GP_X86)
  if (form == GP_DOT_PAIRS) {
    GP_MULTIPLY_AND_ADD("vpmaddubsw", "vpaddw", sum, item, weights);
    return sum;
  }
#endif
  return gp_dot(sum, item, weights, form);
}

GP_INLINE gp_i32 gp_end_block(gp_i32 sum, gp_dot_form form) {
#if defined(GP_X86)
  if (form == GP_DOT_PAIRS) return GP_X86_INTEGER(madd_epi16, sum, (gp_shorts){0} + 1);
#endif
  return sum;
}

GP_INLINE gp_f32 gp_scales_of_rows(gp_f32 peaks, gp_f32 squares[GP_LANES]) {
  gp_f32 halves[2] = {0};
  gp_transpose_vectors(squares);
  GP_UNROLLED(i, GP_LANES) halves[i / 2 % 2] += squares[i];
  const gp_f32 lengths = gp_sqrt_f32(gp_larger_of(halves[0], halves[1]));
  return gp_larger_of(lengths * (1.0f / GP_HALF_LENGTH), peaks * (1.0f / INT8_MAX));
}

const gp_product GP_EXTERN(gp_int8_pairs) = {GP_QUANTIZED_PRODUCT("int8_pairs")};
