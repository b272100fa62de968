/* A quantized product multiplies integers of a few bits, which are rounded from floats. Its depth
 * is cut into blocks, and each block of each row and column has a scale of its own. The microkernel
 * sums a block in integers, and then adds it to a tile of floats, with its scales.
 *
 * The scales bound the Euclidean lengths of the integers. By Cauchy-Schwarz no sum then overflows,
 * whatever the data. All CPUs compute the same integers.
 *
 *     a row, for each block       scale, word, word, ...
 *     a panel, for each block     a header that starts with a line of scales, a line for each word
 *
 * graphpass/backends/cpu/rounding.py makes the weights, and docs/layouts.md has a picture.
 *
 * The file of a number type sets GP_BITS, GP_HEADER_LINES and GP_LARGEST_ITEM, includes this, and
 * defines the functions that are only declared here and in rounding.h. The details of a call are a
 * gp_packing. */
#pragma once

#include "product/rounding.h"
#include "product/tiles.h"

/* The sum of a block starts from a vector of its header, takes each word, and becomes a float. */
GP_INLINE gp_i32 gp_start_block(const float *header, gp_dot_form form);
GP_INLINE gp_i32 gp_add_word(gp_i32 sum, gp_i32 item, gp_i32 weights, gp_dot_form form);
GP_INLINE gp_f32 gp_end_block(gp_i32 sum, gp_dot_form form);

enum {
  GP_LOW_ROWS = (GP_GEMM_ROWS + 1) / 2,
  GP_ROW_PANELS = GP_LANES > 4 ? 4 : 2, /* of a tile of one row */
  GP_TILE_COLUMNS = 4 * GP_PANEL,
  GP_MAX_PREFETCHED_LINES = 32, /* for each block */
};

/* Some floats, in rows. With a stride of 0 they are all one row. */
typedef struct {
  float *data;
  int64_t stride;
} gp_float_rows;

/* The block starts at the word `first` of each row. */
GP_INLINE void gp_add_block(gp_float_rows to, gp_float_rows from, const float *const *left,
                            int64_t first, const float *right, int64_t panel_stride,
                            int64_t line_stride, int64_t words, int height, int vectors,
                            gp_dot_form form) {
  gp_i32 sums[GP_GEMM_ROWS][GP_TILE_COLUMNS / GP_LANES], held[GP_TILE_COLUMNS / GP_LANES];
  GP_UNROLLED(v, vectors) {
    const gp_i32 start = gp_start_block(right + gp_across(v, panel_stride), form);
    GP_UNROLLED(r, height) sums[r][v] = start;
  }
  const float *line = right + GP_HEADER_LINES * line_stride;
  int64_t k = first;
  do {
    GP_UNROLLED(turn, 2) {
      GP_UNROLLED(v, vectors) held[v] = gp_read_words(line + gp_across(v, panel_stride));
      GP_UNROLLED(r, height) {
        const gp_i32 item = gp_splat_word(left[r] + k + 1 + turn);
        GP_UNROLLED(v, vectors) sums[r][v] = gp_add_word(sums[r][v], item, held[v], form);
      }
      line += line_stride;
    }
    k += 2;
    GP_OPAQUE(k);
  } while (k < first + words);
  GP_UNROLLED(r, height) {
    const gp_f32 scale = gp_splat(left[r][first]);
    GP_UNROLLED(v, vectors) {
      const gp_f32 sum =
          gp_end_block(sums[r][v], form) * gp_read(right + gp_across(v, panel_stride));
      gp_write(to.data + v * GP_LANES, gp_fma(sum, scale, gp_read(from.data + v * GP_LANES)));
    }
    to.data += to.stride;
    from.data += from.stride;
    GP_OPAQUE(to.data);
    GP_OPAQUE(from.data);
  }
}

GP_INLINE void gp_add_blocks(const gp_gemm_args *p, gp_gemm_tile *t, gp_float_rows to,
                             gp_float_rows from, int height, int panels, gp_dot_form form) {
  const gp_packing *packing = p->details;
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t words = packing->words, blocks = packing->blocks, lines = GP_HEADER_LINES + words;
  /* A slab is in the cache already. With few rows, the CPU sees the panels coming. */
  const int64_t share =
      gp_smaller(gp_divide_up(panels * lines * t->step, GP_TURN_BYTES), GP_MAX_PREFETCHED_LINES);
  const int64_t prefetched = p->offsets || t->step == GP_TURN_BYTES ? 0 : share * GP_LINE_BYTES;
  int64_t run = 0;
  do {
    const float *left[GP_GEMM_ROWS];
    /* The first run also brings the initial values. */
    if (!gp_find_run(p, left, run, t->row, t->rows, height) && run > 0) continue;
    for (int64_t b = run * blocks, first = 0; b < (run + 1) * blocks; b++, first += 1 + words) {
      for (int64_t i = 0; i < prefetched; i += GP_LINE_BYTES) gp_prefetch(t->next + i);
      t->next += prefetched;
      const float *right = t->right + (p->offsets ? p->offsets[b] : b * lines * GP_PANEL);
      GP_OPAQUE(to.data);
      gp_add_block(to, from, left, first, right, p->panel_stride, packing->line_stride, words,
                   height, vectors, form);
      from = to;
    }
  } while (++run < p->runs.count);
  if (!p->bounds) return;
  const float low = p->bounds[0], high = p->bounds[1];
  GP_UNROLLED(r, height)
    GP_UNROLLED(v, vectors) {
      float *total = to.data + r * to.stride + v * GP_LANES;
      gp_write(total, gp_clamp(gp_read(total), low, high));
    }
}

/* Copies the column units of a tile that are inside the result. */
GP_OUT_OF_LINE void gp_copy_tile(gp_float_rows to, gp_float_rows from, const gp_gemm_tile *t,
                                 int height, int panels) {
  const int64_t rows = gp_smaller(t->rows, height);
  const int64_t columns = gp_smaller(gp_round_up(t->columns, GP_COLUMN_UNIT), panels * GP_PANEL);
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c += GP_LANES) {
      GP_OPAQUE(c); /* or the loop becomes a call of memcpy, which is slow for short rows */
      gp_write(to.data + r * to.stride + c, gp_read(from.data + r * from.stride + c));
    }
}

/* The bias is the initial value, unless the product accumulates. A tile that reaches beyond the
 * result goes by way of a buffer. */
GP_INLINE void gp_quantized_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int height,
                                        int panels) {
  static const float zeros[GP_TILE_COLUMNS];
  _Alignas(GP_LINE_BYTES) float buffer[GP_GEMM_ROWS * GP_TILE_COLUMNS];
  const gp_float_rows result = {p->result + t->row * p->result_stride + t->column,
                                p->result_stride};
  const gp_float_rows bias = {(float *)(p->bias ? p->bias + t->column : zeros), 0};
  gp_float_rows to = result, from = p->accumulates ? result : bias;
  if (t->rows < height || t->columns <= panels * GP_PANEL - GP_COLUMN_UNIT) {
    to = (gp_float_rows){buffer, GP_TILE_COLUMNS};
    GP_UNROLLED(r, height)
      GP_UNROLLED(v, panels * GP_PANEL_VECTORS)
        gp_write(buffer + r * to.stride + v * GP_LANES, gp_splat(0));
    gp_copy_tile(to, from, t, height, panels);
    from = to;
  }
  if (GP_MAY_HAVE_DOT && ((const gp_packing *)p->details)->has_dot_product)
    gp_add_blocks(p, t, to, from, height, panels, GP_DOT_NATIVE);
  else gp_add_blocks(p, t, to, from, height, panels, GP_HAS_PAIRS ? GP_DOT_PAIRS : GP_DOT_WIDENED);
  if (to.data == buffer) gp_copy_tile(result, to, t, height, panels);
}

#define GP_QUANTIZED_WIDEST(rows) (rows == 1 ? GP_ROW_PANELS : GP_GEMM_PANELS)
#define GP_QUANTIZED_TILE(rows, panels) \
  (rows == 1 ? panels == GP_ROW_PANELS  \
             : (rows == GP_LOW_ROWS || rows == GP_GEMM_ROWS) && panels <= GP_GEMM_PANELS)
GP_DEFINE_TILING(gp_quantized_tiling, gp_quantized_microkernel, GP_PANEL, GP_QUANTIZED_TILE,
                 GP_QUANTIZED_WIDEST);

/* These are the members that the records of all quantized products have in common. */
#define GP_QUANTIZED_PRODUCT(name)                                                              \
  .tiling = &gp_quantized_tiling, .bits = GP_BITS, .header_lines = GP_HEADER_LINES,             \
  .round_rows = gp_round_rows, .widen_panel = gp_widen_panel, .matmul_variant = "matmul/" name, \
  .region_variant = "region/" name
