/* The products of a few rows with a strip. `rows`, `bits` and `form` are constants wherever these
 * are inlined. */
#pragma once

#include "blockwise/strip.h"

enum { GP_TILE_ROWS = 4 };

typedef gp_f32 gp_tile_sums[GP_TILE_ROWS][GP_STRIP_VECTORS];

GP_INLINE void gp_write_sums(const gp_strip *strip, gp_tile_sums sums, const gp_gemm_args *p,
                             int64_t row, int rows) {
  GP_UNROLLED(v, GP_STRIP_VECTORS)
    if (v * GP_LANES < strip->columns)
      GP_UNROLLED(r, rows)
        gp_write(p->result + (row + r) * p->result_stride + v * GP_LANES, sums[r][v]);
}

/* Each word of weights meets one word of rounded items, or with 4 bits, the even and the odd ones.
 */
GP_INLINE void gp_int8_tile(const gp_blockwise_plan *w, const gp_strip *strip,
                            const gp_gemm_args *p, int64_t first, int64_t row, int rows, int bits,
                            gp_dot_form form) {
  const int64_t blocks = w->blocks, block_words = w->block_words, row_bytes = blocks * w->op->block;
  const int8_t *items = (const int8_t *)w->plan.left + (first + row) * row_bytes;
  const float *left_scales = w->left_scales + (first + row) * blocks,
              *left_sums = w->left_sums + (first + row) * blocks;
  const float *words = strip->words;
  gp_tile_sums sums;
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, GP_STRIP_VECTORS) sums[r][v] = gp_splat(0);
  for (int64_t b = 0; b < blocks; b++) {
    gp_i32 dots[GP_TILE_ROWS][GP_STRIP_VECTORS];
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, GP_STRIP_VECTORS) dots[r][v] = (gp_i32){0};
    if (row == 0) gp_prefetch_scales(strip, b);
    for (int64_t n = 0; n < block_words; n++, words += GP_STRIP) {
      if (row == 0) gp_prefetch_words(strip, b * block_words + n);
      GP_UNROLLED(half, 8 / bits) {
        gp_i32 weights[GP_STRIP_VECTORS];
        GP_UNROLLED(v, GP_STRIP_VECTORS) {
          weights[v] = gp_read_words(words + v * GP_LANES);
          if (bits == 4) weights[v] = weights[v] >> 4 * half & 15 * GP_ONES;
        }
        GP_UNROLLED(r, rows) {
          const gp_i32 own = gp_splat_word(items + r * row_bytes);
          GP_UNROLLED(v, GP_STRIP_VECTORS) dots[r][v] = gp_dot(dots[r][v], weights[v], own, form);
        }
        items += sizeof(int32_t);
      }
    }
    GP_UNROLLED(v, GP_STRIP_VECTORS) {
      const gp_f32 scales = gp_read(strip->scales + b * GP_STRIP + v * GP_LANES);
      const gp_f32 zeros = gp_read(strip->zeros + b * strip->zeros_step + v * GP_LANES);
      GP_UNROLLED(r, rows) {
        const gp_f32 whole = __builtin_convertvector(dots[r][v], gp_f32);
        const gp_f32 centred = gp_fma(-zeros, gp_splat(left_sums[r * blocks + b]), whole);
        sums[r][v] = gp_fma(centred, scales * left_scales[r * blocks + b], sums[r][v]);
      }
    }
  }
  gp_write_sums(strip, sums, p, row, rows);
}

/* Returns weight `index` of each word, less its zero point. Under the exponent of 2^23, the bits of
 * a weight are that number plus the weight. */
GP_INLINE gp_f32 gp_centred_weights(const float *words, int index, int bits, gp_f32 zeros) {
  const gp_i32 weights = gp_read_words(words) >> index * bits & ((1 << bits) - 1);
  return (gp_f32)(weights | (gp_i32)gp_splat(0x1p23f)) - (zeros + 0x1p23f);
}

/* The rows are padded with zeros to whole blocks. */
GP_INLINE void gp_float_tile(const gp_blockwise_plan *w, const gp_strip *strip,
                             const gp_gemm_args *p, int64_t first, int64_t row, int rows,
                             int bits) {
  const int64_t block_words = w->block_words, pitch = w->blocks * w->op->block;
  const float *items = (const float *)w->plan.left + (first + row) * pitch, *words = strip->words;
  gp_tile_sums sums;
  GP_UNROLLED(r, rows)
    GP_UNROLLED(v, GP_STRIP_VECTORS) sums[r][v] = gp_splat(0);
  for (int64_t b = 0; b < w->blocks; b++) {
    gp_f32 zeros[GP_STRIP_VECTORS];
    gp_tile_sums dots;
    GP_UNROLLED(v, GP_STRIP_VECTORS) {
      zeros[v] = gp_read(strip->zeros + b * strip->zeros_step + v * GP_LANES);
      GP_UNROLLED(r, rows) dots[r][v] = gp_splat(0);
    }
    gp_prefetch_scales(strip, b);
    for (int64_t n = 0; n < block_words; n++, words += GP_STRIP, items += 32 / bits) {
      gp_prefetch_words(strip, b * block_words + n);
      GP_UNROLLED(index, 32 / bits)
        GP_UNROLLED(v, GP_STRIP_VECTORS) {
          const gp_f32 weights = gp_centred_weights(words + v * GP_LANES, index, bits, zeros[v]);
          GP_UNROLLED(r, rows)
            dots[r][v] = gp_accumulate(dots[r][v], gp_splat(items[r * pitch + index]), weights);
        }
    }
    GP_UNROLLED(v, GP_STRIP_VECTORS) {
      const gp_f32 scales = gp_read(strip->scales + b * GP_STRIP + v * GP_LANES);
      GP_UNROLLED(r, rows) sums[r][v] = gp_fma(dots[r][v], scales, sums[r][v]);
    }
  }
  gp_write_sums(strip, sums, p, row, rows);
}

/* Writes some blocks of the strip as panels of float32. */
GP_INLINE void gp_dequantize(const gp_blockwise_plan *w, const gp_strip *strip, int64_t first,
                             int64_t end, float *panels, int bits) {
  const int64_t panel_stride = (end - first) * w->op->block * GP_PANEL;
  for (int64_t c = 0; c < strip->columns; c += GP_LANES) {
    float *to = panels + c / GP_PANEL * panel_stride + c % GP_PANEL;
    const float *words = strip->words + first * w->block_words * GP_STRIP + c;
    for (int64_t b = first; b < end; b++) {
      const gp_f32 scales = gp_read(strip->scales + b * GP_STRIP + c);
      const gp_f32 zeros = gp_read(strip->zeros + b * strip->zeros_step + c);
      for (int64_t n = 0; n < w->block_words; n++, words += GP_STRIP)
        GP_UNROLLED(index, 32 / bits) {
          gp_write(to, gp_centred_weights(words, index, bits, zeros) * scales);
          to += GP_PANEL;
        }
    }
  }
}
