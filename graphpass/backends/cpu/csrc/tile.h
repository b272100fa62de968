/* The inner loop of a matrix product: a tile of results that stays in registers.
 *
 * The right operand is stored in panels, [columns / GP_PANEL][depth][GP_PANEL], on every
 * instruction set. A tile is a few rows high and a few whole panels wide. */
#pragma once

#include "ahead.h"

#if GP_LANES == 16
enum { GP_TILE_ROWS = 8, GP_TILE_PANELS = 3, GP_LONE_ROW_PANELS = 8 };
#elif GP_LANES == 8 || defined(__aarch64__)
enum { GP_TILE_ROWS = 6, GP_TILE_PANELS = 1, GP_LONE_ROW_PANELS = 4 };
#else
enum { GP_TILE_ROWS = 3, GP_TILE_PANELS = 1, GP_LONE_ROW_PANELS = 2 };
#endif

enum {
  GP_PANEL = 16,
  GP_PANEL_VECTORS = GP_PANEL / GP_LANES,
  GP_UNROLL = 4,
  GP_TASK_PRODUCTS = 1 << 19, /* the multiply-adds for which waking a thread pays */
};

/* result[r][c] (+)= sum over k of left[r][k] * right[k][c] */
typedef struct {
  const float *left;
  int64_t left_stride;
  const float *right;
  int64_t panel_stride;
  int64_t depth;
  float *result;
  int64_t result_stride;
  bool accumulates;
  gp_ahead *ahead; /* may be NULL */
} gp_product;

/* The panels that a later tile will need from memory: a tile asks for `step` bytes more of each
 * in every turn of its loop. */
typedef struct {
  const char *next;
  int64_t step;
} gp_fetch;

typedef gp_f32 gp_sums[GP_TILE_ROWS][GP_LONE_ROW_PANELS * GP_PANEL_VECTORS];

/* Whichever operand has fewer vectors is held in registers while the other streams past. */
GP_INLINE void gp_tile_step(gp_sums sums, const float **left, const float **right, int k, int rows, int vectors) {
#define GP_COLUMNS(v) gp_read(right[v / GP_PANEL_VECTORS] + k * GP_PANEL + v % GP_PANEL_VECTORS * GP_LANES)
  gp_f32 held[GP_TILE_ROWS];
  if (rows >= vectors) {
    GP_UNROLLED(v, vectors) held[v] = GP_COLUMNS(v);
    GP_UNROLLED(r, rows) {
      gp_f32 item = gp_splat(left[r][k]);
      GP_UNROLLED(v, vectors) sums[r][v] = gp_accumulate(sums[r][v], item, held[v]);
    }
  } else {
    GP_UNROLLED(r, rows) held[r] = gp_splat(left[r][k]);
    GP_UNROLLED(v, vectors) {
      gp_f32 columns = GP_COLUMNS(v);
      GP_UNROLLED(r, rows) sums[r][v] = gp_accumulate(sums[r][v], held[r], columns);
    }
  }
#undef GP_COLUMNS
}

GP_INLINE void gp_advance_all(const float **pointers, int count, int64_t step) {
  GP_UNROLLED(i, count) {
    pointers[i] += step;
    GP_OPAQUE(pointers[i]);
  }
}

/* `rows` and `panels` are constants wherever this is inlined. */
GP_INLINE void gp_tile(const gp_product *p, int64_t row, int64_t panel, gp_fetch fetch, int rows, int panels) {
  const int vectors = panels * GP_PANEL_VECTORS;
  const int64_t panel_stride = p->panel_stride;
  const float *left[GP_TILE_ROWS], *right[GP_LONE_ROW_PANELS];
  GP_UNROLLED(r, rows) left[r] = p->left + (row + r) * p->left_stride;
  GP_UNROLLED(n, panels) right[n] = p->right + (panel + n) * panel_stride;
  int64_t remaining = p->depth;
  gp_sums sums;
  GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) sums[r][v] = gp_splat(0);

  if (rows >= GP_TILE_ROWS - 2 && panels <= GP_TILE_PANELS) {
    for (; remaining >= GP_UNROLL; remaining -= GP_UNROLL) {
      GP_UNROLLED(k, GP_UNROLL) gp_tile_step(sums, left, right, k, rows, vectors);
      GP_UNROLLED(n, panels) gp_prefetch((const float *)fetch.next + n * panel_stride);
      fetch.next += fetch.step;
      GP_OPAQUE(fetch.next);
      gp_advance_all(left, rows, GP_UNROLL);
      gp_advance_all(right, panels, GP_UNROLL * GP_PANEL);
    }
  }
  for (; remaining > 0; remaining--) {
    gp_tile_step(sums, left, right, 0, rows, vectors);
    gp_advance_all(left, rows, 1);
    gp_advance_all(right, panels, GP_PANEL);
  }

  const int64_t result_stride = p->result_stride;
  float *result = p->result + row * result_stride + panel * GP_PANEL;
  if (p->accumulates)
    GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) sums[r][v] += gp_read(result + r * result_stride + v * GP_LANES);
  GP_UNROLLED(r, rows) GP_UNROLLED(v, vectors) gp_write(result + r * result_stride + v * GP_LANES, sums[r][v]);
}

/* How many panels the registers hold for this many rows. */
#define GP_WIDEST(rows) \
  ((rows) == 1 ? GP_LONE_ROW_PANELS : (rows) * 2 <= GP_TILE_ROWS && GP_TILE_PANELS == 1 ? 2 : GP_TILE_PANELS)

typedef void gp_tile_function(const gp_product *, int64_t row, int64_t panel, gp_fetch);

#define GP_DEFINE_TILE(rows, panels)                                                                   \
  static void gp_tile_##rows##x##panels(const gp_product *p, int64_t r, int64_t c, gp_fetch fetch) {   \
    if (rows <= GP_TILE_ROWS && panels <= GP_WIDEST(rows)) gp_tile(p, r, c, fetch, rows, panels);      \
  }
#define GP_LIST_TILE(rows, panels) [rows][panels] = gp_tile_##rows##x##panels,
#define GP_WIDTHS(X, rows) X(rows, 1) X(rows, 2) X(rows, 3)
#define GP_TILES(X) \
  GP_WIDTHS(X, 1) GP_WIDTHS(X, 2) GP_WIDTHS(X, 3) GP_WIDTHS(X, 4) GP_WIDTHS(X, 5) GP_WIDTHS(X, 6) GP_WIDTHS(X, 8) X(1, 4) X(1, 8)

GP_TILES(GP_DEFINE_TILE)
static gp_tile_function *const gp_tiles[9][9] = {GP_TILES(GP_LIST_TILE)};

/* A low tile cannot hide the latency of its FMAs, so the last two share what is left. */
static inline int gp_next_height(int64_t rows) {
  int height = rows >= GP_TILE_ROWS + 4 ? GP_TILE_ROWS : rows > GP_TILE_ROWS ? (rows + 1) / 2 : rows;
  return height == 7 ? 4 : height;
}

static inline int gp_next_width(int64_t rows, int64_t panels) {
  int widest = GP_WIDEST(rows);
  if (panels >= widest) return panels == 4 && widest == 3 ? 2 : widest;
  return panels >= 4 ? 4 : panels;
}

/* Computes whole panels, so the result needs room for them. A panel comes from memory once and
 * then serves every row, so each tile fetches its share of the next, and the last of `after`. */
static void gp_multiply(const gp_product *p, int64_t rows, int64_t columns, const float *after) {
  const int64_t panels = gp_divide_up(columns, GP_PANEL);
  const int64_t step = gp_divide_up(GP_UNROLL * GP_LINE_BYTES, gp_larger(gp_divide_up(rows, GP_TILE_ROWS), GP_UNROLL));
  for (int64_t panel = 0, width; panel < panels; panel += width) {
    width = gp_next_width(rows, panels - panel);
    const float *next = panel + width < panels ? p->right + (panel + width) * p->panel_stride : after;
    gp_fetch fetch = {(const char *)next, step};
    for (int64_t row = 0, height; row < rows; row += height, fetch.next += p->depth / GP_UNROLL * step) {
      height = gp_next_height(rows - row);
      if (p->ahead) gp_fetch_some(p->ahead);
      gp_tiles[height][width](p, row, panel, fetch);
    }
  }
}
