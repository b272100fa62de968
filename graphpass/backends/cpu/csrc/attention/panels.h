/* A head's key and value go into panels, of floats or rounded to 16 bits. Each is then multiplied
 * by a block of rows, a chunk of keys at a time. */
#pragma once

#include "attention/plan.h"
#include "product/product.h"

enum {
  GP_PACKED_BAND = 4,       /* the rows that are packed side by side */
  GP_MIN_ROUNDED_SIZE = 48, /* any smaller side does not repay the rounding */
};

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

/* These buffers are a task's own. Only a quantized attention has `wide` and `rows`. */
typedef struct {
  float *key, *value;
  float *wide, *rows;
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

/* Both pack into panels of floats, and measure those while they are in the cache. */
static void gp_pack_keys_into(const gp_attention_plan *a, gp_panels *panels, float *to,
                              const float *from, int64_t keys) {
  gp_pack_panels(to, from, &a->key, a->depth, keys);
  if (a->spans)
    panels->longest_key = fmaxf(panels->longest_key, gp_longest_column(to, a->depth, keys));
}

static void gp_pack_values_into(const gp_attention_plan *a, gp_panels *panels, float *to,
                                const float *from, int64_t keys) {
  gp_pack_panels(to, from, &a->value, keys, a->width);
  if (a->spans) panels->has_finite_values &= gp_longest_column(to, keys, a->width) < INFINITY;
}

static bool gp_rounds(const gp_attention_plan *a) {
  return gp_is_quantized(a->attention->product) &&
         gp_smaller(a->queries, a->keys) >= GP_MIN_ROUNDED_SIZE &&
         gp_smaller(a->depth, a->width) >= GP_MIN_ROUNDED_SIZE;
}

static const gp_product *gp_product_of(const gp_attention_plan *a) {
  return gp_rounds(a) ? &GP_EXTERN(gp_int16) : &GP_EXTERN(gp_float32);
}

static gp_packing gp_key_packing(const gp_attention_plan *a) {
  return gp_stored_packing(gp_product_of(a), a->call->state, a->depth);
}

/* A chunk is one block, so that a causal query can stop anywhere in it. */
static gp_packing gp_value_packing(const gp_attention_plan *a, int64_t keys) {
  return gp_packing_in_blocks(gp_product_of(a), a->call->state, keys,
                              gp_rounds(a) * GP_MOST_SHORTS_IN_BLOCK);
}

/* Returns the lines in a panel of the value, up to a chunk's start or to the end. */
static int64_t gp_value_lines(const gp_attention_plan *a, int64_t keys) {
  return gp_rounds(a) ? gp_divide_up(keys, a->chunk) * (1 + a->chunk / 2) : keys;
}

static void gp_pack_key(const gp_attention_plan *a, gp_panels *panels, const float *key) {
  panels->longest_key = 0;
  if (!gp_rounds(a)) return gp_pack_keys_into(a, panels, panels->key, key, a->keys);
  const gp_packing f = gp_key_packing(a);
  for (int64_t c = 0; c < a->keys; c += GP_PANEL) {
    const int64_t columns = gp_smaller(GP_PANEL, a->keys - c);
    gp_pack_keys_into(a, panels, panels->wide, key + c * gp_step(&a->key, 0), columns);
    f.product->round_columns(panels->key + c / GP_PANEL * f.panel_words, GP_PANEL, panels->wide,
                             GP_PANEL, GP_PANEL, &f);
  }
}

static void gp_pack_value(const gp_attention_plan *a, gp_panels *panels, const float *value) {
  panels->has_finite_values = true;
  if (!gp_rounds(a)) return gp_pack_values_into(a, panels, panels->value, value, a->keys);
  for (int64_t done = 0; done < a->keys; done += a->chunk) {
    const gp_packing f = gp_value_packing(a, gp_smaller(a->chunk, a->keys - done));
    const float *chunk = value + done * gp_step(&a->value, 1);
    float *to = panels->value + gp_value_lines(a, done) * GP_PANEL;
    gp_pack_values_into(a, panels, panels->wide, chunk, f.depth);
    for (int64_t c = 0; c < a->width; c += GP_PANEL)
      f.product->round_columns(to + c * gp_value_lines(a, a->keys), GP_PANEL,
                               panels->wide + c * f.depth, GP_PANEL, GP_PANEL, &f);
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
