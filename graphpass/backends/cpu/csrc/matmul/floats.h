/* A block of a product with float32 weights, a slice of the depth at a time. */
#pragma once

#include "matmul/blocks.h"

/* The last slice of the depth also applies the bias and the bounds of `p`. */
static void gp_multiply_floats(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                               float *scratch) {
  const int64_t padded = gp_round_up(b.columns, GP_PANEL);
  const float *weights = (const float *)m->weights + b.column * m->depth, *bias = p.bias,
              *bounds = p.bounds;
  gp_prefetcher prefetcher;
  gp_prefetcher *const for_epilogue = gp_prefetch_epilogue(m, b, &prefetcher);
  p.left_stride = m->depth;
  p.panel_stride = m->depth * GP_PANEL;
  for (int64_t k = 0; k < m->depth; k += p.depth) {
    p.depth = gp_smaller(m->slice_depth, m->depth - k);
    bool is_last = k + p.depth == m->depth;
    p.left = (const float *)m->left + b.row * m->depth + k;
    p.right = weights + k * GP_PANEL;
    p.accumulates = k > 0;
    p.bias = is_last ? bias : NULL;
    p.bounds = is_last ? bounds : NULL;
    p.prefetcher = is_last ? for_epilogue : NULL;
    const float *after = is_last ? weights + padded * m->depth : p.right + p.depth * GP_PANEL;
    gp_gemm(&p, b.rows, b.columns, after);
  }
}
