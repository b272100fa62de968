/* The inner loop of a convolution: vectors run along the image, and weights are broadcast. */
#pragma once

#include "tile.h"

#if GP_LANES == 16 || defined(__aarch64__)
enum { GP_WINDOW_ROWS = 8 }; /* 32 registers */
#else
enum { GP_WINDOW_ROWS = 4 };
#endif

enum {
  GP_WINDOW_VECTORS = 3,
  GP_STRIP = GP_WINDOW_VECTORS * GP_LANES,
  GP_LONE_ROW_VECTORS = 8, /* what a single row needs to hide the latency of its FMAs */
};

/* result[r][i] = bias[r] + sum over k of weights[k][r] * slab[offsets[k] + i] */
typedef struct {
  const float *weights, *slab;
  const int32_t *offsets;
  int64_t depth;
  const float *bias; /* if NULL, the sums add to what `result` holds */
  float *result;
  int64_t result_stride;
  gp_fetch fetch;
  gp_ahead *ahead;
} gp_windows;

typedef gp_f32 gp_window_sums[GP_WINDOW_ROWS][GP_LONE_ROW_VECTORS];

GP_INLINE void gp_window_step(gp_window_sums sums, const float *weights, const float *image, int rows, int vectors) {
  gp_f32 pixels[GP_LONE_ROW_VECTORS];
  GP_UNROLLED(v, vectors) pixels[v] = gp_read(image + v * GP_LANES);
  GP_UNROLLED(r, rows) {
    gp_f32 weight = gp_splat(weights[r]);
    GP_UNROLLED(v, vectors)
      sums[r][v] = rows == 1 ? gp_fma(weight, pixels[v], sums[r][v]) : gp_accumulate(sums[r][v], weight, pixels[v]);
  }
}

/* `rows` and `vectors` are constants wherever this is inlined. A lone row's weights are not in panels. */
GP_INLINE void gp_window_tile(const gp_windows *w, int rows, int vectors) {
  const int64_t panel = rows == 1 ? 1 : GP_PANEL, result_stride = w->result_stride;
  const float *weights = w->weights, *slab = w->slab;
  const int32_t *offsets = w->offsets, *end = offsets + w->depth;
  gp_fetch fetch = w->fetch;
  gp_window_sums sums;
  GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);

  for (const int32_t *odd = rows == 1 ? end : offsets + w->depth % GP_UNROLL; offsets < odd; offsets++, weights += panel)
    gp_window_step(sums, weights, slab + *offsets, rows, vectors);
  for (; rows > 1 && offsets < end; offsets += GP_UNROLL, weights += GP_UNROLL * panel) {
    GP_UNROLLED(k, GP_UNROLL) gp_window_step(sums, weights + k * panel, slab + offsets[k], rows, vectors);
    gp_prefetch(fetch.next);
    fetch.next += fetch.step;
  }

  float *result = w->result;
  if (w->bias) GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) sums[r][v] += w->bias[r];
  else GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) sums[r][v] += gp_read(result + r * result_stride + v * GP_LANES);
  GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) gp_write(result + r * result_stride + v * GP_LANES, sums[r][v]);
}

static void gp_window_tile_1(const gp_windows *w) { gp_window_tile(w, GP_WINDOW_ROWS, 1); }
static void gp_window_tile_2(const gp_windows *w) { gp_window_tile(w, GP_WINDOW_ROWS, 2); }
static void gp_window_tile_3(const gp_windows *w) { gp_window_tile(w, GP_WINDOW_ROWS, 3); }

/* One channel, in whole vectors. */
static void gp_convolve_row(gp_windows w, int64_t positions) {
  int64_t vectors = gp_divide_up(positions, GP_LANES);
#define GP_WHILE_THERE_ARE(n)                                                            \
  for (; vectors >= n; vectors -= n, w.slab += n * GP_LANES, w.result += n * GP_LANES) { \
    gp_fetch_some(w.ahead);                                                              \
    gp_window_tile(&w, 1, n);                                                            \
  }
  GP_WHILE_THERE_ARE(GP_LONE_ROW_VECTORS);
  GP_WHILE_THERE_ARE(3);
  GP_WHILE_THERE_ARE(1);
#undef GP_WHILE_THERE_ARE
}

/* Channels from the start of a panel on, in whole tiles. A strip of the slab stays in the level 1
 * cache while they pass over it, and the strips share the fetching of the weights at `after`. */
static void gp_convolve_panels(const gp_windows *all, int64_t panel_stride, int64_t rows, int64_t positions,
                               const float *after, int64_t after_stride) {
  static void (*const tiles[])(const gp_windows *) = {NULL, gp_window_tile_1, gp_window_tile_2, gp_window_tile_3};
  const int64_t tiles_per_panel = GP_PANEL / GP_WINDOW_ROWS;
  const int64_t shares = gp_divide_up(positions, GP_STRIP) * tiles_per_panel;
  gp_windows w = *all;
  w.fetch.step = gp_divide_up(GP_UNROLL * GP_LINE_BYTES, gp_larger(shares, GP_UNROLL));
  for (int64_t position = 0, strip = 0, width; position < positions; position += width * GP_LANES, strip++) {
    int64_t vectors = gp_divide_up(positions - position, GP_LANES);
    width = vectors == 4 ? 2 : gp_smaller(vectors, GP_WINDOW_VECTORS);
    w.slab = all->slab + position;
    for (uint64_t row = 0; row < rows; row += GP_WINDOW_ROWS) {
      int64_t panel = row / GP_PANEL, lane = row % GP_PANEL;
      int64_t share = strip * tiles_per_panel + lane / GP_WINDOW_ROWS;
      w.weights = all->weights + panel * panel_stride + lane;
      w.bias = all->bias ? all->bias + row : NULL;
      w.result = all->result + row * all->result_stride + position;
      w.fetch.next = (const char *)(after + panel * after_stride) + share * (all->depth / GP_UNROLL) * w.fetch.step;
      gp_fetch_some(w.ahead);
      tiles[width](&w);
    }
  }
}
