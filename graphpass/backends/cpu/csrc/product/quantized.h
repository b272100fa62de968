/* A quantized product multiplies integers of a few bits, which are rounded from floats. Its depth
 * is cut into blocks, and each block of each row and column has a scale of its own. The microkernel
 * sums a block in integers, and then adds it to a tile of floats, with its scales.
 *
 *     a row, for each block       scale, word, word, ...
 *     a panel, for each block     a header that starts with a line of scales, a line for each word
 *
 * graphpass/backends/cpu/rounding.py makes the weights, and docs/layouts.md has a picture.
 *
 * The file of a number type sets the constants that int16.c does, includes this, and defines the
 * functions that are only declared here and in rounding.h. The details of a call are a gp_packing.
 */
#pragma once

#include "product/rounding.h"
#include "product/tiles.h"

/* The sum of a block starts from a vector of its header, takes each word, and ends in 32 bits. */
GP_INLINE gp_i32 gp_start_block(const float *header, int64_t line_stride, gp_dot_form form);
GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, gp_dot_form form);
GP_INLINE gp_i32 gp_end_block(gp_i32 sum, gp_dot_form form);

/* With AVX-512, a tile is small enough that its floats stay in registers beside its integers. */
enum { GP_KEEPS_TOTALS = GP_LANES == 16, GP_ROW_PANELS = GP_LANES > 4 ? 4 : 2 };

typedef gp_i32 gp_integer_sums[GP_MAX_TILE][GP_ROW_PANELS * GP_PANEL_VECTORS];

/* What a tile's loops carry along. */
typedef struct {
  const float *left[GP_MAX_TILE];
  int64_t panel_stride, line_stride, words;
  const char *next; /* is prefetched, and moves on by `step` in each turn */
  int64_t step;
} gp_tile_cursor;

/* The block's words follow its scale, which is the word `first` of each row. */
GP_INLINE void gp_sum_block(gp_integer_sums sums, gp_tile_cursor *c, int64_t first,
                            const float *right, int height, int vectors, gp_dot_form form) {
  gp_i32 held[GP_ROW_PANELS * GP_PANEL_VECTORS];
  GP_UNROLLED(v, vectors) {
    const gp_i32 start =
        gp_start_block(right + gp_across(v, c->panel_stride), c->line_stride, form);
    GP_UNROLLED(r, height) sums[r][v] = start;
  }
  const float *line = right + GP_HEADER_LINES * c->line_stride;
  int64_t k = first + 1;
  const int64_t end = k + c->words;
  do {
    GP_UNROLLED(turn, 2) {
      GP_UNROLLED(v, vectors) held[v] = gp_read_words(line + gp_across(v, c->panel_stride));
      GP_UNROLLED(r, height) {
        const gp_i32 item = gp_splat_word(c->left[r] + k);
        GP_UNROLLED(v, vectors) sums[r][v] = gp_add_word(sums[r][v], item, held[v], form);
      }
      line += c->line_stride;
      k++;
      GP_OPAQUE(line);
      GP_OPAQUE(k);
    }
    if (height > 2) {
      gp_prefetch(c->next);
      c->next += c->step;
    }
  } while (k < end);
}

GP_INLINE void gp_quantized_tile(const gp_gemm_args *p, gp_gemm_tile *t, int height, int panels,
                                 gp_dot_form form) {
  const gp_packing *f = p->details;
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t blocks = f->blocks, lines = GP_HEADER_LINES + f->words;
  /* A turn reads half as much as one of floats, and the headers come on top. */
  gp_tile_cursor c = {.panel_stride = p->panel_stride,
                      .line_stride = f->line_stride,
                      .words = f->words,
                      .next = p->offsets ? (const char *)t->right : t->next,
                      .step = p->offsets ? 0 : (t->step * panels * 17 + 31) / 32};
  gp_sums own_totals;
  gp_clear_sums(own_totals, height, vectors);
  __typeof__(&*own_totals) totals = own_totals;
  int64_t run = 0;
  do {
    GP_OPAQUE(p); /* or gcc prepares both kinds of rows, which shows in a shallow tile */
    GP_OPAQUE(t);
    if (!gp_find_run(p, c.left, run, t->row, t->rows, height)) continue;
    for (int64_t b = run * blocks, first = 0; b < (run + 1) * blocks; b++, first += 1 + c.words) {
      GP_OPAQUE(b);
      const float *right = t->right + (p->offsets ? p->offsets[b] : b * lines * GP_PANEL);
      gp_integer_sums sums;
      gp_sum_block(sums, &c, first, right, height, vectors, form);
      if (!GP_KEEPS_TOTALS) GP_OPAQUE(totals);
      GP_UNROLLED(r, height) {
        const gp_f32 scale = gp_splat(c.left[r][first]);
        GP_UNROLLED(v, vectors) {
          const gp_f32 sum = __builtin_convertvector(gp_end_block(sums[r][v], form), gp_f32);
          const gp_f32 scaled = sum * gp_read(right + gp_across(v, c.panel_stride));
          totals[r][v] = gp_accumulate(totals[r][v], scaled, scale);
        }
      }
    }
  } while (++run < p->runs.count);
  t->next = c.next;
  gp_sums results;
  GP_UNROLLED(r, height)
    GP_UNROLLED(v, vectors) results[r][v] = totals[r][v];
  if (t->rows >= height && t->columns > panels * GP_PANEL - GP_COLUMN_UNIT)
    return gp_write_tile(p, t, results, height, vectors, panels * GP_PANEL);
  gp_sums part;
  GP_UNROLLED(r, height)
    GP_UNROLLED(v, vectors) part[r][v] = results[r][v];
  gp_write_part_of_tile(p, t, part, height, vectors);
}

GP_INLINE void gp_quantized_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int height,
                                        int panels) {
  if (GP_MAY_HAVE_DOT && ((const gp_packing *)p->details)->has_dot_product)
    gp_quantized_tile(p, t, height, panels, GP_DOT_NATIVE);
  else gp_quantized_tile(p, t, height, panels, GP_HAS_PAIRS ? GP_DOT_PAIRS : GP_DOT_WIDENED);
}

#if GP_LANES == 16
#define GP_QUANTIZED_WIDEST(rows) (rows == 1 ? GP_ROW_PANELS : rows <= 4 ? 3 : 2)
#define GP_QUANTIZED_TILE(rows, panels)                                                            \
  (rows == 1                                                                                       \
       ? panels == GP_ROW_PANELS                                                                   \
       : (panels == 1 && (rows == 4 || rows == 8)) || (panels == 2 && (rows == 4 || rows == 6)) || \
             (panels == 3 && (rows == 2 || rows == 4)))
#else
#define GP_QUANTIZED_WIDEST(rows) (rows == 1 ? GP_ROW_PANELS : 1)
#define GP_QUANTIZED_TILE(rows, panels) \
  (rows == 1 ? panels == GP_ROW_PANELS : panels == 1 && (rows == 2 || rows == 4 || rows == 6))
#endif
GP_DEFINE_TILING(gp_quantized_tiling, gp_quantized_microkernel, GP_PANEL, GP_QUANTIZED_TILE,
                 GP_QUANTIZED_WIDEST);

/* These are the members that the records of all quantized products have in common. */
#define GP_QUANTIZED_PRODUCT(name)                                                           \
  .tiling = &gp_quantized_tiling, .bits = GP_BITS, .block = GP_BLOCK,                        \
  .header_lines = GP_HEADER_LINES, .is_rotated = GP_IS_ROTATED, .round_rows = gp_round_rows, \
  .matmul_variant = "matmul/" name, .region_variant = "region/" name,                        \
  .conv_variant = "conv/" name, .attention_variant = "attention/" name
