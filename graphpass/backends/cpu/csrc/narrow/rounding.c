#include "narrow/rounding.h"

#include "simd/convert.h"
#include "simd/dot.h"
#include "simd/shuffle.h"

/* A shorter block is taken to have this length, so that the squares that underflow do not count. */
#define GP_LEAST_LENGTH 0x1p-50f

/* Its squares have overflowed, or it is not finite. Returns a scale that holds for any format. */
static float gp_scale_of_huge(const float *from, int64_t stride, int64_t count, int bits) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += (double)from[i * stride] * from[i * stride];
  return isfinite(sum) ? sqrt(sum) / (bits == 8 ? INT8_MAX : GP_ROW_LENGTH) : NAN;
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

GP_INLINE gp_f32 gp_scales_of_blocks(const gp_row_block *blocks, int bits) {
  gp_f32 squares[GP_LANES], peaks[GP_LANES];
  for (int n = 0; n < GP_LANES; n++) {
    gp_f32 sum = gp_splat(0), peak = gp_splat(0);
    for (int64_t i = 0; i < blocks[n].count; i += GP_LANES) {
      const bool is_whole = __builtin_expect(i + GP_LANES <= blocks[n].count, true);
      const gp_f32 x = is_whole ? gp_read(blocks[n].from + i) : gp_read_padded(&blocks[n], i);
      sum = gp_fma(x, x, sum);
      if (bits == 8) peak = gp_larger_of(gp_abs_f32(x), peak);
    }
    squares[n] = sum;
    peaks[n] = peak;
  }
  if (bits == 16) return gp_scale_for(gp_sums_of_lanes(squares), GP_ROW_LENGTH);

  gp_f32 halves[2] = {0}, peak = gp_splat(0);
  gp_transpose_vectors(squares);
  gp_transpose_vectors(peaks);
  GP_UNROLLED(i, GP_LANES) {
    halves[i / 2 % 2] += squares[i];
    peak = gp_larger_of(peaks[i], peak);
  }
  const gp_f32 scale = gp_scale_for(gp_larger_of(halves[0], halves[1]), GP_BYTES_LENGTH);
  /* The last term brings back a NaN that taking the larger has lost. */
  return gp_larger_of(scale, peak * (1.0f / INT8_MAX)) + (halves[0] + halves[1]) * 0;
}

GP_INLINE void gp_write_integers(float *words, int64_t i, gp_f32 scaled, int bits) {
  const gp_i32 integers = gp_nearest_integer(scaled);
  if (bits == 8) gp_write_low_bytes((uint8_t *)words + i, integers + 128);
  else gp_write_shorts((int16_t *)words + i, integers);
}

/* A block's last vector may run into the next, which is written after it. */
GP_INLINE void gp_round_blocks(const gp_row_block *blocks, int count, int64_t items, int bits) {
  gp_f32 scales = gp_scales_of_blocks(blocks, bits);
  if (gp_any(~(scales < INFINITY)))
    for (int n = 0; n < count; n++)
      if (!isfinite(scales[n]))
        scales[n] = gp_scale_of_huge(blocks[n].from, 1, blocks[n].count, bits);
  const gp_f32 factors = 1 / scales;
  for (int n = 0; n < count; n++) {
    const gp_row_block block = blocks[n];
    const gp_f32 factor = gp_splat(factors[n]);
    block.to[0] = scales[n];
    int64_t i = 0;
    for (; i + GP_LANES <= block.count; i += GP_LANES)
      gp_write_integers(block.to + 1, i, gp_read(block.from + i) * factor, bits);
    for (; i < items; i += GP_LANES)
      gp_write_integers(block.to + 1, i, gp_read_padded(&block, i) * factor, bits);
  }
}

GP_OUT_OF_LINE void gp_round_some(gp_row_block *blocks, int count, const gp_narrow_format *f) {
  for (int n = count; n < GP_LANES; n++) blocks[n] = (gp_row_block){0};
  if (f->bits == 8) gp_round_blocks(blocks, count, f->items, 8);
  else gp_round_blocks(blocks, count, f->items, 16);
}

void gp_round_rows(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                   int64_t rows, const gp_narrow_format *f) {
  gp_row_block blocks[GP_LANES];
  int count = 0;
  for (int64_t row = 0; row < rows; row++, to += to_stride, from += from_stride)
    for (int64_t b = 0; b < f->blocks; b++) {
      blocks[count] = (gp_row_block){
          .from = from + b * f->items,
          .to = to + b * (1 + f->words),
          .count = gp_smaller(f->items, f->depth - b * f->items),
      };
      if (++count < GP_LANES) continue;
      gp_round_some(blocks, count, f);
      count = 0;
    }
  if (count) gp_round_some(blocks, count, f);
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
      if (!isfinite(scales[n])) scales[n] = gp_scale_of_huge(from + n, stride, count, 16);
  return scales;
}

void gp_round_columns(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int64_t columns, const gp_narrow_format *f) {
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

void gp_widen_panel(float *to, const float *panel, int64_t first, int64_t count,
                    const gp_narrow_format *f) {
  const int bits = f->bits, header = gp_header_lines(bits);
  int64_t k = first % f->items;
  const float *block = panel + first / f->items * (header + f->words) * GP_PANEL;
  for (; count > 0; count--, k++, to += GP_PANEL) {
    if (k == f->items) {
      k = 0;
      block += (header + f->words) * GP_PANEL;
    }
    const float *line = block + (header + (k * bits >> 5)) * GP_PANEL;
    const int above = 32 - bits - (k * bits & 31);
    GP_UNROLLED(v, GP_PANEL / GP_LANES) {
      const gp_i32 integers = gp_read_words(line + v * GP_LANES) << above >> (32 - bits);
      const gp_f32 scales = gp_read(block + v * GP_LANES);
      gp_write(to + v * GP_LANES, __builtin_convertvector(integers, gp_f32) * scales);
    }
  }
}
