/* A head's key and value go into panels, of floats or rounded to 16 bits. Each is then multiplied
 * by a block of rows, a chunk of keys at a time. */
#pragma once

#include "attention/plan.h"
#include "narrow/product.h"

enum {
  GP_PACKED_BAND = 4,      /* the rows that are packed side by side */
  GP_MIN_NARROW_SIZE = 48, /* any smaller side does not repay the rounding */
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

/* These buffers are a task's own. Only a narrow attention has the last two. */
typedef struct {
  float *key, *value;
  float *wide, *rows;
} gp_panels;

static bool gp_rounds(const gp_attention_plan *a) {
  return gp_is_narrow(a->attention->bits) &&
         gp_smaller(a->queries, a->keys) >= GP_MIN_NARROW_SIZE &&
         gp_smaller(a->depth, a->width) >= GP_MIN_NARROW_SIZE;
}

static gp_narrow_format gp_key_format(const gp_attention_plan *a) {
  return gp_stored_format(16, a->depth);
}

/* A chunk is one block, so that a causal query can stop anywhere in it. */
static gp_narrow_format gp_value_format(int64_t keys) {
  return gp_format_in_blocks(16, keys, GP_MOST_SHORTS_IN_BLOCK);
}

/* Returns the lines in a panel of the key. */
static int64_t gp_key_lines(const gp_attention_plan *a) {
  const gp_narrow_format format = gp_key_format(a);
  return gp_rounds(a) ? gp_panel_lines(&format) : a->depth;
}

/* Returns the lines in a panel of the value, up to a chunk's start or to the end. */
static int64_t gp_value_lines(const gp_attention_plan *a, int64_t keys) {
  return gp_rounds(a) ? gp_divide_up(keys, a->chunk) * (1 + a->chunk / 2) : keys;
}

static void gp_pack_key(const gp_attention_plan *a, const gp_panels *panels, const float *key) {
  if (!gp_rounds(a)) return gp_pack_panels(panels->key, key, &a->key, a->depth, a->keys);
  const gp_narrow_format format = gp_key_format(a);
  for (int64_t c = 0; c < a->keys; c += GP_PANEL) {
    const int64_t columns = gp_smaller(GP_PANEL, a->keys - c);
    gp_pack_panels(panels->wide, key + c * gp_step(&a->key, 0), &a->key, a->depth, columns);
    gp_round_columns(panels->key + c * gp_panel_lines(&format), GP_PANEL, panels->wide, GP_PANEL,
                     GP_PANEL, &format);
  }
}

static void gp_pack_value(const gp_attention_plan *a, const gp_panels *panels, const float *value) {
  if (!gp_rounds(a)) return gp_pack_panels(panels->value, value, &a->value, a->keys, a->width);
  for (int64_t done = 0; done < a->keys; done += a->chunk) {
    const gp_narrow_format format = gp_value_format(gp_smaller(a->chunk, a->keys - done));
    const float *chunk = value + done * gp_step(&a->value, 1);
    float *to = panels->value + gp_value_lines(a, done) * GP_PANEL;
    gp_pack_panels(panels->wide, chunk, &a->value, format.depth, a->width);
    for (int64_t c = 0; c < a->width; c += GP_PANEL)
      gp_round_columns(to + c * gp_value_lines(a, a->keys), GP_PANEL,
                       panels->wide + c * format.depth, GP_PANEL, GP_PANEL, &format);
  }
}

/* `p` has rows of floats, whatever the panels have. */
static void gp_multiply_panels(const gp_attention_plan *a, const gp_panels *panels, gp_gemm_args p,
                               gp_narrow_format format, int64_t rows, int64_t columns,
                               const float *after) {
  if (!gp_rounds(a)) return gp_gemm(&p, rows, columns, after);
  gp_round_rows(panels->rows, gp_row_words(&format), p.left, p.left_stride, rows, &format);
  p.left = panels->rows;
  p.left_stride = gp_row_words(&format);
  const gp_narrowing narrowing = gp_narrowing_of(a->call->state, format);
  gp_narrow_gemm(&p, &narrowing, rows, columns);
}
