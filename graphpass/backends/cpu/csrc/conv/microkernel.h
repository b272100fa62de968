/* The microkernel of a convolution keeps a tile of results in registers: a few filters, by a strip
 * of positions. Its vectors run along the image, and the weights are broadcast. */
#pragma once

#include "product/product.h"

enum {
  GP_CONV_VECTORS = 3,
  GP_CONV_STRIP = GP_CONV_VECTORS * GP_LANES,
  GP_LONE_FILTER_VECTORS = 8, /* what a single filter needs to hide the latency of its FMAs */
};

_Static_assert(GP_PANEL % GP_CONV_FILTERS == 0, "a panel is whole tiles");

typedef struct {
  const char *next;
  int64_t step;
} gp_panel_prefetch;

/* result[f][i] = bias[f] + sum over k of weights[k][f] * slab[offsets[k] + i] */
typedef struct {
  const float *weights, *slab;
  const int32_t *offsets;
  int64_t depth;
  const float *bias; /* if NULL, the sums add to what `result` holds */
  float *result;
  int64_t result_stride;
  gp_panel_prefetch prefetch;
  gp_prefetcher *prefetcher;
} gp_conv_tile;

typedef gp_f32 gp_conv_sums[GP_CONV_FILTERS][GP_LONE_FILTER_VECTORS];

GP_INLINE void gp_conv_step(gp_conv_sums sums, const float *weights, const float *image,
                            int filters, int vectors) {
  gp_f32 pixels[GP_LONE_FILTER_VECTORS];
  GP_UNROLLED(v, vectors) pixels[v] = gp_read(image + v * GP_LANES);
  GP_UNROLLED(f, filters) {
    gp_f32 weight = gp_splat(weights[f]);
    GP_UNROLLED(v, vectors)
      sums[f][v] = filters == 1 ? gp_fma(weight, pixels[v], sums[f][v])
                                : gp_accumulate(sums[f][v], weight, pixels[v]);
  }
}

/* `filters` and `vectors` are constants wherever this is inlined. A lone filter's weights are not
 * in panels. */
GP_INLINE void gp_conv_microkernel(const gp_conv_tile *w, int filters, int vectors) {
  const int64_t panel = filters == 1 ? 1 : GP_PANEL, result_stride = w->result_stride;
  const float *weights = w->weights, *slab = w->slab;
  const int32_t *offsets = w->offsets, *end = offsets + w->depth;
  gp_panel_prefetch prefetch = w->prefetch;
  gp_conv_sums sums;
  GP_UNROLLED(f, filters)
    GP_UNROLLED(v, vectors) sums[f][v] = gp_splat(0);

  const int32_t *unrolled = filters == 1 ? end : offsets + w->depth % GP_UNROLL;
  for (; offsets < unrolled; offsets++, weights += panel)
    gp_conv_step(sums, weights, slab + *offsets, filters, vectors);
  for (; filters > 1 && offsets < end; offsets += GP_UNROLL, weights += GP_UNROLL * panel) {
    GP_UNROLLED(k, GP_UNROLL)
      gp_conv_step(sums, weights + k * panel, slab + offsets[k], filters, vectors);
    gp_prefetch(prefetch.next);
    prefetch.next += prefetch.step;
  }

  float *result = w->result;
  if (w->bias) {
    GP_UNROLLED(f, filters)
      GP_UNROLLED(v, vectors) sums[f][v] += w->bias[f];
  } else {
    GP_UNROLLED(f, filters)
      GP_UNROLLED(v, vectors) sums[f][v] += gp_read(result + f * result_stride + v * GP_LANES);
  }
  GP_UNROLLED(f, filters)
    GP_UNROLLED(v, vectors) gp_write(result + f * result_stride + v * GP_LANES, sums[f][v]);
}

static void gp_conv_microkernel_1(const gp_conv_tile *w) {
  gp_conv_microkernel(w, GP_CONV_FILTERS, 1);
}
static void gp_conv_microkernel_2(const gp_conv_tile *w) {
  gp_conv_microkernel(w, GP_CONV_FILTERS, 2);
}
static void gp_conv_microkernel_3(const gp_conv_tile *w) {
  gp_conv_microkernel(w, GP_CONV_FILTERS, 3);
}

/* Takes tiles of `width` vectors while they fit, and returns how many vectors are left. */
GP_INLINE int64_t gp_convolve_by(gp_conv_tile *w, int64_t vectors, int width) {
  for (; vectors >= width; vectors -= width) {
    gp_prefetch_some(w->prefetcher);
    gp_conv_microkernel(w, 1, width);
    w->slab += width * GP_LANES;
    w->result += width * GP_LANES;
  }
  return vectors;
}

/* Computes one filter, in whole vectors. */
static void gp_convolve_filter(gp_conv_tile w, int64_t positions) {
  int64_t vectors = gp_divide_up(positions, GP_LANES);
  vectors = gp_convolve_by(&w, vectors, GP_LONE_FILTER_VECTORS);
  vectors = gp_convolve_by(&w, vectors, GP_CONV_VECTORS);
  gp_convolve_by(&w, vectors, 1);
}

/* Computes the filters from the start of a panel on, in whole tiles. A strip of the slab stays in
 * the level 1 cache while they pass over it, and the strips share the prefetching of the weights at
 * `after`. */
static void gp_convolve_panels(const gp_conv_tile *all, int64_t panel_stride, int64_t filters,
                               int64_t positions, const float *after, int64_t after_stride) {
  static void (*const microkernels[])(const gp_conv_tile *) = {
      NULL, gp_conv_microkernel_1, gp_conv_microkernel_2, gp_conv_microkernel_3};
  const int64_t tiles_per_panel = GP_PANEL / GP_CONV_FILTERS;
  const int64_t shares = gp_divide_up(positions, GP_CONV_STRIP) * tiles_per_panel;
  gp_conv_tile w = *all;
  w.prefetch.step = gp_divide_up(GP_UNROLL * GP_LINE_BYTES, gp_larger(shares, GP_UNROLL));
  for (int64_t position = 0, strip = 0, width; position < positions;
       position += width * GP_LANES, strip++) {
    int64_t vectors = gp_divide_up(positions - position, GP_LANES);
    /* A narrow tile cannot hide the latency of its FMAs, so the last two share what is left. */
    width = vectors == 4 ? 2 : gp_smaller(vectors, GP_CONV_VECTORS);
    w.slab = all->slab + position;
    for (uint64_t filter = 0; filter < filters; filter += GP_CONV_FILTERS) {
      int64_t panel = filter / GP_PANEL, lane = filter % GP_PANEL;
      int64_t share = strip * tiles_per_panel + lane / GP_CONV_FILTERS;
      w.weights = all->weights + panel * panel_stride + lane;
      w.bias = all->bias ? all->bias + filter : NULL;
      w.result = all->result + filter * all->result_stride + position;
      w.prefetch.next = (const char *)(after + panel * after_stride) +
                        share * (all->depth / GP_UNROLL) * w.prefetch.step;
      gp_prefetch_some(w.prefetcher);
      microkernels[width](&w);
    }
  }
}
