/* The quantized product of 8 bits. The bytes of its rows are stored with 128 added.
 *
 * The scales keep the sum over each half of the words within 16 bits, which doubles the speed on a
 * CPU without dot products. */
enum { GP_BITS = 8, GP_HEADER_LINES = 2, GP_LARGEST_ITEM = 127 };

#include "product/quantized.h"

/* The header's second line has minus the sum of each half, which undoes the other side's 128. */
GP_INLINE gp_i32 gp_start_block(const float *header, gp_dot_form form) {
  const gp_i32 sums = gp_read_words(header + GP_PANEL);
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

GP_INLINE gp_f32 gp_end_block(gp_i32 sum, gp_dot_form form) {
#if defined(GP_X86)
  if (form == GP_DOT_PAIRS) sum = GP_X86_INTEGER(madd_epi16, sum, (gp_shorts){0} + 1);
#endif
  return __builtin_convertvector(sum, gp_f32);
}

GP_INLINE gp_f32 gp_scales_for(gp_f32 squares[GP_LANES], gp_f32 peaks[GP_LANES]) {
  gp_f32 halves[2] = {0}, peak = gp_splat(0);
  gp_transpose_vectors(squares);
  gp_transpose_vectors(peaks);
  GP_UNROLLED(i, GP_LANES) {
    halves[i / 2 % 2] += squares[i];
    peak = gp_larger_of(peaks[i], peak);
  }
  const gp_f32 scale = gp_scale_for(gp_larger_of(halves[0], halves[1]), GP_BYTES_LENGTH);
  /* The last term brings back a NaN that taking the larger has lost. */
  return gp_larger_of(scale, peak * (1.0f / GP_LARGEST_ITEM)) + (halves[0] + halves[1]) * 0;
}

GP_INLINE void gp_write_integers(float *words, int64_t i, gp_i32 integers) {
  gp_write_low_bytes((uint8_t *)words + i, integers + 128);
}

const gp_product GP_EXTERN(gp_int8) = {GP_QUANTIZED_PRODUCT("int8"), .block = GP_BYTES_IN_BLOCK};
