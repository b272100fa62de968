/* A head's key and value go into panels, of floats or rounded. Each is then multiplied
 * by a block of rows, a chunk of keys at a time. */
#pragma once

#include <float.h>

#include "attention/plan.h"
#include "product/product.h"

enum { GP_PACKED_BAND = 4 }; /* the rows that are packed side by side */

/* Packs any part of one panel, an item at a time. Columns that the matrix lacks become 0. */
static void gp_pack_edge(float *to, const float *from, const gp_operand *operand, int64_t rows,
                         int64_t columns) {
  const int64_t down = gp_step(operand, 1), across = gp_step(operand, 0);
  for (int64_t r = 0; r < rows; r++, to += GP_PANEL, from += down) {
    memset(to, 0, GP_PANEL * sizeof(float));
    gp_copy_floats(to, from, across, columns);
  }
}

/* The matrix is read along its dense lines, a band of them at a time. */
static void gp_pack_panels(float *panels, const float *matrix, const gp_operand *operand,
                           int64_t rows, int64_t columns) {
  const int64_t down = gp_step(operand, 1), across = gp_step(operand, 0);
  const int64_t whole = columns / GP_PANEL * GP_PANEL;
  int64_t done = 0;
  if (across == 1) {
    for (; done + GP_PACKED_BAND <= rows; done += GP_PACKED_BAND)
      for (int64_t c = 0; c < whole; c += GP_PANEL)
        GP_UNROLLED(n, GP_PACKED_BAND) {
          const float *from = matrix + (done + n) * down + c;
          GP_UNROLLED(v, GP_PANEL_VECTORS)
            gp_write(panels + c * rows + (done + n) * GP_PANEL + v * GP_LANES,
                     gp_read(from + v * GP_LANES));
        }
  } else if (down == 1) {
    done = rows / GP_LANES * GP_LANES;
    for (int64_t c = 0; c < whole; c += GP_LANES) {
      float *to = panels + c / GP_PANEL * GP_PANEL * rows + c % GP_PANEL;
      for (int64_t r = 0; r < done; r += GP_LANES) {
        gp_f32 square[GP_LANES];
        GP_UNROLLED(n, GP_LANES) square[n] = gp_read(matrix + (c + n) * across + r);
        gp_transpose_vectors(square);
        GP_UNROLLED(n, GP_LANES) gp_write(to + (r + n) * GP_PANEL, square[n]);
      }
    }
  }
  for (int64_t c = 0; done < rows && c < whole; c += GP_PANEL)
    gp_pack_edge(panels + c * rows + done * GP_PANEL, matrix + c * across + done * down, operand,
                 rows - done, GP_PANEL);
  if (whole < columns)
    gp_pack_edge(panels + whole * rows, matrix + whole * across, operand, rows, columns - whole);
}

/* These buffers are a task's own. Only a quantized attention has `wide`, `rows` and factors. */
typedef struct {
  float *key, *value;
  float *wide, *rows;
  float *query_factors, *weight_factors, *inverses;
  /* These two are measured only for an attention that may skip keys. */
  float longest_key;
  bool has_finite_values;
} gp_panels;

GP_INLINE gp_f32 gp_nan_as_infinity(gp_f32 x) {
  return gp_select_f32(x == x, x, gp_splat(INFINITY));
}

/* Returns the length of the longest column in panels of floats, or Inf if one is not finite. */
static float gp_longest_column(const float *panels, int64_t rows, int64_t columns) {
  enum { GP_SUMS = 4 };
  gp_f32 longest = gp_splat(0);
  for (int64_t c = 0; c < columns; c += GP_LANES) {
    const float *lines = panels + c / GP_PANEL * GP_PANEL * rows + c % GP_PANEL;
    gp_f32 sums[GP_SUMS] = {0};
    for (int64_t r = 0; r < rows; r += GP_SUMS)
      GP_UNROLLED(n, GP_SUMS) {
        const gp_f32 x = r + n < rows ? gp_read(lines + (r + n) * GP_PANEL) : gp_splat(0);
        sums[n] = gp_fma(x, x, sums[n]);
      }
    longest = gp_larger_of(gp_nan_as_infinity(sums[0] + sums[1] + sums[2] + sums[3]), longest);
  }
  return sqrtf(gp_max_of_lanes(longest)[0]);
}

/* Packs into panels of floats, and measures those while they are in the cache. */
static void gp_pack_values_into(const gp_attention_plan *a, gp_panels *panels, float *to,
                                const float *from, int64_t keys) {
  gp_pack_panels(to, from, &a->value, keys, a->width);
  if (a->spans) panels->has_finite_values &= gp_longest_column(to, keys, a->width) < INFINITY;
}

static bool gp_rounds(const gp_attention_plan *a) { return gp_is_quantized(a->product); }

static gp_packing gp_key_packing(const gp_attention_plan *a) {
  return gp_packing_for(a->product, a->call->state, a->depth);
}

/* A chunk is one block. */
static gp_packing gp_value_packing(const gp_attention_plan *a, int64_t keys) {
  return gp_packing_for(a->product, a->call->state, keys);
}

/* Returns the lines in a panel of the value, up to a chunk's start or to the end. */
static int64_t gp_value_lines(const gp_attention_plan *a, int64_t keys) {
  if (!gp_rounds(a)) return keys;
  return gp_divide_up(keys, a->chunk) *
         (a->product->header_lines + a->chunk * a->product->bits / 32);
}

/* Returns a vector of a line, in panels of floats of this depth. */
GP_INLINE gp_f32 gp_read_sizes(const float *panels, int64_t depth, int64_t line, int64_t column) {
  const int64_t panel = column / GP_PANEL * depth, own = gp_smaller(line, depth - 1);
  return gp_abs_f32(gp_read(panels + (panel + own) * GP_PANEL + column % GP_PANEL));
}

/* A feature's factor is its share of each key, added up. So its unit does not matter, and neither
 * does the size of a key that a mask hides. */
static void gp_find_query_factors(const gp_attention_plan *a, const gp_panels *panels,
                                  int64_t count) {
  float *inverses = panels->wide + a->depth * gp_round_up(a->keys, GP_PANEL);
  for (int64_t c = 0; c < a->keys; c += GP_LANES) {
    gp_f32 peaks = gp_splat(FLT_MIN);
    for (int64_t k = 0; k < a->depth; k++)
      peaks = gp_larger_size(peaks, gp_read_sizes(panels->wide, a->depth, k, c));
    gp_write(inverses + c, 1 / peaks);
  }
  for (int64_t first = 0; first < count; first += GP_LANES) {
    gp_f32 sums[GP_LANES] = {0};
    for (int64_t c = 0; first < a->depth && c < a->keys; c += GP_LANES)
      GP_UNROLLED(n, GP_LANES)
        sums[n] = gp_fma(gp_read_sizes(panels->wide, a->depth, first + n, c), gp_read(inverses + c),
                         sums[n]);
    const gp_f32 shares = gp_sums_of_lanes(sums) * (1.0f / a->keys);
    gp_write(panels->query_factors + first, gp_at_least(shares, FLT_MIN));
  }
}

/* A key's factor is the size of its value, as one with most of the weight often has a tiny value.
 */
static void gp_find_weight_factors(const gp_attention_plan *a, const float *values, int64_t keys,
                                   float *factors, int64_t count) {
  for (int64_t first = 0; first < count; first += GP_LANES) {
    gp_f32 peaks[GP_LANES];
    GP_UNROLLED(n, GP_LANES) peaks[n] = gp_splat(FLT_MIN);
    for (int64_t c = 0; first < keys && c < a->width; c += GP_LANES)
      GP_UNROLLED(n, GP_LANES)
        peaks[n] = gp_larger_size(peaks[n], gp_read_sizes(values, keys, first + n, c));
    gp_write(factors + first, gp_fold_lanes(peaks, gp_larger_size));
  }
}

/* Rounds the wide panels, divided by the other operand's factors. They end up `stride` apart. */
static void gp_round_panels(const gp_panels *panels, gp_packing f, int64_t columns, float *to,
                            int64_t stride, const float *factors) {
  for (int64_t k = 0; k < f.depth; k += GP_LANES)
    gp_write(panels->inverses + k, 1 / gp_read(factors + k));
  f.factors = panels->inverses;
  for (int64_t c = 0; c < columns; c += GP_PANEL, to += stride)
    f.product->round_columns(to, GP_PANEL, panels->wide + c * f.depth, GP_PANEL, GP_PANEL, &f);
}

static void gp_pack_key(const gp_attention_plan *a, gp_panels *panels, const float *key) {
  float *floats = gp_rounds(a) ? panels->wide : panels->key;
  gp_pack_panels(floats, key, &a->key, a->depth, a->keys);
  if (a->spans) panels->longest_key = gp_longest_column(floats, a->depth, a->keys);
  if (!gp_rounds(a)) return;
  const gp_packing f = gp_key_packing(a);
  gp_find_query_factors(a, panels, gp_factor_floats(&f));
  gp_round_panels(panels, f, a->keys, panels->key, f.panel_words, panels->query_factors);
}

static void gp_pack_value(const gp_attention_plan *a, gp_panels *panels, const float *value) {
  panels->has_finite_values = true;
  if (!gp_rounds(a)) return gp_pack_values_into(a, panels, panels->value, value, a->keys);
  for (int64_t done = 0; done < a->keys; done += a->chunk) {
    const gp_packing f = gp_value_packing(a, gp_smaller(a->chunk, a->keys - done));
    const float *chunk = value + done * gp_step(&a->value, 1);
    float *to = panels->value + gp_value_lines(a, done) * GP_PANEL;
    gp_pack_values_into(a, panels, panels->wide, chunk, f.depth);
    gp_find_weight_factors(a, panels->wide, f.depth, panels->weight_factors + done,
                           gp_factor_floats(&f));
    gp_round_panels(panels, f, a->width, to, gp_value_lines(a, a->keys) * GP_PANEL,
                    panels->weight_factors + done);
  }
}

/* `p` has rows of floats, whatever the panels have. */
static void gp_multiply_panels(const gp_panels *panels, gp_gemm_args p, const gp_packing *f,
                               int64_t rows, int64_t columns, const float *after) {
  p.product = f->product;
  p.details = f;
  p.depth = f->depth;
  if (gp_is_quantized(f->product)) {
    f->product->round_rows(panels->rows, p.left, p.left_stride, rows, f);
    p.left = panels->rows;
    p.left_stride = f->row_words;
  }
  gp_gemm(&p, rows, columns, after);
}
