/* These are the loops over the tiles and the depth of every product. product.h has an outline. */
#include "product/product.h"

static bool gp_has_width(const gp_tiling *tiling, int width) {
  return tiling->by_width[width].heights;
}

/* Returns the widest size that the units fill. If they fill none, the tile reaches beyond them. */
static int gp_next_width(const gp_tiling *tiling, int widest, int64_t units) {
  /* A tile of one unit has more loads than products, so the last ones share what is left. */
  if (units == 4 && widest == 3 && gp_has_width(tiling, 2)) return 2;
  if (units == 3 && gp_has_width(tiling, 3)) return 3;
  for (int width = gp_smaller(units, widest); width > 0; width--)
    if (gp_has_width(tiling, width)) return width;
  return widest;
}

/* Returns the lowest size that covers the next rows. */
static int gp_next_height(unsigned heights, int64_t rows) {
  const int tallest = 31 - __builtin_clz(heights);
  if (rows >= tallest + 4) return tallest;
  /* A few rows cannot hide the latency of their FMAs, so the last two tall tiles share the rest. */
  const int wanted = rows <= tallest ? rows : tallest > 4 ? (rows + 1) / 2 : tallest;
  return wanted + __builtin_ctz(heights >> wanted);
}

static void gp_run_tiles(const gp_gemm_args *p, int64_t first_row, int64_t rows, int64_t columns,
                         const float *after) {
  const gp_tiling *tiling = p->product->tiling;
  const int64_t count = rows - first_row;
  if (count <= 0) return;
  const int shift = __builtin_ctz(tiling->unit);
  const int widest = tiling->widest[gp_smaller(count, GP_MAX_TILE)];
  const uint32_t tallest = gp_is_quantized(p->product) ? GP_QUANTIZED_ROWS : GP_GEMM_ROWS;
  const uint32_t tiles = ((uint32_t)count + tallest - 1) / tallest;
  gp_gemm_tile t = {.right = p->right, .step = (GP_TURN_BYTES + tiles - 1) / tiles};
  for (t.columns = columns; t.columns > 0; t.columns = columns - t.column) {
    const int width = gp_next_width(tiling, widest, ((t.columns - 1) >> shift) + 1);
    const unsigned heights = tiling->by_width[width].heights;
    if (!heights) __builtin_trap();
    const int64_t end = t.column + (width << shift);
    const float *next = p->right + end / GP_PANEL * p->panel_stride;
    t.next = (const char *)(end < columns && !p->offsets ? next : after);
    for (int64_t row = first_row, height; row < rows; row += height) {
      t.row = row;
      t.rows = rows - row;
      height = gp_next_height(heights, t.rows);
      if (p->prefetcher) gp_prefetch_some(p->prefetcher);
      tiling->by_width[width].microkernels[height](p, &t);
    }
    t.column = end;
    t.right = next;
  }
}

/* The next strip lies right behind this one, so it is asked for in order, at the pace of this. */
static void gp_run_widened(const gp_gemm_args *p, int64_t first, int64_t rows, int64_t columns,
                           const float *next_strip) {
  const float *next = next_strip + first * GP_STRIP * p->product->bits / 32;
  gp_gemm_tile t = {
      .rows = rows, .columns = columns, .right = p->right, .next = (const char *)next};
  const int64_t done = p->product->widen(p, &t, first);
  gp_gemm_args wide = *p;
  wide.product = &GP_EXTERN(gp_float32);
  wide.right = p->widened;
  wide.panel_stride = p->depth * GP_PANEL;
  gp_run_tiles(&wide, done, rows, columns, next);
}

/* A slice is some whole runs, or a part of one. The bias and the bounds come with the last. */
static void gp_run_slices(const gp_gemm_args *all, int64_t rows, int64_t columns,
                          const float *after) {
  const int64_t runs = gp_larger(all->runs.count, 1), slice = all->slice;
  if (!all->widened && (!all->product->is_sliced || !slice || slice >= runs * all->depth))
    return gp_run_tiles(all, 0, rows, columns, after);
  const int64_t at_once = gp_part_size(runs, slice / all->depth, 1);
  gp_gemm_args p = *all;
  for (int64_t run = 0; run < runs; run += at_once)
    for (int64_t k = 0; k < all->depth; k += slice, p.accumulates = true) {
      const int64_t count = gp_smaller(at_once, runs - run);
      p.depth = gp_smaller(slice, all->depth - k);
      if (all->runs.count) {
        p.runs.starts = all->runs.starts + run * p.runs.stride;
        p.runs.count = count;
        p.runs.offset = all->runs.offset + k;
      }
      const bool is_last = run + count == runs && k + p.depth == all->depth;
      p.bias = is_last ? all->bias : NULL;
      p.bounds = is_last ? all->bounds : NULL;
      p.prefetcher = is_last || all->offsets ? all->prefetcher : NULL;
      /* A slab is in the cache, and its weights are panels on the left. */
      const int64_t lines = run * all->depth + k, words = GP_PANEL * all->product->bits / 32;
      if (all->offsets) p.offsets = all->offsets + k;
      else p.right = all->right + lines * words;
      p.left = all->left + k * (all->offsets ? words : 1);
      const float *next = (all->offsets ? p.left : p.right) + count * p.depth * words;
      if (p.widened) gp_run_widened(&p, k, rows, columns, after);
      else gp_run_tiles(&p, 0, rows, columns, is_last ? after : next);
    }
}

void gp_gemm(const gp_gemm_args *all, int64_t rows, int64_t columns, const float *after) {
  const gp_product *product = all->product;
  if (!product->load_strip && !all->widened) return gp_run_slices(all, rows, columns, after);
  gp_gemm_args p = *all;
  for (int64_t column = 0; column < columns; column += GP_STRIP) {
    const int64_t own = gp_smaller(GP_STRIP, columns - column);
    const float *next = p.right + GP_GEMM_PANELS * p.panel_stride;
    if (product->load_strip) product->load_strip(&p, column, own);
    gp_run_slices(&p, rows, own, next);
    p.right = next;
    p.result += GP_STRIP;
    if (p.bias) p.bias += GP_STRIP;
  }
}
