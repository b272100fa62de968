/* In the product of a convolution, the filters are the rows and the positions the columns. So its
 * vectors run along the image, and the weights are broadcast:
 *
 *     result[f][i] = bias[f] + sum over k of weights[k][f] * slab[offsets[k] + i]
 *
 * A column of tiles is a strip of the slab, which stays in the level 1 cache while the filters pass
 * over it. */
#pragma once

#include "product/tiles.h"

enum {
  GP_CONV_VECTORS = 3,
  GP_CONV_STRIP = GP_CONV_VECTORS * GP_LANES,
  GP_LONE_FILTER_VECTORS = 8, /* what a single filter needs to hide the latency of its FMAs */
  GP_TILES_IN_PANEL = GP_PANEL / GP_CONV_FILTERS,
};

_Static_assert(GP_PANEL % GP_CONV_FILTERS == 0, "a panel is whole tiles");

typedef struct {
  const float *bias; /* of each filter, unless the product accumulates */
  /* The weights serve every strip, so it is the strips that share the prefetching of the next. */
  int64_t next_stride, step;
} gp_conv_details;

static int64_t gp_prefetch_step(int64_t positions) {
  const int64_t shares = gp_divide_up(positions, GP_CONV_STRIP) * GP_TILES_IN_PANEL;
  return gp_divide_up(GP_TURN_BYTES, gp_larger(shares, GP_UNROLL));
}

GP_INLINE void gp_conv_step(gp_sums sums, const float *weights, const float *image, int filters,
                            int vectors) {
  gp_f32 pixels[GP_LONE_FILTER_VECTORS];
  GP_UNROLLED(v, vectors) pixels[v] = gp_read(image + v * GP_LANES);
  GP_UNROLLED(f, filters) {
    gp_f32 weight = gp_splat(weights[f]);
    GP_UNROLLED(v, vectors)
      sums[f][v] = filters == 1 ? gp_fma(weight, pixels[v], sums[f][v])
                                : gp_accumulate(sums[f][v], weight, pixels[v]);
  }
}

/* The stride of the weights is from panel to panel. Those of a lone filter are a panel of one. */
GP_INLINE void gp_conv_microkernel(const gp_gemm_args *p, gp_gemm_tile *t, int filters,
                                   int vectors) {
  const gp_conv_details *d = p->details;
  const uint64_t panel = filters == 1 ? 1 : GP_PANEL, filter = t->row, lane = filter % panel;
  const int64_t result_stride = p->result_stride, step = d->step;
  const float *weights = p->left + filter / panel * p->left_stride + lane,
              *slab = p->right + t->column;
  const int32_t *offsets = p->offsets, *end = offsets + p->depth;
  const int64_t share = gp_divide_up(t->column, GP_CONV_STRIP) * GP_TILES_IN_PANEL + lane / filters;
  const char *next = t->next + filter / panel * d->next_stride * sizeof(float) +
                     share * (p->depth / GP_UNROLL) * step;
  GP_OPAQUE(slab);
  gp_sums sums;
  gp_clear_sums(sums, filters, vectors);

  const int32_t *unrolled = filters == 1 ? end : offsets + p->depth % GP_UNROLL;
  for (; offsets < unrolled; offsets++, weights += panel)
    gp_conv_step(sums, weights, slab + *offsets, filters, vectors);
  for (; filters > 1 && offsets < end; offsets += GP_UNROLL, weights += GP_UNROLL * panel) {
    GP_UNROLLED(k, GP_UNROLL)
      gp_conv_step(sums, weights + k * panel, slab + offsets[k], filters, vectors);
    gp_prefetch(next);
    next += step;
  }

  float *result = p->result + filter * result_stride + t->column;
  if (p->accumulates) {
    GP_UNROLLED(f, filters)
      GP_UNROLLED(v, vectors) sums[f][v] += gp_read(result + f * result_stride + v * GP_LANES);
  } else {
    GP_UNROLLED(f, filters)
      GP_UNROLLED(v, vectors) sums[f][v] += d->bias[filter + f];
  }
  GP_UNROLLED(f, filters)
    GP_UNROLLED(v, vectors) gp_write(result + f * result_stride + v * GP_LANES, sums[f][v]);
}

/* Filters in panels are computed in whole tiles, so the result and the bias need space for them. */
#define GP_PANEL_WIDEST(filters) GP_CONV_VECTORS
#define GP_PANEL_TILE(filters, vectors) (filters == GP_CONV_FILTERS && vectors <= GP_CONV_VECTORS)
GP_DEFINE_TILING(gp_panel_tiling, gp_conv_microkernel, GP_LANES, GP_PANEL_TILE, GP_PANEL_WIDEST);

static const gp_product gp_filter_panels = {
    .tiling = &gp_panel_tiling, .bits = 32, .is_sliced = true};

/* Takes tiles of `width` vectors for as long as so many are left. */
GP_INLINE void gp_convolve_by(const gp_gemm_args *p, gp_gemm_tile *t, int64_t positions,
                              int width) {
  for (; t->column + (width - 1) * GP_LANES < positions; t->column += width * GP_LANES) {
    if (p->prefetcher) gp_prefetch_some(p->prefetcher);
    gp_conv_microkernel(p, t, 1, width);
  }
}

/* A lone filter has only a few steps for each tile, so the driver would add a fifth to its time. */
GP_OUT_OF_LINE void gp_convolve_filter(gp_gemm_args p, int64_t filter, int64_t positions) {
  gp_gemm_tile t = {.row = filter};
  gp_convolve_by(&p, &t, positions, GP_LONE_FILTER_VECTORS);
  gp_convolve_by(&p, &t, positions, GP_CONV_VECTORS);
  gp_convolve_by(&p, &t, positions, 1);
}
