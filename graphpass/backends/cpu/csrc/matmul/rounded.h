/* A block of a narrow product. A task rounds its rows once, and keeps them in its scratch. */
#pragma once

#include "matmul/blocks.h"

static void gp_load_rounded(const gp_matmul_plan *m, gp_result_block b, float *scratch) {
  const gp_narrow_format *format = &m->narrowing.format;
  const float *rows = (const float *)m->left + b.row * m->depth;
  gp_round_rows(scratch, gp_row_words(format), rows, m->depth, b.rows, format);
}

static void gp_multiply_rounded(const gp_matmul_plan *m, gp_result_block b, gp_gemm_args p,
                                float *scratch) {
  const gp_narrow_format *format = &m->narrowing.format;
  gp_trace(format->bits == 8 ? "matmul/int8" : "matmul/int16");
  gp_prefetcher prefetcher;
  p.prefetcher = gp_prefetch_epilogue(m, b, &prefetcher);
  p.left = scratch;
  p.left_stride = gp_row_words(format);
  p.right = (const float *)m->weights + b.column * gp_panel_lines(format);
  p.panel_stride = gp_panel_lines(format) * GP_PANEL;
  gp_narrow_gemm(&p, &m->narrowing, b.rows, b.columns);
}

/* Makes a product that has its sizes a narrow one, unless it has 32 bits. Returns whether the
 * weights have as many bytes as it will read. */
static bool gp_choose_bits(gp_matmul_plan *m, const gp_call *call, int bits,
                           const gp_view *weights) {
  const int64_t columns = gp_round_up(m->columns, GP_PANEL);
  if (!gp_is_narrow(bits)) return gp_size(&weights->shape) == m->depth * columns;
  m->narrowing = gp_narrowing_of(call->state, gp_stored_format(bits, m->depth));
  m->load_rows = gp_load_rounded;
  m->multiply = gp_multiply_rounded;
  const int64_t rows = gp_smaller(m->rows, gp_round_up(GP_BLOCK_ROWS, GP_GEMM_ROWS));
  m->scratch_floats = rows * gp_row_words(&m->narrowing.format) + GP_NARROW_SLACK;
  return gp_bytes(weights) ==
         gp_panel_lines(&m->narrowing.format) * columns * (int64_t)sizeof(float);
}
