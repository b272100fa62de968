/* A block of a product with float32 weights, a slice of the depth at a time. */
#pragma once

#include "matmul/blocks.h"

static void gp_multiply_floats(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                               float *scratch) {
  gp_prefetcher prefetcher;
  p.product = m->product;
  p.widened = p.product->widen && b.rows > GP_MAX_STREAMED_ROWS ? scratch : NULL;
  p.left = (const float *)m->left + b.row * m->depth;
  p.depth = p.left_stride = m->depth;
  p.slice = m->slice_depth;
  p.panel_stride = m->depth * GP_PANEL * p.product->bits / 32;
  p.right = (const float *)m->weights + b.column / GP_PANEL * p.panel_stride;
  p.prefetcher = gp_prefetch_epilogue(m, b, &prefetcher);
  gp_gemm(&p, b.rows, b.columns, p.right + gp_divide_up(b.columns, GP_PANEL) * p.panel_stride);
}
