/* These functions round floats to the integers of a quantized product, and widen them again. */
#pragma once

#include "product/product.h"
#include "simd/convert.h"
#include "simd/dot.h"
#include "simd/shuffle.h"

/* Takes, for each lane of the result, the sums of squares and the largest sizes in a block. */
GP_INLINE gp_f32 gp_scales_for(gp_f32 squares[GP_LANES], gp_f32 peaks[GP_LANES]);
/* Writes a vector of items, from item `i` of the words on. */
GP_INLINE void gp_write_integers(float *words, int64_t i, gp_i32 integers);

/* A shorter block is taken to have this length, so that the squares that underflow do not count. */
#define GP_LEAST_LENGTH 0x1p-50f

/* Its squares have overflowed, or it is not finite. Returns a scale that holds all the same. */
static float gp_scale_of_huge(const float *from, int64_t stride, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += (double)from[i * stride] * from[i * stride];
  return isfinite(sum) ? sqrt(sum) / GP_LARGEST_ITEM : NAN;
}

GP_INLINE gp_f32 gp_scale_for(gp_f32 squares, float length) {
  return gp_at_least(gp_sqrt_f32(squares), GP_LEAST_LENGTH) * (1 / length);
}

/* Each lane of a vector of scales belongs to one of these. */
typedef struct {
  const float *from;
  float *to;
  int64_t count;
} gp_row_block;

GP_INLINE gp_f32 gp_read_padded(const gp_row_block *block, int64_t i) {
  return gp_read_part(block->from + i, gp_larger(block->count - i, 0));
}

GP_INLINE gp_f32 gp_scales_of_blocks(const gp_row_block *blocks) {
  gp_f32 squares[GP_LANES], peaks[GP_LANES];
  for (int n = 0; n < GP_LANES; n++) {
    gp_f32 sum = gp_splat(0), peak = gp_splat(0);
    for (int64_t i = 0; i < blocks[n].count; i += GP_LANES) {
      const bool is_whole = __builtin_expect(i + GP_LANES <= blocks[n].count, true);
      const gp_f32 x = is_whole ? gp_read(blocks[n].from + i) : gp_read_padded(&blocks[n], i);
      sum = gp_fma(x, x, sum);
      peak = gp_larger_of(gp_abs_f32(x), peak);
    }
    squares[n] = sum;
    peaks[n] = peak;
  }
  return gp_scales_for(squares, peaks);
}

/* A block's last vector may run into the next, which is written after it. */
GP_OUT_OF_LINE void gp_round_blocks(gp_row_block *blocks, int count, int64_t items) {
  for (int n = count; n < GP_LANES; n++) blocks[n] = (gp_row_block){0};
  gp_f32 scales = gp_scales_of_blocks(blocks);
  if (gp_any(~(scales < INFINITY)))
    for (int n = 0; n < count; n++)
      if (!isfinite(scales[n])) scales[n] = gp_scale_of_huge(blocks[n].from, 1, blocks[n].count);
  const gp_f32 factors = 1 / scales;
  for (int n = 0; n < count; n++) {
    const gp_row_block block = blocks[n];
    const gp_f32 factor = gp_splat(factors[n]);
    block.to[0] = scales[n];
    int64_t i = 0;
    for (; i + GP_LANES <= block.count; i += GP_LANES)
      gp_write_integers(block.to + 1, i, gp_nearest_integer(gp_read(block.from + i) * factor));
    for (; i < items; i += GP_LANES)
      gp_write_integers(block.to + 1, i, gp_nearest_integer(gp_read_padded(&block, i) * factor));
  }
}

static void gp_round_rows(float *to, const float *from, int64_t from_stride, int64_t rows,
                          const gp_packing *f) {
  gp_row_block blocks[GP_LANES];
  int count = 0;
  for (int64_t row = 0; row < rows; row++, to += f->row_words, from += from_stride)
    for (int64_t b = 0; b < f->blocks; b++) {
      blocks[count] = (gp_row_block){
          .from = from + b * f->items,
          .to = to + b * (1 + f->words),
          .count = gp_smaller(f->items, f->depth - b * f->items),
      };
      if (++count < GP_LANES) continue;
      gp_round_blocks(blocks, count, f->items);
      count = 0;
    }
  if (count) gp_round_blocks(blocks, count, f->items);
}

static void gp_widen_panel(float *to, const float *panel, int64_t first, int64_t count,
                           const gp_packing *f) {
  int64_t k = first % f->items;
  const float *block = panel + first / f->items * (GP_HEADER_LINES + f->words) * GP_PANEL;
  for (; count > 0; count--, k++, to += GP_PANEL) {
    if (k == f->items) {
      k = 0;
      block += (GP_HEADER_LINES + f->words) * GP_PANEL;
    }
    const float *line = block + (GP_HEADER_LINES + (k * GP_BITS >> 5)) * GP_PANEL;
    const int above = 32 - GP_BITS - (k * GP_BITS & 31);
    GP_UNROLLED(v, GP_PANEL / GP_LANES) {
      const gp_i32 integers = gp_read_words(line + v * GP_LANES) << above >> (32 - GP_BITS);
      const gp_f32 scales = gp_read(block + v * GP_LANES);
      gp_write(to + v * GP_LANES, __builtin_convertvector(integers, gp_f32) * scales);
    }
  }
}
