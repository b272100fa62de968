/* A block of a product with weights in 16 bits, which are widened to float32.
 *
 * A few rows take as long as reading the weights does, and widen them in registers. Of more, the
 * first tile does so too, and leaves the strip of panels in the scratch for the microkernel of
 * float32. */
#pragma once

#include "matmul/blocks.h"
#include "simd/convert.h"

enum {
  GP_MAX_STREAMED_ROWS = 8,
  GP_STREAMED_TILE_ROWS = 4,
  GP_STREAMED_SUMS = GP_LANES == 16 ? 16 : 8, /* the registers of a tile */
  GP_STREAMED_PANELS = 4,                     /* the most that are read side by side */
  GP_HALVES_SCRATCH = GP_STRIP * (GP_SLICE_DEPTH + GP_UNROLL),
};

GP_INLINE gp_f32 gp_read_half(const uint16_t *address, bool is_bfloat) {
  return is_bfloat ? gp_read_bf16(address) : gp_read_f16(address);
}

/* These are the weights of one tile. */
typedef struct {
  const uint16_t *start;
  int64_t panel_stride, columns;
  const uint16_t *ahead; /* as many more are prefetched from here, in order */
  float *strip;          /* it gets the widened panels, if they are kept */
} gp_halves;

/* The arguments from `rows` on are constants wherever this is inlined. */
GP_INLINE void gp_halves_tile(const gp_gemm_args *p, gp_halves w, int rows, int panels, bool keeps,
                              bool is_bfloat) {
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t depth = p->depth, last = gp_divide_up(w.columns, GP_PANEL) - 1;
  const uint16_t *right[GP_STREAMED_PANELS];
  const float *left[GP_MAX_STREAMED_ROWS];
  gp_f32 sums[GP_MAX_STREAMED_ROWS][GP_STREAMED_PANELS * GP_PANEL_VECTORS];
  GP_UNROLLED(n, panels) right[n] = w.start + gp_smaller(n, last) * w.panel_stride;
  GP_UNROLLED(r, rows) {
    left[r] = p->left + r * p->left_stride;
    GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);
  }
  for (int64_t k = 0; k < depth; k++) {
    GP_UNROLLED(n, (panels + 1) / 2) gp_prefetch(w.ahead + (k * panels + 2 * n) * GP_PANEL);
    gp_f32 wide[GP_STREAMED_PANELS * GP_PANEL_VECTORS];
    GP_UNROLLED(v, vectors) {
      const int64_t n = v / GP_PANEL_VECTORS, item = k * GP_PANEL + v % GP_PANEL_VECTORS * GP_LANES;
      wide[v] = gp_read_half(right[n] + item, is_bfloat);
      if (keeps) gp_write(w.strip + n * depth * GP_PANEL + item, wide[v]);
      /* A wide tile has no registers to hold its weights, and a tall one none for its rows. */
      if (rows >= vectors) continue;
      GP_UNROLLED(r, rows) sums[r][v] = gp_accumulate(sums[r][v], gp_splat(left[r][k]), wide[v]);
    }
    if (rows < vectors) continue;
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, vectors) sums[r][v] = gp_accumulate(sums[r][v], gp_splat(left[r][k]), wide[v]);
  }
  GP_UNROLLED(v, vectors) {
    const int64_t own = v * GP_LANES;
    if (own >= w.columns) continue;
    GP_UNROLLED(r, rows) {
      float *result = p->result + r * p->result_stride + own;
      gp_f32 sum = p->accumulates ? sums[r][v] + gp_read(result) : sums[r][v];
      if (p->bias) sum += gp_read(p->bias + own);
      if (p->bounds) sum = gp_clamp(sum, p->bounds[0], p->bounds[1]);
      gp_write(result, sum);
    }
  }
}

GP_INLINE void gp_stream_halves(const gp_gemm_args *all, const uint16_t *weights, int64_t columns,
                                int rows, bool is_bfloat) {
  const int fitting = GP_STREAMED_SUMS / GP_PANEL_VECTORS / rows;
  const int panels = fitting >= GP_STREAMED_PANELS ? GP_STREAMED_PANELS : fitting >= 2 ? 2 : 1;
  const int64_t width = panels * GP_PANEL, depth = all->depth;
  gp_gemm_args p = *all;
  for (int64_t column = 0; column < columns; column += width) {
    const uint16_t *start = weights + column * depth;
    const gp_halves w = {.start = start,
                         .panel_stride = depth * GP_PANEL,
                         .columns = columns - column,
                         .ahead = start + width * depth};
    p.result = all->result + column;
    p.bias = all->bias ? all->bias + column : NULL;
    gp_halves_tile(&p, w, rows, panels, false, is_bfloat);
  }
}

GP_INLINE void gp_multiply_streamed(gp_gemm_args p, const uint16_t *weights, gp_result_block b,
                                    bool is_bfloat) {
  gp_trace("matmul/halves-streamed");
  for (int64_t rest = b.rows; rest > 0; rest -= GP_STREAMED_TILE_ROWS) {
    if (rest == 1) gp_stream_halves(&p, weights, b.columns, 1, is_bfloat);
    else if (rest == 2) gp_stream_halves(&p, weights, b.columns, 2, is_bfloat);
    else if (rest == 3) gp_stream_halves(&p, weights, b.columns, 3, is_bfloat);
    else gp_stream_halves(&p, weights, b.columns, 4, is_bfloat);
    p.left += GP_STREAMED_TILE_ROWS * p.depth;
    p.result += GP_STREAMED_TILE_ROWS * p.result_stride;
  }
}

GP_INLINE void gp_multiply_widened(const gp_gemm_args *all, const uint16_t *weights,
                                   gp_result_block b, int64_t slice, float *strip, bool is_bfloat) {
  gp_trace("matmul/halves-widened");
  for (int64_t column = 0; column < b.columns; column += GP_STRIP)
    for (int64_t k = 0; k < all->depth; k += slice) {
      const int64_t depth = gp_smaller(slice, all->depth - k);
      const bool is_last = k + depth == all->depth;
      gp_gemm_args p = {
          .product = &GP_EXTERN(gp_float32),
          .left = all->left + k,
          .left_stride = all->depth,
          .right = strip,
          .panel_stride = depth * GP_PANEL,
          .depth = depth,
          .result = all->result + column,
          .result_stride = all->result_stride,
          .accumulates = k > 0,
          .bias = is_last && all->bias ? all->bias + column : NULL,
          .bounds = is_last ? all->bounds : NULL,
      };
      const gp_halves w = {
          .start = weights + column * all->depth + k * GP_PANEL,
          .panel_stride = all->depth * GP_PANEL,
          .columns = gp_smaller(GP_STRIP, b.columns - column),
          .ahead = weights + (column + GP_STRIP) * all->depth + k * GP_STRIP,
          .strip = strip,
      };
      gp_halves_tile(&p, w, GP_GEMM_ROWS, GP_GEMM_PANELS, true, is_bfloat);
      p.left += GP_GEMM_ROWS * p.left_stride;
      p.result += GP_GEMM_ROWS * p.result_stride;
      gp_gemm(&p, b.rows - GP_GEMM_ROWS, w.columns, (const float *)w.ahead);
    }
}

GP_INLINE void gp_multiply_halves(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                                  float *scratch, bool is_bfloat) {
  const uint16_t *weights = (const uint16_t *)m->weights + b.column * m->depth;
  p.left = (const float *)m->left + b.row * m->depth;
  p.depth = p.left_stride = m->depth;
  if (b.rows <= GP_MAX_STREAMED_ROWS) gp_multiply_streamed(p, weights, b, is_bfloat);
  else gp_multiply_widened(&p, weights, b, m->slice_depth, scratch, is_bfloat);
}

static void gp_multiply_f16(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                            float *scratch) {
  gp_multiply_halves(m, b, p, scratch, false);
}

static void gp_multiply_bf16(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                             float *scratch) {
  gp_multiply_halves(m, b, p, scratch, true);
}

_Static_assert((int)GP_MAX_STREAMED_ROWS >= GP_GEMM_ROWS,
               "fewer rows fill no tile, and get slices deeper than the scratch");
