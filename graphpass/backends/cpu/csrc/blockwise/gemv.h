/* For a row or two, transposing the weights would take longer than fetching them. So each lane
 * takes one word of a column as it lies, and the lanes are added up at the end.
 *
 * A column's last vector reaches into the next, where it meets zeros. That takes finite scales, and
 * a vector's worth of columns after it. */
#pragma once

#include "blockwise/strip.h"

enum {
  GP_MAX_GEMV_ROWS = 2,
  GP_GEMV_COLUMNS = 4,  /* they share the loads of the row */
  GP_GEMV_AHEAD = 8192, /* the bytes by which the prefetches lead */
};

/* This is what one vector of words meets in a rounded row. */
struct gp_row_lanes {
  gp_i32 items[2]; /* with 8 bits, the first has all */
  gp_i32 start;    /* minus the zero point, times the sum of the lane's items */
  gp_f32 scales;
};

static int64_t gp_vectors_in_column(const gp_blockwise_plan *w) {
  return gp_divide_up(w->blocks * w->block_words, GP_LANES);
}

static void gp_spread_rows(const gp_blockwise_plan *w) {
  const int64_t vectors = gp_vectors_in_column(w), halves = 8 / w->op->bits;
  const int32_t *items = w->plan.left;
  const gp_i32 zero_point = (gp_i32){0} + (int32_t)((unsigned)GP_ONES << (w->op->bits - 1));
  memset(w->lanes, 0, w->plan.rows * vectors * sizeof *w->lanes);
  for (int64_t row = 0; row < w->plan.rows; row++) {
    gp_row_lanes *lanes = w->lanes + row * vectors;
    for (uint64_t b = 0, word = 0; b < (uint64_t)w->blocks; b++)
      for (int64_t n = 0; n < w->block_words; n++, word++, items += halves) {
        gp_row_lanes *own = &lanes[word / GP_LANES];
        own->items[0][word % GP_LANES] = items[0];
        own->items[1][word % GP_LANES] = halves == 2 ? items[1] : 0;
        own->scales[word % GP_LANES] = w->left_scales[row * w->blocks + b];
      }
    for (gp_row_lanes *own = lanes; own < lanes + vectors; own++) {
      GP_UNROLLED(half, 2)
        own->start = gp_dot(own->start, zero_point, own->items[half], GP_DOT_WIDENED);
      own->start = -own->start;
    }
  }
}

/* Returns the results of one row for a vector of columns. Where each vector of words lies in one
 * block, its lanes share a scale. */
GP_INLINE gp_f32 gp_gemv_columns(const gp_blockwise_plan *w, int64_t row, int64_t column, int bits,
                                 bool in_one_block, gp_dot_form form) {
  const int64_t blocks = w->blocks, length = blocks * w->block_words,
                vectors = gp_vectors_in_column(w);
  const int shift = __builtin_ctz(w->block_words);
  const gp_row_lanes *lanes = w->lanes + row * vectors;
  const gp_i32 picks = GP_LANE_NUMBERS >> shift;
  const int32_t *words = (const int32_t *)w->plan.weights + column * length;
  const float *scales = w->scales + column * blocks;
  gp_f32 results[GP_LANES];
  for (int first = 0; first < GP_LANES; first += GP_GEMV_COLUMNS) {
    gp_f32 sums[GP_GEMV_COLUMNS];
    GP_UNROLLED(n, GP_GEMV_COLUMNS) sums[n] = gp_splat(0);
    for (int64_t i = 0; i < vectors; i++) {
      const gp_row_lanes own = lanes[i];
      const char *ahead = (const char *)(words + i * GP_GEMV_COLUMNS * GP_LANES) + GP_GEMV_AHEAD;
      GP_UNROLLED(line, GP_GEMV_COLUMNS * GP_LANES / GP_LINE_FLOATS)
        gp_prefetch_near(ahead + line * GP_LINE_BYTES);
      gp_prefetch(scales + (i * GP_GEMV_COLUMNS * GP_LANES >> shift) +
                  GP_GEMV_AHEAD / GP_LINE_FLOATS);
      GP_UNROLLED(n, GP_GEMV_COLUMNS) {
        const gp_i32 weights = gp_read_words(words + n * length + i * GP_LANES);
        gp_i32 dots = own.start;
        GP_UNROLLED(half, 8 / bits)
          dots = gp_dot(dots, bits == 4 ? weights >> 4 * half & 15 * GP_ONES : weights,
                        own.items[half], form);
        const float *own_scales = scales + n * blocks + (i * GP_LANES >> shift);
        const gp_f32 scale =
            in_one_block ? gp_splat(*own_scales) : gp_look_up(gp_read(own_scales), picks);
        sums[n] = gp_fma(__builtin_convertvector(dots, gp_f32), scale * own.scales, sums[n]);
      }
    }
    GP_UNROLLED(n, GP_GEMV_COLUMNS) results[first + n] = sums[n];
    words += GP_GEMV_COLUMNS * length;
    scales += GP_GEMV_COLUMNS * blocks;
  }
  return gp_sums_of_lanes(results);
}

GP_INLINE gp_f32 gp_gemv_in_bits(const gp_blockwise_plan *w, int64_t row, int64_t column,
                                 int bits) {
  if (w->block_words >= GP_LANES)
    GP_WITH_DOT_FORM(w->form, return gp_gemv_columns(w, row, column, bits, true, form));
  GP_WITH_DOT_FORM(w->form, return gp_gemv_columns(w, row, column, bits, false, form));
}

/* Returns how many of the block's columns it has computed, which are whole panels. */
GP_OUT_OF_LINE int64_t gp_gemv_block(const gp_blockwise_plan *w, gp_result_block b,
                                     const gp_gemm_args *p) {
  const int64_t safe = gp_smaller(b.columns, w->plan.columns - b.column - GP_LANES);
  const int64_t columns = gp_larger(safe, 0) / GP_PANEL * GP_PANEL;
  if (columns) gp_trace("blockwise/gemv");
  for (int64_t c = 0; c < columns; c += GP_LANES)
    for (int64_t r = 0; r < b.rows; r++) {
      gp_f32 results;
      if (w->op->bits == 4) results = gp_gemv_in_bits(w, r, b.column + c, 4);
      else results = gp_gemv_in_bits(w, r, b.column + c, 8);
      gp_write(p->result + r * p->result_stride + c, results);
    }
  return columns;
}
