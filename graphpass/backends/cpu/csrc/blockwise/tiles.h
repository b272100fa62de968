/* The products of a few rows with a strip. `rows`, `bits` and `form` are constants wherever these
 * are inlined. */
#pragma once

#include "blockwise/strip.h"
#include "product/tiles.h"

enum { GP_TILE_ROWS = 4 };

/* A word of weights meets one word of rounded items, or with 4 bits, the even and the odd ones. */
GP_INLINE void gp_int8_tile(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int bits,
                            gp_dot_form form) {
  const gp_strip *strip = p->details;
  const gp_blockwise_plan *w = strip->w;
  const int64_t blocks = w->blocks, block_words = w->block_words, row = t->row;
  const float *items[GP_TILE_ROWS], *words = strip->words;
  int64_t k = 0;
  gp_find_rows(p, items, row, rows, rows);
  gp_sums sums;
  gp_clear_sums(sums, rows, GP_STRIP_VECTORS);
  for (int64_t b = 0; b < blocks; b++) {
    gp_i32 dots[GP_TILE_ROWS][GP_STRIP_VECTORS];
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, GP_STRIP_VECTORS) dots[r][v] = (gp_i32){0};
    if (row == 0) gp_prefetch_line(strip->scales + b * GP_STRIP + strip->scales_ahead);
    for (const float *end = words + block_words * GP_STRIP; words < end; words += GP_STRIP) {
      if (row == 0) gp_prefetch_line(words + strip->words_ahead);
      GP_UNROLLED(half, 8 / bits) {
        gp_i32 weights[GP_STRIP_VECTORS];
        GP_UNROLLED(v, GP_STRIP_VECTORS) {
          weights[v] = gp_read_words(words + v * GP_LANES);
          if (bits == 4) weights[v] = weights[v] >> 4 * half & 15 * GP_ONES;
        }
        GP_UNROLLED(r, rows) {
          const gp_i32 own = gp_splat_word(items[r] + k);
          GP_UNROLLED(v, GP_STRIP_VECTORS) dots[r][v] = gp_dot(dots[r][v], weights[v], own, form);
        }
        k++;
        GP_OPAQUE(k);
      }
    }
    int64_t number = (strip->row + row) * blocks + b;
    GP_UNROLLED(r, rows) {
      GP_OPAQUE(number);
      GP_UNROLLED(v, GP_STRIP_VECTORS) {
        const gp_f32 scales = gp_read(strip->scales + b * GP_STRIP + v * GP_LANES);
        const gp_f32 zeros = gp_read(strip->zeros + b * strip->zeros_step + v * GP_LANES);
        const gp_f32 whole = __builtin_convertvector(dots[r][v], gp_f32);
        const gp_f32 centred = gp_fma(-zeros, gp_splat(w->left_sums[number]), whole);
        sums[r][v] = gp_fma(centred, scales * w->left_scales[number], sums[r][v]);
      }
      number += blocks;
    }
  }
  gp_write_tile(p, t, sums, rows, GP_STRIP_VECTORS, t->columns);
}

/* Returns weight `index` of each word, less its zero point. Under the exponent of 2^23, the bits of
 * a weight are that number plus the weight. */
GP_INLINE gp_f32 gp_centred_weights(const float *words, int index, int bits, gp_f32 zeros) {
  const gp_i32 weights = gp_read_words(words) >> index * bits & ((1 << bits) - 1);
  return (gp_f32)(weights | (gp_i32)gp_splat(0x1p23f)) - (zeros + 0x1p23f);
}

/* The rows are padded with zeros to whole blocks. */
GP_INLINE void gp_float_tile(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int bits) {
  const gp_strip *strip = p->details;
  const int64_t blocks = strip->w->blocks, block_words = strip->w->block_words,
                pitch = p->left_stride;
  const float *items = p->left + t->row * pitch, *words = strip->words;
  gp_sums sums, dots;
  gp_clear_sums(sums, rows, GP_STRIP_VECTORS);
  for (int64_t b = 0; b < blocks; b++) {
    gp_f32 zeros[GP_STRIP_VECTORS];
    GP_UNROLLED(v, GP_STRIP_VECTORS)
      zeros[v] = gp_read(strip->zeros + b * strip->zeros_step + v * GP_LANES);
    gp_clear_sums(dots, rows, GP_STRIP_VECTORS);
    gp_prefetch_line(strip->scales + b * GP_STRIP + strip->scales_ahead);
    for (const float *end = words + block_words * GP_STRIP; words < end;
         words += GP_STRIP, items += 32 / bits) {
      gp_prefetch_line(words + strip->words_ahead);
      GP_UNROLLED(index, 32 / bits) {
        gp_f32 weights[GP_STRIP_VECTORS];
        GP_UNROLLED(v, GP_STRIP_VECTORS)
          weights[v] = gp_centred_weights(words + v * GP_LANES, index, bits, zeros[v]);
        GP_UNROLLED(r, rows) {
          const gp_f32 item = gp_splat(items[r * pitch + index]);
          GP_UNROLLED(v, GP_STRIP_VECTORS) dots[r][v] = gp_accumulate(dots[r][v], item, weights[v]);
        }
      }
    }
    GP_UNROLLED(v, GP_STRIP_VECTORS) {
      const gp_f32 scales = gp_read(strip->scales + b * GP_STRIP + v * GP_LANES);
      GP_UNROLLED(r, rows) sums[r][v] = gp_fma(dots[r][v], scales, sums[r][v]);
    }
  }
  gp_write_tile(p, t, sums, rows, GP_STRIP_VECTORS, t->columns);
}

/* A slice starts with a block. Where it ends within one, the rest spills into the next panel, which
 * is written after it. */
GP_INLINE void gp_dequantize(const gp_gemm_args *p, int64_t step, int64_t columns, int bits) {
  const gp_strip *strip = p->details;
  const gp_blockwise_plan *w = strip->w;
  const int64_t first = step / w->op->block, end = first + gp_divide_up(p->depth, w->op->block);
  for (int64_t c = 0; c < columns; c += GP_LANES) {
    float *to = p->widened + c / GP_PANEL * p->depth * GP_PANEL + c % GP_PANEL;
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

static int64_t gp_widen_blocks(const gp_gemm_args *p, gp_gemm_tile *t, int64_t first) {
  gp_trace("blockwise/dequantized");
  if (p->product->bits == 4) gp_dequantize(p, first, t->columns, 4);
  else gp_dequantize(p, first, t->columns, 8);
  return 0;
}

GP_INLINE void gp_blockwise_tile(const gp_gemm_args *p, gp_gemm_tile *t, int rows, int bits) {
  const gp_blockwise_plan *w = ((const gp_strip *)p->details)->w;
  gp_trace(w->op->rounds_left ? "blockwise/int8" : "blockwise/float");
  if (w->op->rounds_left) GP_WITH_DOT_FORM(w->form, gp_int8_tile(p, t, rows, bits, form));
  else gp_float_tile(p, t, rows, bits);
}

GP_INLINE void gp_blockwise_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int rows,
                                        int panels) {
  if (p->product->bits == 4) gp_blockwise_tile(p, t, rows, 4);
  else gp_blockwise_tile(p, t, rows, 8);
}

#define GP_BLOCKWISE_WIDEST(rows) GP_GEMM_PANELS
#define GP_BLOCKWISE_TILE(rows, panels) (rows <= GP_TILE_ROWS && panels == GP_GEMM_PANELS)
GP_DEFINE_TILING(gp_blockwise_tiling, gp_blockwise_microkernel, GP_PANEL, GP_BLOCKWISE_TILE,
                 GP_BLOCKWISE_WIDEST);

static gp_product gp_blockwise_product(int bits) {
  return (gp_product){&gp_blockwise_tiling, bits, .load_strip = gp_load_strip,
                      .widen = gp_widen_blocks};
}
