/* A block of a product with weights in 16 bits, which are widened to float32.
 *
 * A few rows take as long as reading the weights does, and widen them in registers. For more, a
 * strip of panels is widened into the scratch, and goes to the microkernel of float32. */
#pragma once

#include "matmul/blocks.h"
#include "simd/narrow.h"

enum {
  GP_MAX_STREAMED_ROWS = 8,
  GP_STREAMED_TILE_ROWS = 4,
  GP_STREAMED_SUMS = GP_LANES == 16 ? 16 : 8, /* the registers of a tile */
  GP_STREAMED_PANELS = 4,                     /* the most that are read side by side */
  GP_STRIP = 3 * GP_PANEL,
  GP_HALVES_SCRATCH = GP_STRIP * (GP_SLICE_DEPTH + GP_UNROLL),
};

GP_INLINE gp_f32 gp_read_half(const uint16_t *address, bool is_bfloat) {
  return is_bfloat ? gp_read_bf16(address) : gp_read_f16(address);
}

/* `rows` and `is_bfloat` are constants wherever this is inlined. */
GP_INLINE void gp_stream_halves(const gp_gemm_args *p, const uint16_t *weights, int64_t columns,
                                int rows, bool is_bfloat) {
  const int fitting = GP_STREAMED_SUMS / GP_PANEL_VECTORS / rows;
  const int panels = fitting >= GP_STREAMED_PANELS ? GP_STREAMED_PANELS : fitting >= 2 ? 2 : 1;
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t depth = p->depth, last = gp_round_up(columns, GP_PANEL) - GP_PANEL;
  for (int64_t column = 0; column < columns; column += panels * GP_PANEL) {
    const uint16_t *right[GP_STREAMED_PANELS];
    gp_f32 sums[GP_STREAMED_TILE_ROWS][GP_STREAMED_PANELS * GP_PANEL_VECTORS];
    GP_UNROLLED(n, panels) right[n] = weights + gp_smaller(column + n * GP_PANEL, last) * depth;
    GP_UNROLLED(r, rows)
      GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);
    for (int64_t k = 0; k < depth; k++) {
      /* The next tile lies right behind this one, and is asked for in order. */
      GP_UNROLLED(n, (panels + 1) / 2)
        gp_prefetch(right[0] + (depth + k) * panels * GP_PANEL + n * 2 * GP_PANEL);
      GP_UNROLLED(v, vectors) {
        const uint16_t *line = right[v / GP_PANEL_VECTORS] + k * GP_PANEL;
        const gp_f32 wide = gp_read_half(line + v % GP_PANEL_VECTORS * GP_LANES, is_bfloat);
        GP_UNROLLED(r, rows)
          sums[r][v] = gp_fma(gp_splat(p->left[r * depth + k]), wide, sums[r][v]);
      }
    }
    GP_UNROLLED(v, vectors) {
      const int64_t own = column + v * GP_LANES;
      if (own >= columns) continue;
      GP_UNROLLED(r, rows) {
        gp_f32 sum = p->bias ? sums[r][v] + gp_read(p->bias + own) : sums[r][v];
        if (p->bounds) sum = gp_clamp(sum, p->bounds[0], p->bounds[1]);
        gp_write(p->result + r * p->result_stride + own, sum);
      }
    }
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
  for (int64_t column = 0; column < b.columns; column += GP_STRIP) {
    const int64_t columns = gp_smaller(GP_STRIP, b.columns - column);
    for (int64_t k = 0; k < all->depth; k += slice) {
      const int64_t depth = gp_smaller(slice, all->depth - k);
      const bool is_last = k + depth == all->depth;
      for (int64_t c = 0; c < columns; c += GP_PANEL) {
        const uint16_t *from = weights + (column + c) * all->depth + k * GP_PANEL;
        for (int64_t i = 0; i < depth * GP_PANEL; i += GP_LANES)
          gp_write(strip + c * depth + i, gp_read_half(from + i, is_bfloat));
      }
      const gp_gemm_args p = {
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
      const uint16_t *next = weights + (column + GP_STRIP) * all->depth + k * GP_STRIP;
      gp_gemm(&p, b.rows, columns, (const float *)next);
    }
  }
}

GP_INLINE void gp_multiply_halves(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                                  float *scratch, bool is_bfloat) {
  const uint16_t *weights = (const uint16_t *)m->weights + b.column * m->depth;
  p.left = (const float *)m->left + b.row * m->depth;
  p.depth = m->depth;
  if (m->rows <= GP_MAX_STREAMED_ROWS) gp_multiply_streamed(p, weights, b, is_bfloat);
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
               "fewer rows get slices deeper than the scratch");
