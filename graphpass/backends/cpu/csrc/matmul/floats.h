/* A block of a product with float32 weights, a slice of the depth at a time. */
#pragma once

#include "matmul/blocks.h"

static void gp_multiply_floats(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                               float *scratch) {
  gp_prefetcher prefetcher;
  p.product = &GP_EXTERN(gp_float32);
  p.left = (const float *)m->left + b.row * m->depth;
  p.depth = p.left_stride = m->depth;
  p.slice = m->slice_depth;
  p.right = (const float *)m->weights + b.column * m->depth;
  p.panel_stride = m->depth * GP_PANEL;
  p.prefetcher = gp_prefetch_epilogue(m, b, &prefetcher);
  gp_gemm(&p, b.rows, b.columns, p.right + gp_round_up(b.columns, GP_PANEL) * m->depth);
}
