/* In a quantized convolution the filters are the rows of the product, and the positions its
 * columns. The slab is rounded along its channels, so that each position has a scale of its own. */
#pragma once

#include "conv/slab.h"

static int64_t gp_filter_words(const gp_conv_plan *c) {
  return gp_tap_count(c) * c->packing.row_words;
}

/* Returns the floats that each phase of the stride has in the rounded slab. */
static int64_t gp_rounded_phase(const gp_conv_plan *c) {
  return c->packing.panel_words / GP_PANEL * c->plane;
}

/* A tile reads up to a panel beyond the last position. */
static int64_t gp_rounded_size(const gp_conv_plan *c) {
  return c->axes[GP_Y].planes * c->axes[GP_X].planes * gp_rounded_phase(c) + GP_PANEL;
}

static void gp_round_slab(const gp_conv_plan *c, const float *slab, float *rounded) {
  for (int64_t n = c->axes[GP_Y].planes * c->axes[GP_X].planes; n > 0; n--) {
    c->packing.product->round_columns(rounded, c->plane, slab, c->plane, c->plane, &c->packing);
    slab += c->inputs * c->plane;
    rounded += gp_rounded_phase(c);
  }
  memset(rounded, 0, GP_PANEL * sizeof(float));
}

/* `p` has the rounded slab, and the offsets of its blocks. */
static void gp_convolve_rounded(const gp_conv_plan *c, gp_gemm_args p, const float *bias,
                                int64_t filter, int64_t filters, int64_t positions) {
  gp_trace(c->packing.product->conv_variant);
  p.left = c->weights + filter * gp_filter_words(c);
  p.left_stride = gp_filter_words(c);
  p.panel_stride = GP_PANEL;
  p.accumulates = true;
  if (p.prefetcher)
    gp_prefetch_set_rate(p.prefetcher, gp_divide_up(filters * positions, GP_GEMM_ROWS * GP_STRIP));
  gp_packing all_taps = c->packing;
  all_taps.blocks *= gp_tap_count(c);
  all_taps.line_stride = c->plane;
  p.product = all_taps.product;
  p.details = &all_taps;
  for (int64_t f = 0; f < filters; f++)
    for (int64_t i = 0; i < gp_round_up(positions, GP_COLUMN_UNIT); i += GP_LANES)
      gp_write(p.result + f * p.result_stride + i, gp_splat(bias[f]));
  gp_gemm(&p, filters, positions, NULL);
}
