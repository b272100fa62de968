/* A strip is a few vectors of columns, transposed so that each lane has a column of its own:
 *
 *     words    [block][word of the block][column]    a word is 8 or 4 weights in a row
 *     scales   [block][column]
 *     zeros    [block][column]                       as floats */
#pragma once

#include "blockwise/blockwise.h"
#include "matmul/blocks.h"
#include "simd/dot.h"
#include "simd/shuffle.h"

enum { GP_STRIP_VECTORS = GP_STRIP / GP_LANES };

typedef struct gp_row_lanes gp_row_lanes;

typedef struct {
  gp_matmul_plan plan;
  gp_product product;
  const gp_blockwise_parameters *op;
  int64_t blocks, block_words;
  const float *scales, *bias;
  const uint8_t *zeros;
  gp_dot_form form;
  bool dequantizes; /* whether the weights are written out as floats */
  /* The rounded rows have a scale and a sum for each block. */
  float *left_scales, *left_sums;
  gp_row_lanes *lanes; /* NULL unless gemv.h takes the rows */
} gp_blockwise_plan;

/* These are the details of the product, which its hook fills anew for each strip. */
typedef struct {
  const gp_blockwise_plan *w;
  int64_t row, column; /* where the product starts in the whole result */
  float *words, *scales, *zeros;
  int64_t zeros_step; /* is 0 where all blocks have the default */
  /* The words and the scales of the next strip lie so many floats from these. */
  int64_t words_ahead, scales_ahead;
} gp_strip;

static int64_t gp_strip_floats(const gp_blockwise_plan *w) {
  return w->blocks * (w->block_words + 2) * GP_STRIP;
}

static gp_strip gp_strip_in(float *scratch, const gp_blockwise_plan *w, int64_t row,
                            int64_t column) {
  float *scales = scratch + w->blocks * w->block_words * GP_STRIP,
        *zeros = scales + w->blocks * GP_STRIP;
  return (gp_strip){w, row, column, scratch, scales, zeros, .zeros_step = w->zeros ? GP_STRIP : 0};
}

/* Transposes `columns` runs of `length` words. The lanes beyond them repeat the last. */
static void gp_transpose_runs(float *to, const float *from, int64_t length, int64_t columns) {
  for (int64_t c = 0; c < GP_STRIP; c += GP_LANES) {
    const float *runs[GP_LANES];
    GP_UNROLLED(n, GP_LANES) runs[n] = from + gp_smaller(c + n, columns - 1) * length;
    for (int64_t i = 0; i < length && length < GP_LANES; i++)
      GP_UNROLLED(n, GP_LANES) memcpy(to + i * GP_STRIP + c + n, runs[n] + i, sizeof(float));
    for (int64_t next = 0; next < length && length >= GP_LANES; next += GP_LANES) {
      const int64_t i = gp_smaller(next, length - GP_LANES);
      gp_f32 square[GP_LANES];
      GP_UNROLLED(n, GP_LANES) square[n] = gp_read(runs[n] + i);
      gp_transpose_vectors(square);
      GP_UNROLLED(n, GP_LANES) gp_write(to + (i + n) * GP_STRIP + c, square[n]);
    }
  }
}

static void gp_load_zeros(const gp_strip *strip, int64_t column, int64_t columns) {
  const gp_blockwise_plan *w = strip->w;
  const int64_t bits = w->op->bits, bytes = gp_divide_up(w->blocks * bits, 8);
  for (int64_t c = 0; c < GP_STRIP; c++) {
    if (!w->zeros) {
      strip->zeros[c] = 1 << (bits - 1);
      continue;
    }
    const uint8_t *own = w->zeros + (column + gp_smaller(c, columns - 1)) * bytes;
    for (int64_t b = 0; b < w->blocks; b++)
      strip->zeros[b * GP_STRIP + c] = bits == 8 ? own[b] : own[b >> 1] >> (b & 1) * 4 & 15;
  }
}

static void gp_load_strip(const gp_gemm_args *p, int64_t column, int64_t columns) {
  gp_strip *strip = (gp_strip *)p->details;
  const gp_blockwise_plan *w = strip->w;
  const int64_t length = w->blocks * w->block_words;
  const float *scales = w->scales + (strip->column + column) * w->blocks;
  strip->words_ahead = p->right + GP_STRIP * length - strip->words;
  strip->scales_ahead = scales + GP_STRIP * w->blocks - strip->scales;
  gp_transpose_runs(strip->words, p->right, length, columns);
  gp_transpose_runs(strip->scales, scales, w->blocks, columns);
  gp_load_zeros(strip, strip->column + column, columns);
}

/* A tile asks for the next strip in order, at the pace at which it reads this. */
GP_INLINE void gp_prefetch_line(const float *line) {
  GP_UNROLLED(n, GP_GEMM_PANELS) gp_prefetch(line + n * GP_PANEL);
}
